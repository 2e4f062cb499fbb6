"""What every engine does with a run: it logs the rounds, shows them, and writes the summary."""

from collections.abc import Sequence
from functools import cache, partial
from statistics import fmean
from typing import Protocol

from numpy.typing import ArrayLike

from beer_flwr.core.layout import Layout, Role
from beer_flwr.core.step.settings import ALGORITHMS, MESH
from beer_flwr.fleet.config import Fleet
from beer_flwr.report import verdict
from beer_flwr.report.metrics_log import MetricsLog
from beer_flwr.report.rows import Metrics, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.report.verdict import Finding, Verdict
from beer_flwr.simulate.observer import Observer

_SETTLING_BATCHES = 30  # PyTorch's running statistics forget 96% in so many


class Evidence(Protocol):
    """Extra evaluations for the verdict, which asks only for those that it depends on."""

    def before_closing(self) -> dict[str, Metrics]:
        """Some nodes' metrics of their own models after the last training round."""

    def at_the_start(self) -> Metrics:
        """The metrics of the initial model."""

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        """Some nodes' metrics of the final model, after so many of their own batches have moved
        its BatchNorm statistics. There are none for a model without those."""


class Recorder(MetricsLog):
    """A simulation's metrics log, which also keeps the observer up to date."""

    def __init__(self, fleet: Fleet, folder: RunFolder, observer: Observer, start: Start) -> None:
        observer.started(start)
        super().__init__(folder, start)
        self.fleet, self.observer = fleet, observer

    def step(
        self,
        round_: int,
        loss: float | None,
        sent: float,
        received: float,
        fedavg: float | None = None,
    ) -> None:
        super().step(round_, loss, sent, received, fedavg)
        self.observer.round_done(round_, max(round_, self.start.last_round), loss, sent)

    def nodes_stepped(
        self,
        round_: int,
        loss: float | None,
        node_losses: ArrayLike,
        sent: float,
        received: float,
        rounds_trained: float,
    ) -> None:
        """Records a round of nodes without a ServerApp. The last three are a node's mean totals."""
        start = self.start
        if loss is not None:
            self.node_losses.add(round_, node_losses)
        fedavg = verdict.fedavg_bytes(start.parameters + start.buffers, rounds_trained)
        has_rested = rounds_trained != min(round_, start.rounds)
        self.step(round_, loss, sent, received, fedavg if has_rested else None)

    def conclude(
        self,
        nodes: list[NodeSummary],
        metrics: Metrics,
        evidence: Evidence,
        *,
        seconds: float,
        disagreement: float | None,
    ) -> Summary:
        """Writes the summary at once, and then again with the verdict, which may take a while."""
        for node, loss in zip(nodes, self.node_losses.at_the_end(), strict=True):
            node.loss = loss
        summary = Summary(
            **self.start.model_dump(exclude={"nodes", "graph"}),
            seconds=seconds,
            metrics=metrics,
            nodes=nodes,
            disagreement=disagreement,
        )
        self.folder.write_summary(summary)
        summary.verdict = _judge(self.fleet, summary, self.losses, evidence, self.start.buffers)
        self.folder.write_summary(summary)
        return summary


def has_batch_norm(layout: Layout) -> bool:
    names = (tensor.name for tensor in layout.select(Role.BUFFER))
    return any(name.endswith(("running_mean", "moving_mean")) for name in names)


def _judge(
    fleet: Fleet, summary: Summary, losses: Sequence[float], evidence: Evidence, buffers: int
) -> Verdict:
    """The verdict on the nodes that took part to the end."""
    stayed = [node for node in summary.nodes if node.left_at is None] or summary.nodes
    final = {node.name: node.metrics for node in stayed}
    at_the_start = cache(evidence.at_the_start)

    def beside_the_final(own: dict[str, Metrics]) -> tuple[list[Metrics], list[Metrics]]:
        names = [name for name in own if name in final]
        return [own[name] for name in names], [final[name] for name in names]

    moved = verdict.traffic(
        *map(fmean, zip(*(node.all_bytes for node in stayed), strict=True)),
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
    learning = partial(
        verdict.learning,
        local_steps=verdict.APP_STEPS if app else steps,
        last=summary.metrics,
        lr="the app's learning rate" if app else f"training.lr (now {summary.settings['lr']:g})",
    )
    learned = learning(losses)
    if summary.metrics and not learned.holds:
        learned = learning(losses, first=at_the_start())
    elif summary.metrics and not agreed.holds:  # Nodes that drift apart fit their own data well.
        by_metrics = learning(first=at_the_start())
        learned = learned if by_metrics.holds is None else by_metrics

    statistics: list[Finding] = []
    # An app's gradient is a whole local training, which must not run more often than it asks.
    if summary.metrics and stayed[1:] and not app:
        own = evidence.with_own_statistics(min(_SETTLING_BATCHES, summary.rounds * steps))
        statistics = verdict.statistics(*beside_the_final(own))
    healths = {node.name: node.health for node in summary.nodes}
    return verdict.judge(
        moved,
        agreed,
        learned,
        *statistics,
        *verdict.troubles(healths, summary.rounds),
        *verdict.held_back(name for node in stayed for name in node.held_back),
        *verdict.privacy(healths, fleet.file.privacy),
    )
