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
from beer_flwr.report.run_folder import Summary
from beer_flwr.report.verdict import Finding, Verdict

_SETTLING_BATCHES = 30  # PyTorch's running statistics forget 96% in so many
INITIAL = 0  # the round of the initial model

Scores = tuple[Metrics, dict[str, Metrics]]
"""The metrics of a round's mean model, and some nodes' metrics of their own models."""


class Evaluator(Protocol):
    """An engine's extra evaluations. The verdict asks only for those that it depends on."""

    def scores(self, round_: int) -> Scores:
        """Of the initial model or of the last training round. They are empty if not known."""

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        """Some nodes' metrics of the final model, after so many of their own batches have moved
        its BatchNorm statistics. There are none for a model without those."""


def has_batch_norm(layout: Layout) -> bool:
    names = (tensor.name for tensor in layout.select(Role.BUFFER))
    return any(name.endswith(("running_mean", "moving_mean")) for name in names)


def judge(
    fleet: Fleet, summary: Summary, losses: Sequence[float], evaluator: Evaluator, buffers: int
) -> Verdict:
    """The verdict on the nodes that took part to the end."""
    stayed = [node for node in summary.nodes if node.left_at is None] or summary.nodes
    final = {node.name: node.metrics for node in stayed}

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
        compared = beside_the_final(evaluator.scores(summary.rounds)[1])
        agreed = verdict.agreement(drifts, *compared)
        if agreed.warns and summary.metrics:
            solved = verdict.has_solved(evaluator.scores(INITIAL)[0], summary.metrics)
            agreed = verdict.agreement(drifts, *compared, solved=solved)
    elif algorithm == MESH or ALGORITHMS[algorithm].server or not summary.disagreement:
        agreed = verdict.agreement()
    else:
        mean = [summary.metrics] * len(final)
        agreed = verdict.agreement([summary.disagreement], [*final.values()], mean, closed=False)

    app, steps = fleet.task.kind == "flower", fleet.training.local_steps
    learning = partial(
        verdict.learning,
        local_steps=verdict.APP_STEPS if app else steps,
        last=summary.metrics,
        lr="the app's learning rate" if app else f"training.lr (now {summary.settings['lr']:g})",
    )
    learned = learning(losses)
    if summary.metrics and not learned.holds:
        learned = learning(losses, first=evaluator.scores(INITIAL)[0])
    elif summary.metrics and not agreed.holds:  # Nodes that drift apart fit their own data well.
        by_metrics = learning(first=evaluator.scores(INITIAL)[0])
        learned = learned if by_metrics.holds is None else by_metrics

    statistics: list[Finding] = []
    # An app's gradient is a whole local training, which must not run more often than it asks.
    if summary.metrics and stayed[1:] and not app:
        own = evaluator.with_own_statistics(min(_SETTLING_BATCHES, summary.rounds * steps))
        statistics = verdict.statistics(*beside_the_final(own))
    healths = {node.name: node.health for node in summary.nodes}
    absences = {n.name: summary.rounds - n.left_at for n in summary.nodes if n.left_at is not None}
    return verdict.judge(
        moved,
        agreed,
        learned,
        *statistics,
        *verdict.troubles(healths, summary.rounds),
        *verdict.held_back(name for node in stayed for name in node.held_back),
        *verdict.missing_data(absences, summary.rounds),
        *verdict.privacy(healths, fleet.file.privacy),
    )
