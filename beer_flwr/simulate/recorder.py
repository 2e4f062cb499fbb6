"""What every engine does with a run: it logs the rounds, shows them, and writes the summary."""

from numpy.typing import ArrayLike

from beer_flwr.fleet.config import Fleet
from beer_flwr.report import verdict
from beer_flwr.report.metrics_log import MetricsLog
from beer_flwr.report.rows import Metrics, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.simulate.conclusion import VerdictEvaluator, judge
from beer_flwr.simulate.observer import Observer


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
        if loss is not None:
            self.node_losses.add(round_, node_losses)
        fedavg = verdict.fedavg_bytes(self.start.parameters + self.start.buffers, rounds_trained)
        has_rested = rounds_trained != min(round_, self.start.rounds)
        self.step(round_, loss, sent, received, fedavg if has_rested else None)

    def conclude(
        self,
        nodes: list[NodeSummary],
        metrics: Metrics,
        evaluator: VerdictEvaluator,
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
        summary.verdict = judge(self.fleet, summary, self.losses, evaluator, self.start.buffers)
        self.folder.write_summary(summary)
        return summary
