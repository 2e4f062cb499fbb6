"""A relay's status as Prometheus metrics.

Nodes are not trusted. A label is a name from the admin's plan, a word of ours, or one of a few
short metric names, and a value that is not finite is left out. So whatever the nodes say, and
however many they are, the number of series is bounded.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import median_low
from typing import TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from beer_flwr.report import standing
from beer_flwr.report.health import Health
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe

MAX_LISTED_NODES = 100
MAX_METRIC_NAMES = 16
_METRICS_FOR_EACH_NODE = 4
_MAX_NAME_LENGTH = 64
_MAX_INCREASE = 1 << 40  # one absurd count must not use up a float's digits for good

Value = float | None
Labels = TypeVar("Labels", bound=tuple[str, ...])
Kind = type[GaugeMetricFamily | CounterMetricFamily]
Reading = Callable[[pb.Report], Value]

_COUNTERS: dict[str, tuple[str, Callable[[pb.Report], int]]] = {
    "sent_bytes": ("Bytes sent", lambda r: r.bytes_sent),
    "received_bytes": ("Bytes received", lambda r: r.bytes_received),
    "clipped_rounds": ("Rounds with a clipped update", lambda r: r.health.clipped_rounds),
    "set_aside_rounds": ("Rounds with an update set aside", lambda r: r.health.aside_rounds),
    "skipped_batches": ("Batches that were not finite", lambda r: r.health.skipped_batches),
    "rejected_messages": ("Messages rejected as altered or old", lambda r: r.health.rejected),
}
_GAUGES: dict[str, tuple[str, Reading]] = {
    "training_loss": ("The last training loss", lambda r: r.loss if r.HasField("loss") else None),
    "work_seconds": (
        "The time that a round's whole work takes",
        lambda r: r.seconds if r.HasField("seconds") else None,
    ),
    "work_ratio": (
        "The share of the work that was done in time",
        lambda r: Health.of(r.health).work,
    ),
    "privacy_epsilon": ("The epsilon spent so far", lambda r: Health.of(r.health).epsilon),
}


class FleetMetrics:
    """Turns each status into metrics. Its counters have a memory, so use one for a relay's life."""

    def __init__(self) -> None:
        self._run = ""
        self._metric_names: list[str] = []
        self._totals = dict.fromkeys(_COUNTERS, 0)
        self._counts: dict[str, list[int]] = {}

    def read(self, status: pb.StatusResponse) -> list[Metric]:
        if status.run != self._run:
            self._run, self._metric_names = status.run, []
        families = [*_of_the_run(status)]
        if status.relays[0] == status.coordinator:  # no other has the reports of all nodes
            families += [*_of_the_fleet(status), *self._held_out(status), *self._sums(status)]
        return [each for each in (*families, *self._of_each_node(status)) if each.samples]

    def _held_out(self, status: pb.StatusResponse) -> Iterator[Metric]:
        self._admit([status.best_by])
        for name, which, evaluation in (
            ("evaluation", "newest", status.evaluation),
            ("best_evaluation", "best", status.best),
        ):
            self._admit(evaluation.metrics)
            values = {key: evaluation.metrics.get(key) for key in self._metric_names}
            yield _by("metric", name, f"The nodes' mean held-out metrics, {which} model", values)
            round_ = evaluation.round if evaluation.metrics else None
            yield _one(f"{name}_round", f"The round of the {which} evaluated model", round_)

    def _admit(self, names: Iterable[str]) -> None:
        """Adds metric names while there is room. They stay for the run, which bounds the series."""
        for name in sorted(set(names) - set(self._metric_names)):
            fits = 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()
            if fits and len(self._metric_names) < MAX_METRIC_NAMES:
                self._metric_names.append(name)

    def _sums(self, status: pb.StatusResponse) -> Iterator[Metric]:
        """The fleet's counters. They add the nodes' increases, since a restart resets a node's."""
        for node in status.nodes:
            if node.HasField("report"):
                counts = [read(node.report) for _, read in _COUNTERS.values()]
                earlier = self._counts.get(node.name, counts)
                for key, old, new in zip(_COUNTERS, earlier, counts, strict=True):
                    self._totals[key] += min(new - old if new >= old else new, _MAX_INCREASE)
                self._counts[node.name] = counts
        for key, (what, _) in _COUNTERS.items():
            yield CounterMetricFamily(f"beer_{key}", f"{what}, by all nodes.", self._totals[key])

    def _of_each_node(self, status: pb.StatusResponse) -> Iterator[Metric]:
        listed = status.nodes[:MAX_LISTED_NODES]
        reports = {n.name: n.report for n in listed if n.relay and n.HasField("report")}

        def each(read: Reading) -> dict[str, Value]:
            return {name: read(report) for name, report in reports.items()}

        members = {node.name: node.member for node in listed}
        yield _by("node", "node_member", "Whether the node is a member", members)
        rounds = each(lambda report: report.round if report.has_round else None)
        yield _by("node", "node_round", "The node's round", rounds)
        for key, (what, read) in _GAUGES.items():
            yield _by("node", f"node_{key}", what, each(read))
        for key, (what, count) in _COUNTERS.items():
            yield _by("node", f"node_{key}", what, each(count), CounterMetricFamily)
        own = {
            (name, key): report.evaluation.metrics.get(key)
            for name, report in reports.items()
            for key in self._metric_names[:_METRICS_FOR_EACH_NODE]
        }
        yield _family("node_evaluation", "The node's held-out metrics", ["node", "metric"], own)


