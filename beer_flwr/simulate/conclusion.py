"""The verdict on a simulated run, from what either engine can find out after its last round."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Protocol

from beer_flwr.core.layout import Layout, Role
from beer_flwr.core.step.settings import ALGORITHMS, MESH
from beer_flwr.fleet.config import Fleet
from beer_flwr.report import verdict
from beer_flwr.report.rows import Metrics
from beer_flwr.report.run_folder import Summary
from beer_flwr.report.verdict import Finding, Verdict

_SETTLING_BATCHES = 30  # PyTorch's running statistics forget 96% in so many


class Evidence(Protocol):
    """Each of these costs evaluations, so it is asked for only if the verdict depends on it."""

    def before_closing(self) -> dict[str, Metrics]:
        """Some nodes' metrics of their own models."""

    def at_the_start(self) -> Metrics:
        """Of the initial model."""

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        """Some nodes' metrics of their final models, after so many batches moved the buffers."""


def has_batch_norm(layout: Layout) -> bool:
    names = (tensor.name for tensor in layout.select(Role.BUFFER))
    return any(name.endswith(("running_mean", "moving_mean")) for name in names)


def conclude(
    fleet: Fleet,
    summary: Summary,
    losses: Sequence[float],
    evidence: Evidence,
    *,
    buffers: int,
    batch_norm: bool,
) -> Verdict:
    stayed = [node for node in summary.nodes if node.left_at is None] or summary.nodes
    final = {node.name: node.metrics for node in stayed}
    at_the_start = cache(evidence.at_the_start)

    def beside_the_final(own: dict[str, Metrics]) -> tuple[list[Metrics], list[Metrics]]:
        names = [name for name in own if name in final]
        return [own[name] for name in names], [final[name] for name in names]

    moved = verdict.fleet_traffic(
        [node.all_bytes for node in stayed if not node.aggregates],
        [node.all_bytes for node in stayed if node.aggregates],
        rounds=fmean(node.rounds_trained or 0 for node in stayed),
        values=summary.parameters + buffers,
    )

    algorithm = fleet.training.algorithm or ""
    if drifts := [node.drift for node in stayed if node.drift is not None]:
        compared = beside_the_final(evidence.before_closing())
        agreed = verdict.agreement(drifts, *compared)
        if agreed.warns and summary.metrics:
            solved = verdict.has_solved(at_the_start(), summary.metrics)
            agreed = verdict.agreement(drifts, *compared, solved=solved)
    elif algorithm == MESH or ALGORITHMS[algorithm].server or not summary.disagreement:
        agreed = verdict.agreement()
    else:
        mean = [summary.metrics] * len(final)
        agreed = verdict.agreement([summary.disagreement], [*final.values()], mean, closed=False)

    app, steps = fleet.task.kind == "flower", fleet.training.local_steps

    def learning(losses: Sequence[float], first: Metrics | None = None) -> Finding:
        return verdict.learning(
            losses,
            local_steps=verdict.APP_STEPS if app else steps,
            first=first,
            last=summary.metrics,
            lr="the app's learning rate"
            if app
            else f"training.lr (now {summary.settings['lr']:g})",
        )

    learned = learning(losses)
    if summary.metrics and not learned.holds:
        learned = learning(losses, at_the_start())
    elif summary.metrics and not agreed.holds:  # nodes that drift apart fit their own data well
        by_metrics = learning([], at_the_start())
        learned = learned if by_metrics.holds is None else by_metrics

    others = []
    # An app's gradient is a whole local training, which must not run more often than it asks.
    if batch_norm and summary.metrics and stayed[1:] and not app:
        batches = min(_SETTLING_BATCHES, summary.rounds * steps)
        others = verdict.statistics(*beside_the_final(evidence.with_own_statistics(batches)))
    healths = {node.name: node.health for node in summary.nodes}
    others += verdict.troubles(healths, summary.rounds)
    others += verdict.held_back(name for node in stayed for name in node.held_back)
    others += verdict.privacy(healths, fleet.file.privacy)
    return verdict.judge(moved, agreed, learned, *others)
