"""How a run ended: whether its nodes agreed, whether it learned, and what it moved.

    verdict = judge(
        traffic(sent, received, rounds=3, values=parameters + buffers),
        agreement(drifts, own_metrics, final_metrics),
        learning(losses, local_steps=APP_STEPS, first=initial_metrics, last=metrics),
    )
    print(*verdict.lines, sep="\\n")

Leave out whatever is not known. A finding that cannot be made is None, and says so.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pstdev

from pydantic import BaseModel

from beer_flwr.core.metrics import ranking_metric, worst_end
from beer_flwr.core.step.settings import CHECK_THE_NODE
from beer_flwr.fleet.schema import PrivacySection
from beer_flwr.report.health import Health
from beer_flwr.report.rows import Metrics
from beer_flwr.text import counted, plain, size, some

Bytes = tuple[int, int]  # sent and received

APP_STEPS = 1000  # stands for the local steps of a Flower app, which nobody counts

_CLOSE, _FAR = 0.01, 0.2  # For a drift between these, only the metrics can tell.
_SLIGHTLY, _CLEARLY, _HALF = 0.01, 0.1, 0.5  # gains of a metric
_UNCHANGED = 1e-3
_LONG_ABSENCE = 0.2  # of a run's rounds
_MOST_TROUBLES = 8  # summary.json has them all
_BLOWN_UP = 5  # times the first loss
_RECORD_A_LOSS = {
    False: "A `join` loop records them with `optimizer.step(loss=loss)`",
    True: "A Flower app records them as `train_loss` in its train reply",
}
_MIX_FASTER = (
    "Use a graph that mixes faster, such as fleet.topology = 'auto' (the mesh) or 'regular:8', "
    "or lower the learning rate and train for more rounds."
)


@dataclass(frozen=True)
class Finding:
    """One sentence of a verdict. If it does not hold, it is a warning unless it is harmless."""

    holds: bool | None
    text: str
    harmless: bool = False

    @property
    def warns(self) -> bool:
        return self.holds is False and not self.harmless


@dataclass(frozen=True)
class Traffic:
    """A node's bytes, FedAvg's in each direction, and the sentence that gives them."""

    sent: float
    received: float
    fedavg: float
    text: str
    aggregator: Bytes | None = None  # the busiest one's
    mean: Bytes | None = None  # of the fleet, aggregators included


class Verdict(BaseModel):
    """The `verdict` of summary.json."""

    agreed: bool | None
    learned: bool | None
    bytes_sent: int  # by an ordinary node: closing, control frames and a deposit included
    bytes_received: int
    aggregator_bytes: Bytes | None = None  # on the mesh, of the busiest aggregator
    mean_bytes: Bytes | None = None  # on the mesh, of all nodes
    fedavg_bytes: int  # in each direction
    findings: list[str]
    warnings: list[str]  # each says what to change

    @property
    def lines(self) -> list[str]:
        return [*self.findings, *(f"Warning: {warning}" for warning in self.warnings)]


def judge(moved: Traffic, agreed: Finding, learned: Finding, *others: Finding) -> Verdict:
    findings = [learned, *others, agreed]
    return Verdict(
        agreed=agreed.holds,
        learned=learned.holds,
        bytes_sent=round(moved.sent),
        bytes_received=round(moved.received),
        aggregator_bytes=moved.aggregator,
        mean_bytes=moved.mean,
        fedavg_bytes=round(moved.fedavg),
        findings=[moved.text, *(each.text for each in findings if not each.warns)],
        warnings=[each.text for each in findings if each.warns],
    )


def traffic(
    sent: float, received: float, *, rounds: float, values: int, who: str = "a node"
) -> Traffic:
    """One node's bytes in all. FedAvg moves the model's `values` in the `rounds` that it trains."""
    fedavg = fedavg_bytes(values, rounds)
    when = counted(int(rounds), "round") if rounds % 1 == 0 else f"{rounds:,.1f} rounds"

    def beside(count: float) -> str:
        ratio = f" ({beside_fedavg(count, fedavg)})" if count and fedavg else ""
        return size(count) + ratio if count else "nothing"

    text = (
        f"In all, {who} sent {beside(sent)} and received {beside(received)}. FedAvg moves "
        f"{size(fedavg)} each way in {when}."
    )
    return Traffic(sent, received, fedavg, text)


def fleet_traffic(
    members: Sequence[Bytes], aggregators: Sequence[Bytes], *, rounds: float, values: int
) -> Traffic:
    """An ordinary member's mean bytes. On the mesh, also the busiest aggregator's and the mean."""
    if not (roles := bytes_by_role(members, aggregators)):
        return traffic(*_mean_bytes([*members, *aggregators]), rounds=rounds, values=values)
    moved = traffic(*roles["member"], rounds=rounds, values=values, who="an ordinary member")
    busiest, mean = roles["aggregator"], roles["mean"]
    which = "The busiest aggregator" if aggregators[1:] else "The aggregator"
    text = (
        f"{moved.text} {which} sent {size(busiest[0])} and received {size(busiest[1])}. "
        f"The fleet's mean is {size(mean[0])} sent and {size(mean[1])} received."
    )
    return replace(moved, text=text, aggregator=busiest, mean=mean)


def bytes_by_role(members: Sequence[Bytes], aggregators: Sequence[Bytes]) -> dict[str, Bytes]:
    """The bytes of a "member", the busiest "aggregator" and the "mean", if both roles exist."""
    if not (members and aggregators):
        return {}
    return {
        "member": _mean_bytes(members),
        "aggregator": max(aggregators, key=sum),
        "mean": _mean_bytes([*members, *aggregators]),
    }


def _mean_bytes(nodes: Sequence[Bytes]) -> Bytes:
    sent, received = map(fmean, zip(*nodes, strict=True))
    return round(sent), round(received)


def fedavg_bytes(values: int, rounds: float) -> float:
    """What FedAvg moves each way for a node: the model in float32, in every round."""
    return 4 * values * rounds


def beside_fedavg(count: float, fedavg: float) -> str:
    """The ratio of two byte counts in words, as in "70 times less than FedAvg"."""
    times = max(fedavg / count, count / fedavg)
    if times < 1.05:
        return "about as much as FedAvg"
    how = "less than" if count < fedavg else "as much as"
    return f"{times:,.{int(times < 10)}f} times {how} FedAvg"


def agreement(
    drifts: Sequence[float] = (),
    own: Sequence[Metrics] = (),
    final: Sequence[Metrics] = (),
    *,
    closed: bool = True,
    solved: bool = False,
) -> Finding:
    """Whether the nodes agreed. Without `drifts`, they held one model all along, as on the mesh.

    A drift is how far a node's own model was from the final one, over that one's norm. `own` and
    `final` have each node's metrics of those two models, so nodes may test on different data.
    If closing gave them a model that has `solved` the task, being apart before did no harm.
    """
    if not drifts:
        return Finding(True, "The nodes agree: all hold the same model.")
    drift, when = max(drifts), " before closing" * closed
    facts = f"their own models were up to {_percent(drift)} from the mean model"
    apart = not drift < _FAR
    if compared := _compare(own, final):
        gap, metrics = compared
        # Models far apart may all be poor, and their mean no better, so there less is enough.
        apart = drift > _CLOSE and not gap < (0.2 if apart else 1)
        facts += f", with {metrics}"
    if apart and closed and solved:
        text = f"The nodes were apart{when}, which did the final model no harm: {facts}."
        return Finding(False, text, harmless=True)
    if apart:
        return Finding(False, f"The nodes disagreed{when}: {facts}. {_MIX_FASTER}")
    return Finding(True, f"The nodes agreed{when}: {facts}.")


def has_solved(first: Metrics, last: Metrics) -> bool:
    """Whether next to nothing is left of the initial model's error."""
    metric = ranking_metric(key for key in last if key in first)
    if not metric or worst_end(metric) != "highest":
        return False
    return 0 <= last[metric] < _UNCHANGED * first[metric]