def _of_the_run(status: pb.StatusResponse) -> Iterator[Metric]:
    relay, state = status.relays[0], standing.run_state(status)
    names = {(relay, status.run, status.coordinator): 1}
    yield _family("relay_info", "Who answers", ["relay", "run", "coordinator"], names)
    yield _one("relay_coordinating", "Whether this relay coordinates", relay == status.coordinator)
    yield _one("relay_peers", "Other relays that it is in touch with", len(status.relays) - 1)
    yield _one("relay_nodes", "Nodes connected to it", sum(n.relay == relay for n in status.nodes))
    yield _one("plan_revision", "The revision of the plan that it holds", status.revision)
    states = {each: each == state for each in standing.RUN_STATES}
    yield _by("state", "run_state", "1 for the state that the run is in", states)
    yield _one("planned_nodes", "Nodes in the plan", len(status.nodes))
    yield _one("members", "Nodes that take part", sum(node.member for node in status.nodes))
    if status.recipe.mesh:
        yield from _of_the_log(status)
    if status.HasField("recipe"):
        recipe, round_ = decode_recipe(status.recipe), standing.fleet_round(status)
        yield _one("planned_rounds", "The run's rounds, closing included", recipe.last_round)
        round_ = recipe.last_round if status.ended else round_
        yield _one("round", "The round of the member that is furthest behind", round_)
        if round_ is not None and round_ < recipe.rounds:
            rate = recipe.lr * recipe.lr_factor(round_ + 1)
            yield _one("learning_rate", "The learning rate of the next round", rate)


def _of_the_log(status: pb.StatusResponse) -> Iterator[Metric]:
    aggregators, log = standing.aggregators(status), status.log
    yield _one("aggregators", "Members that sum updates", len(aggregators))
    roles = {
        (name, "leader" if name == status.leader else "aggregator"): 1
        for name in aggregators[:MAX_LISTED_NODES]
    }
    yield _family("node_role", "What the node does beside training", ["node", "role"], roles)
    yield _one("log_round", "The last round in this relay's copy of the log", log.head.round)
    yield _one("log_bytes", "The size of that copy, with its snapshot", status.log_bytes)
    snapshot = log.snapshot.round if log.HasField("snapshot") else None
    yield _one("log_snapshot_round", "The round of its snapshot", snapshot)


def _of_the_fleet(status: pb.StatusResponse) -> Iterator[Metric]:
    counts = Counter(standing.node_state(node, status.ended) for node in status.nodes)
    yield _by("state", "nodes", "Nodes in each state", {s: counts[s] for s in standing.NODE_STATES})

    models = len(standing.final_models(status)) or None
    yield _one("final_models", "Different models that the finished members hold", models)

    flagged = _flagged(status)
    sizes = {flag: len(names) for flag, names in flagged.items()}
    yield _by("flag", "flagged_nodes", "Nodes that need a look", sizes)
    named = {(n, flag): 1 for flag, names in flagged.items() for n in names[:MAX_LISTED_NODES]}
    yield _family("node_flag", "Why the node needs a look", ["node", "flag"], named)

    for key, (what, read) in _GAUGES.items():
        # What a node has spent stays spent when it leaves.
        nodes = (node for node in status.nodes if node.member or key == "privacy_epsilon")
        values = [v for node in nodes if (v := read(node.report)) is not None and math.isfinite(v)]
        if values:
            spread = {"min": min(values), "median": median_low(values), "max": max(values)}
            yield _by("stat", key, f"{what}, over the nodes", spread)


def _flagged(status: pb.StatusResponse) -> dict[str, list[str]]:
    clipped = standing.clipped(status)
    members = [] if status.ended else [node for node in status.nodes if node.member]
    return {
        "slow": [n.name for n in members if n.report.health.slow],
        "holding_up": standing.holding_up(status),
        "clipped": [n.name for n in members if n.name in clipped],
        "set_aside": [n.name for n in members if n.report.health.aside],
        "budget_spent": [n.name for n in members if n.report.health.budget_spent],
        "rejecting": [n.name for n in status.nodes if n.relay and n.report.health.rejected],
        "diverged": [n.name for n in status.nodes if standing.has_diverged(n.notice)],
    }


def _one(name: str, what: str, value: Value) -> Metric:
    return _family(name, what, [], {(): value})


def _by(
    label: str, name: str, what: str, values: Mapping[str, Value], kind: Kind = GaugeMetricFamily
) -> Metric:
    return _family(name, what, [label], {(key,): value for key, value in values.items()}, kind)


def _family(
    name: str,
    what: str,
    labels: list[str],
    values: Mapping[Labels, Value],
    kind: Kind = GaugeMetricFamily,
) -> Metric:
    """A series for each value that is finite. The keys of `values` are those of the `labels`."""
    family = kind(f"beer_{name}", f"{what}.", labels=labels)
    for key, value in values.items():
        if value is not None and math.isfinite(value):
            family.add_metric(key, float(value))
    return family
