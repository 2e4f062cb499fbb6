"""The verdict on a simulated run, from what an engine can find out after its last round."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Protocol

from beer_flwr.core.layout import Layout, Role
from beer_flwr.core.step.settings import ALGORITHMS, MESH
from beer_flwr.fleet.config import Fleet
from beer_flwr.report import verdict
from beer_flwr.report.rows import Metrics
from beer_flwr.report.run_folder import NodeSummary, Summary
from beer_flwr.report.verdict import Finding, Verdict

_SETTLING_BATCHES = 30  # PyTorch's running statistics forget 96% in so many
INITIAL = 0  # the round of the initial model

Scores = tuple[Metrics, dict[str, Metrics]]
"""The metrics of a round's mean model, and some nodes' metrics of their own models."""


class VerdictEvaluator(Protocol):
    """An engine's extra evaluations. The verdict asks only for those that it depends on."""

    def scores(self, round_: int) -> Scores:
        """The scores of round `INITIAL` or of the last training round. Empty if not known."""

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        """Some nodes' metrics of the final model, after so many of their own batches have moved
        its BatchNorm statistics. There are none for a model without those."""


def has_batch_norm(layout: Layout) -> bool:
    names = (tensor.name for tensor in layout.select(Role.BUFFER))
    return any(name.endswith(("running_mean", "moving_mean")) for name in names)


def judge(
    fleet: Fleet,
    summary: Summary,
    losses: Sequence[float],
    evaluator: VerdictEvaluator,
    buffers: int,
) -> Verdict:
    """The verdict on the nodes that took part to the end."""
    stayed = [node for node in summary.nodes if node.left_at is None] or summary.nodes
    agreed = _agreement(fleet, summary, stayed, evaluator)
    learned, statistics = _learning(fleet, summary, losses, evaluator, agreed), []
    # An app's gradient is a whole local training, which must not run more often than it asks.
    if summary.metrics and stayed[1:] and fleet.task.kind != "flower":
        batches = min(_SETTLING_BATCHES, summary.rounds * fleet.training.local_steps)
        statistics = verdict.statistics(*_paired(evaluator.with_own_statistics(batches), stayed))
    healths = {node.name: node.health for node in summary.nodes}
    absences = {n.name: summary.rounds - n.left_at for n in summary.nodes if n.left_at is not None}
    return verdict.judge(
        verdict.fleet_traffic(
            [node.all_bytes for node in stayed if not node.aggregates],
            [node.all_bytes for node in stayed if node.aggregates],
            rounds=fmean(node.rounds_trained or 0 for node in stayed),
            values=summary.parameters + buffers,
        ),
        agreed,
        learned,
        *statistics,
        *verdict.troubles(healths, summary.rounds),
        *verdict.held_back(name for node in stayed for name in node.held_back),
        *verdict.missing_data(absences, summary.rounds),
        *verdict.privacy(healths, fleet.file.privacy),
    )


def _agreement(
    fleet: Fleet, summary: Summary, nodes: list[NodeSummary], evaluator: VerdictEvaluator
) -> Finding:
    """Whether the nodes held nearly one model before closing, or at the end of a run without it."""
    if drifts := [node.drift for node in nodes if node.drift is not None]:
        compared = _paired(evaluator.scores(summary.rounds)[1], nodes)
        if not (agreed := verdict.agreement(drifts, *compared)).warns or not summary.metrics:
            return agreed
        solved = verdict.has_solved(evaluator.scores(INITIAL)[0], summary.metrics)
        return verdict.agreement(drifts, *compared, solved=solved)
    algorithm = fleet.training.algorithm or ""
    if algorithm == MESH or ALGORITHMS[algorithm].server or not summary.disagreement:
        return verdict.agreement()
    own, mean = [node.metrics for node in nodes], [summary.metrics] * len(nodes)
    return verdict.agreement([summary.disagreement], own, mean, closed=False)


def _learning(
    fleet: Fleet,
    summary: Summary,
    losses: Sequence[float],
    evaluator: VerdictEvaluator,
    agreed: Finding,
) -> Finding:
    """Whether the run learned: by its losses, or where they do not tell, by its metrics."""
    app = fleet.task.kind == "flower"
    learning = partial(
        verdict.learning,
        local_steps=verdict.APP_STEPS if app else fleet.training.local_steps,
        last=summary.metrics,
        lr="the app's learning rate" if app else f"training.lr (now {summary.settings['lr']:g})",
    )
    by_losses = learning(losses)
    if not summary.metrics or (by_losses.holds and agreed.holds):
        return by_losses
    # Nodes that drift apart fit their own data well, so then a falling loss proves nothing.
    by_metrics = learning(() if by_losses.holds else losses, first=evaluator.scores(INITIAL)[0])
    return by_losses if by_losses.holds and by_metrics.holds is None else by_metrics


def _paired(
    other: dict[str, Metrics], nodes: list[NodeSummary]
) -> tuple[list[Metrics], list[Metrics]]:
    """Some nodes' metrics of another model, and the same nodes' metrics of the final one."""
    known = [node for node in nodes if node.name in other]
    return [other[node.name] for node in known], [node.metrics for node in known]