def statistics(own: Sequence[Metrics], shared: Sequence[Metrics]) -> list[Finding]:
    """A warning if the nodes' BatchNorm statistics differ widely.

    It takes their metrics of the final model, with their `own` statistics and with the fleet's.
    """
    gap, metrics = _compare(own, shared) or (0, "")
    text = (
        "BatchNorm's statistics differ widely between the nodes: with a node's own, the model has "
        f"{metrics} with the fleet's. Each node trains with its own, so the model is not trained "
        "as it is used. Use GroupNorm or LayerNorm in its place."
    )
    return [Finding(False, text)] * (gap >= 1)


def troubles(nodes: Mapping[str, Health], rounds: int) -> list[Finding]:
    """Names the nodes that the guard held back, that rejected messages, or that were slow.

    A node with new or unusual data is clipped now and then, which is no cause for a warning.
    """
    findings = []
    for name, health in nodes.items():
        if health.aside_rounds or health.clipped_rounds > rounds / 2:
            text = f"{name} was {health.remarks}: its updates were far larger than the others'."
            findings.append(Finding(False, f"{text} {CHECK_THE_NODE}"))
        elif health.rejected:
            text = f"{name} {health.remarks} from its relay. The last was {health.rejection}."
            findings.append(Finding(False, f"{text} If no relay has lost its state, suspect it."))
        elif health.slow or health.skipped_batches:
            work = f" It did {health.share} of its work." * health.slow
            findings.append(Finding(None, f"{name}: {health.remarks}.{work}"))
    return sorted(findings, key=lambda finding: not finding.warns)[:_MOST_TROUBLES]


