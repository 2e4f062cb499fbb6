"""The coordinator's part in evaluation: when nodes evaluate, the means, and the best round.

Nodes report the metrics of the models that they keep, so a new coordinator loses nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median_low

from beer_flwr.core.metrics import is_held_out, ranking_metric, worst_end
from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import last_round

MOST_METRICS, LONGEST_NAME = 32, 64
MOST_KEPT = 34
_SLOWEST = 8  # A node that needs over this many typical intervals evaluates less often.
_ABSURD = 10  # A value over this many times all others is left out.

ByNode = Mapping[str, Mapping[str, float]]


def rank(plan: pb.Plan, membership: pb.Membership, members: Mapping[str, Attendance]) -> None:
    """Brings `membership.evaluations` up to date."""
    standing = membership.evaluations
    reports = {name: known.report for name, known in members.items()}
    by_round: dict[int, dict[str, Mapping[str, float]]] = defaultdict(dict)
    for name, report in reports.items():
        for each in (*report.kept[:MOST_KEPT], report.evaluation):
            if each.metrics:
                by_round[each.round][name] = each.metrics
    evaluators = len({name for nodes in by_round.values() for name in nodes})
    last = last_round(membership.recipe)

    for round_, nodes in sorted(by_round.items()):
        is_news = (round_, len(nodes)) > (standing.newest.round, standing.newest.nodes)
        if not (is_news and 0 < round_ <= last and 2 * len(nodes) > evaluators):
            continue
        ahead = sum(report.evaluation.round > round_ for report in reports.values())
        awaited = any(_is_awaited(known, round_, membership.ended) for known in members.values())
        if awaited and 2 * ahead <= len(members):
            continue
        newest = pb.Evaluation(round=round_, metrics=_means(nodes), nodes=len(nodes))
        standing.newest.CopyFrom(newest)
        _challenge(plan, standing, nodes, by_round.get(standing.best.round, {}))

    orders = _orders(plan, standing, reports.values())
    if orders != standing.orders:
        standing.orders.CopyFrom(orders)


def own_score(evaluation: pb.Evaluation, orders: pb.Evaluating) -> float:
    """How good one node finds a model, by the metric that the fleet will rank it by."""
    metric = orders.best_by or ranking_metric(sorted(filter(is_held_out, evaluation.metrics))) or ""
    rises = orders.best_is_highest if orders.best_by else worst_end(metric) == "lowest"
    value = evaluation.metrics.get(metric, math.nan)
    return -math.inf if math.isnan(value) else value if rises else -value


def _is_awaited(known: Attendance, round_: int, ended: bool) -> bool:
    """Whether the node may yet report its evaluation of that round."""
    report = known.report
    if report.evaluation.round >= round_ or report.round > round_:
        return False
    return not ended or (bool(known.relays) and report.HasField("evaluation"))


def _means(nodes: ByNode) -> dict[str, float]:
    """The mean of each metric that at least half of the nodes have, less one absurd value."""
    counts = Counter(name for metrics in nodes.values() for name in metrics)
    names = [n for n in sorted(counts) if 2 * counts[n] >= len(nodes) and len(n) <= LONGEST_NAME]
    means = {}
    for name in names[:MOST_METRICS]:
        values = sorted(_finite(nodes, name).values(), key=abs)
        if len(values) > 2 and abs(values[-1]) > _ABSURD * max(1, abs(values[-2])):
            values.pop()
        if values:
            means[name] = _mean(values)
    return means


def _challenge(plan: pb.Plan, standing: pb.Evaluations, nodes: ByNode, holders: ByNode) -> None:
    """Makes the newest round the best, if the nodes that have evaluated both say so."""
    newest, best = standing.newest, standing.best
    names = sorted(filter(is_held_out, newest.metrics))
    if standing.best_by in best.metrics and best.round:
        names.append(standing.best_by)  # A round that lacks it must not win by another.
    metric = plan.best_by or ranking_metric(names)
    if not metric or metric not in newest.metrics:
        return
    if metric in best.metrics and best.round != newest.round:
        now, then = _finite(nodes, metric), _finite(holders, metric)
        gains = sorted(now[name] - then[name] for name in now.keys() & then.keys())
        if len(gains) > 2:  # No single node may outweigh all the others.
            gains[0], gains[-1] = gains[1], gains[-2]
        gain = _mean(gains) if gains else newest.metrics[metric] - best.metrics[metric]
        rises = plan.best_is_highest if plan.best_by else worst_end(metric) == "lowest"
        if not (gain > 0 if rises else gain < 0):
            return
    standing.best.CopyFrom(newest)
    standing.best_by = metric


def _finite(nodes: ByNode, metric: str) -> dict[str, float]:
    values = {name: metrics.get(metric, math.nan) for name, metrics in nodes.items()}
    return {name: value for name, value in values.items() if abs(value) < 1e300}


def _mean(values: Sequence[float]) -> float:
    return values[0] if len(set(values)) == 1 else fmean(values)


def _orders(plan: pb.Plan, standing: pb.Evaluations, reports: Iterable[pb.Report]) -> pb.Evaluating:
    """When the nodes are to evaluate, and which of their models they may let go."""
    orders = pb.Evaluating(
        judged=standing.newest.round,
        best=standing.best.round,
        best_by=plan.best_by,
        best_is_highest=plan.best_is_highest,
    )
    if plan.HasField("evaluate_every"):
        orders.interval, orders.fixed = plan.evaluate_every, True
        orders.off = not plan.evaluate_every
    elif asked := [each.evaluation_interval for each in reports if each.evaluation_interval]:
        most = _SLOWEST * median_low(asked)
        orders.interval = 1 << (max(each for each in asked if each <= most).bit_length() - 1)
    elif not standing.orders.fixed:
        orders.interval = standing.orders.interval
    return orders
