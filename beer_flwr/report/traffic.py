"""A run's bytes beside those of FedAvg over the same rounds."""

from collections.abc import Mapping
from dataclasses import dataclass

from beer_flwr.report.history import History
from beer_flwr.report.verdict import beside_fedavg, fedavg_bytes
from beer_flwr.text import size


@dataclass(frozen=True)
class Bar:
    label: str
    share: float  # of the longest
    cells: list[str]
    baseline: bool


def fedavg_so_far(history: History, round_: int | None = None) -> float:
    """The mean that a node would have sent, and received, by this round or by the last."""
    start = history.start
    steps = (s for s in reversed(history.steps) if round_ is None or s.round <= round_)
    if (step := next(steps, None)) and step.fedavg_bytes is not None:
        return step.fedavg_bytes
    trained = min(history.round if round_ is None else round_, start.rounds)  # it has no closing
    missed = sum(max(0, trained - left) for left in history.departures) / max(1, start.nodes)
    return fedavg_bytes(start.parameters + start.buffers, 1) * max(
        0, trained - start.round - missed
    )


def fedavg_curve(history: History) -> dict[int, float | None]:
    return {step.round: fedavg_so_far(history, step.round) for step in history.steps}


def bars(history: History) -> list[Bar]:
    """Their cells are a node's bytes, the fleet's if there is one, and the ratio to FedAvg."""
    if not history.steps:
        return []
    (sent, received), nodes = history.traffic, history.start.nodes
    fedavg = fedavg_so_far(history)
    counts: Mapping[str, float] = {
        "sent": sent,
        "received": received,
        "FedAvg, each way": fedavg,
    }
    rows = []
    for label, count in counts.items():
        baseline = label.startswith("FedAvg")
        ratio = "" if baseline or not (count and fedavg) else beside_fedavg(count, fedavg)
        cells = [size(count), *[size(count * nodes)] * (nodes > 1), ratio]
        rows.append(Bar(label, count / (max(counts.values()) or 1), cells, baseline))
    return rows