def held_back(tensors: Iterable[str]) -> list[Finding]:
    """A warning that names these tensors, whose updates were largely unsent at the end."""
    text = (
        "A third or more of the updates of {} had not got through when the run ended. "
        "Leave training.compressor at 'auto' or give it a higher share, or train for more rounds."
    )
    names = sorted(set(map(plain, tensors)))
    return [Finding(False, text.format(some(names)))] if names else []


def missing_data(absences: Mapping[str, int], rounds: int) -> list[Finding]:
    """A warning for the nodes that missed many rounds. `absences` counts each one's."""
    named = [
        f"{plain(name)} for {min(missed, rounds):,}"
        for name, missed in sorted(absences.items(), key=lambda each: (-each[1], each[0]))
        if missed > _LONG_ABSENCE * rounds
    ]
    text = (
        f"Data was missing in some of the {rounds:,} rounds: that of {some(named)}. The model may "
        "fit it less well. To wait for absent devices, raise fleet.min-nodes."
    )
    return [Finding(False, text)] if named else []


def privacy(nodes: Mapping[str, Health], budget: PrivacySection | None) -> list[Finding]:
    if not budget:
        return []
    most = max(nodes.values(), key=lambda health: health.epsilon or 0)
    who = "each node has spent at most" if len(nodes) > 1 else f"{min(nodes)} has spent"
    text = f"Privacy: {who} epsilon {most.spent} of {budget.epsilon:g}, at delta {budget.delta:g}."
    if resting := [name for name, health in nodes.items() if health.budget_spent]:
        text += f" The budget ran out before the last round on {some(resting)}."
    return [Finding(True, text)]


def own_agreement(drift: float | None, *, one_model: bool) -> Finding:
    """Whether a device agreed with the fleet. With `one_model`, it was on the mesh, or closed."""
    if drift is None:
        if one_model:
            return Finding(True, "It holds the fleet's final model.")
        return Finding(None, "The run has no closing, so other nodes may hold other models.")
    facts = f"before closing, its own model was {_percent(drift)} from the final one"
    if drift < _FAR:
        return Finding(True, f"It agreed with the fleet: {facts}.")
    return Finding(False, f"The nodes disagreed: {facts}. {_MIX_FASTER}")


@dataclass(frozen=True)
class _Trend:
    """What a run's training losses did, in words and as flags. By default, nothing is known."""

    text: str = ""
    fell: bool = False
    is_flat: bool = False
    blew_up: bool = False


