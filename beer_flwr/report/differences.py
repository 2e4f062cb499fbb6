"""How the nodes of a simulation differ: in the size of their data, their labels and their loss."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from beer_flwr.report.run_folder import NodeSummary
from beer_flwr.report.tables import MAX_NODE_ROWS, number, shares

_MAX_COLUMNS = 100


@dataclass(frozen=True)
class Differences:
    """The content of the report's section on the nodes."""

    findings: list[str]
    nodes: Sequence[NodeSummary]  # those that get a row
    labels: list[str]
    mixes: list[list[float]]  # for each row, each label's share of its examples
    examples: list[float]  # for each row, as a share of the largest value, for the bars
    losses: list[float]


def differences(nodes: Sequence[NodeSummary]) -> Differences | None:
    """The section, if there are several nodes and something is known of their data or losses."""
    examples = _finite([node.examples for node in nodes])
    losses = _finite([node.loss for node in nodes])
    labelled = [node for node in nodes if any(node.labels.values())]
    if len(nodes) < 2 or not (examples or losses or labelled):
        return None
    totals: Counter[str] = Counter()
    for node in labelled:
        totals.update(node.labels)
    labels = sorted((label for label, _ in totals.most_common(_MAX_COLUMNS)), key=_naturally)

    findings = []
    if examples:
        findings.append(f"A node has {_span(examples, 'examples')}.")
    if labelled[1:]:
        apart = fmean(_distance(node.labels, totals) for node in labelled)
        findings.append(
            f"On average, {apart:.0%} of a node's examples would need another label for its mix "
            "to be the fleet's."
        )
    if losses:
        findings.append(
            f"Over the last tenth of the rounds, its training loss was {_span(losses)}."
        )
    shown = nodes
    if len(nodes) > MAX_NODE_ROWS:
        shown = _evenly(labelled or nodes)
        order = "from the highest loss to the lowest" if losses else "spread over the fleet"
        findings.append(f"These are {len(shown)} of the {len(nodes):,} nodes, {order}.")

    mixes = [
        [node.labels.get(label, 0) / (sum(node.labels.values()) or 1) for label in labels]
        for node in shown
    ]
    bars = shares([node.examples for node in shown]), shares([node.loss for node in shown])
    return Differences(findings, shown, labels, mixes, *bars)


def _finite(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def _span(values: Sequence[float], unit: str = "") -> str:
    low, middle, high = (number(float(of(values))) for of in (min, median, max))
    if low == high:
        return f"{low} {unit}".strip()
    return f"{low} to {high} {unit}".strip() + f", with a median of {middle}"


def _distance(own: dict[str, int], totals: Counter[str]) -> float:
    """The total variation distance between two mixes."""
    size, everyones = sum(own.values()), totals.total()
    return 1 - sum(min(count / size, totals[label] / everyones) for label, count in own.items())


def _evenly(nodes: Sequence[NodeSummary]) -> list[NodeSummary]:
    """As many nodes as the table holds, evenly spread from the highest loss to the lowest."""
    ranked = sorted(nodes, key=lambda node: -max(_finite([node.loss]), default=-math.inf))
    places = np.linspace(0, len(ranked) - 1, min(len(ranked), MAX_NODE_ROWS)).round()
    return [ranked[int(place)] for place in places]


def _naturally(label: str) -> tuple[int, str]:
    return len(label) if label.isdecimal() else 1000, label