def _trend(losses: Sequence[float], local_steps: int) -> _Trend:
    if len(losses) < 2 or not any(losses):
        return _Trend()
    start, tenth = losses[0], math.ceil(len(losses) / 10)
    end, noise = fmean(losses[-tenth:]), pstdev(losses[-tenth:])
    least = _UNCHANGED * abs(start)
    # The fall from the first loss and from the first tenth, in units of their noise.
    from_first = (start - end) / (3 * noise + least or 1)
    from_tenth = (fmean(losses[:tenth]) - end) / (4 * noise / tenth**0.5 + least or 1)
    # A round's loss is a mean along its local steps, which may each have left little of it.
    blew_up = 0 < _BLOWN_UP * local_steps * start < max(losses) and not end < start / 2
    peak = f" up to {max(losses):.3g} and then" * (blew_up and max(losses) > 2 * end)
    return _Trend(
        f"its training loss went from {start:.3g}{peak} to {end:.3g}",
        fell=from_first > 1 or (from_tenth > 1 and end < start),
        is_flat=max(abs(from_first), abs(from_tenth)) < 1,
        blew_up=blew_up,
    )


def learning(
    losses: Sequence[float] = (),
    *,
    local_steps: int = 1,
    first: Metrics | None = None,
    last: Metrics | None = None,
    lr: str = "the learning rate",
    alone: bool = False,
) -> Finding:
    """Whether the run learned.

    `losses` are the rounds' means over the nodes, or with `alone` those of a single device.
    `first` and `last` are the metrics of the initial and the final model. They are needed only
    where the losses do not show that the run learned. `lr` names the setting for the user.
    """
    trend = _trend(losses, local_steps)
    facts = trend.text
    if trend.fell and not trend.blew_up:
        return Finding(True, f"The run learned: {facts}.")

    # A node's own loss need not fall on the way to the fleet's optimum, nor need their mean
    # when it is taken along local steps.
    failed = bool(facts) and (trend.blew_up or trend.is_flat or local_steps == 1)
    if first and last and (metric := ranking_metric(key for key in last if key in first)):
        moved = f"its {plain(metric)} went from {first[metric]:.4g} to {last[metric]:.4g}"
        gain = _gain(metric, first[metric], last[metric])
        if gain > (_CLEARLY if trend.blew_up or worst_end(metric) == "lowest" else _SLIGHTLY):
            return Finding(True, f"The run learned: {moved}.")
        failed = failed or not gain > _UNCHANGED
        facts = f"{facts}, and {moved}" if facts else moved
    if failed and not alone:
        advice = f"Check the gradients, and try other values of {lr} or more rounds."
        if trend.blew_up or (trend.text and not trend.is_flat):
            advice = f"Lower {lr}. If the loss still rises, check the gradients and their sign."
        return Finding(False, f"The run has not learned: {facts}. {advice}")
    reason = f"{facts}. A node's own loss need not fall where the nodes' data differ"
    if not facts:
        reason = "it recorded too few losses" + ", and no metric such as accuracy" * (not alone)
        if not losses:
            reason += f". {_RECORD_A_LOSS[local_steps == APP_STEPS]}"
    return Finding(None, f"Whether the run learned is not known: {reason}.")


def _compare(own: Sequence[Metrics], final: Sequence[Metrics]) -> tuple[float, str] | None:
    """The gap between the nodes' metrics of two models, clear from 1 up, and those in words."""
    pairs = [(a, b) for a, b in zip(own, final, strict=False) if a and b]
    metric = ranking_metric(key for a, b in pairs[:1] for key in a if key in b)
    if not metric:
        return None
    values = [(a[metric], b[metric]) for a, b in pairs if metric in a and metric in b]
    gap = fmean(0 if abs(a - b) < _UNCHANGED else abs(_gain(metric, a, b)) for a, b in values)
    theirs, mean = [a for a, _ in values], sum(b for _, b in values) / len(values)
    return (
        gap / (_CLEARLY if worst_end(metric) == "lowest" else _HALF),
        f"{plain(metric)} {min(theirs):.4g} to {max(theirs):.4g}, against {mean:.4g}",
    )


def _gain(metric: str, before: float, after: float) -> float:
    """The improvement, as a share of the larger value, but in points for a score from 0 to 1."""
    score = worst_end(metric) == "lowest"
    change = after - before if score else before - after
    if score and 0 <= before <= 1 and 0 <= after <= 1:
        return change
    return change / (max(abs(before), abs(after)) or 1)


def _percent(share: float) -> str:
    if share < 1e-6:  # which "g" would give an exponent
        return f"{100 * share:.6f}".rstrip("0").rstrip(".") + "%"
    return f"{100 * share:.2g}%" if share < 0.995 else f"{100 * share:,.0f}%"
