"""What a node on a device leaves behind: a log of its progress, its model and its summary."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from beer_flwr.core.layout import Array, Layout, Role
from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import BeerError
from beer_flwr.fleet.storage import TensorFile, require_writable, write_atomically
from beer_flwr.net.client.client import Client
from beer_flwr.net.client.hooks import Progress
from beer_flwr.protocol.plans import LIVE_KEYS
from beer_flwr.report import verdict
from beer_flwr.report.device_log import DeviceLog
from beer_flwr.report.history import History
from beer_flwr.report.rows import Metrics, Start, Step
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.text import assignments, plain, size

log = logging.getLogger(__name__)

_LOG_SECONDS = 10


class Results:
    """Writes a node's metrics, model and summary to `out`, or else to its run's state folder.

    The figures go on from those that the node's earlier processes have recorded for the run.
    """

    def __init__(self, client: Client, layout: Layout, state: Path, out: Path | None) -> None:
        if out:
            require_writable(out)  # now, not after a week of training
        self.record = DeviceLog(client.name)
        self._client, self._layout = client, layout
        self._values = layout.size() + layout.size(Role.BUFFER)
        self._state, self._out = state, out
        self._started_at = self._stepped_at = self._logged_at = time.monotonic()
        self._has_stepped, self._rounds_taken = False, 0
        self._recipe: Recipe | None = None  # that the record knows of

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self._out or self._state / self._client.run)

    def started(self) -> None:
        """Begins this process's part of the record."""
        self._started_at = self._stepped_at = time.monotonic()
        client, recipe = self._client, self._client.recipe
        self._recipe, _ = recipe, self._earlier  # That is read before this process adds to it.
        start = Start(
            round=client.progress().round,
            run=client.run,
            engine="client",
            nodes=1,
            rounds=recipe.rounds,
            consensus_rounds=recipe.closes,
            parameters=self._layout.size(),
            buffers=self._layout.size(Role.BUFFER),
            settings={"node": client.name, **recipe.settings()},
        )
        self.record.start(self.folder, start)
        where = "the mesh (beer-mesh)" if recipe.mesh else "a graph"
        if not client.view.ended:
            log.info("%s trains on %s, with %s", client.name, where, assignments(recipe.settings()))

    def stepped(self, progress: Progress) -> None:
        """Records a round and any change of the schedule, and logs a line now and then."""
        self._stepped_at, self._has_stepped = time.monotonic(), True
        old, recipe = self._recipe, self._client.recipe
        if old and old != recipe:
            self._recipe, settings = recipe, {key: recipe.settings()[key] for key in LIVE_KEYS}
            log.info("%s follows the run's change to %s", progress.name, assignments(settings))
            self.record.rescheduled(old, recipe)
        self.record.step(
            progress.round,
            progress.loss,
            progress.bytes_sent,
            progress.bytes_received,
            progress.neighbours,
            taken=progress.rounds_taken - self._rounds_taken,
            fedavg=verdict.fedavg_bytes(self._values, self._rounds_trained(progress)),
        )
        self._rounds_taken = progress.rounds_taken
        if self._stepped_at - self._logged_at >= _LOG_SECONDS:
            self._logged_at = self._stepped_at
            doing = "closing" if progress.round > recipe.rounds else "training"
            log.info(
                "%s is at round %d of %d: %s, %s bytes sent",
                *(progress.name, progress.round, recipe.last_round),
                doing if progress.loss is None else f"loss {progress.loss:.4g}",
                f"{progress.bytes_sent:,}",
            )

    def write_model(self, tensors: Mapping[str, Array]) -> None:
        if aside := self.folder.set_aside_other_runs(self._client.run):
            log.info("moved an earlier run's result to %s", aside)
        self.folder.write_model(tensors)
        with suppress(OSError):
            self._unfinished_path.unlink()

    def write_unfinished(self, round_: int, export: Callable[[], Mapping[str, Array]]) -> None:
        """Writes the model beside the checkpoints, where no later run overwrites it."""
        name, path = self._client.name, self._unfinished_path
        try:
            write_atomically(path, TensorFile(export(), {"round": str(round_)}), private=True)
            log.info("%s has left its model of round %d in %s", name, round_, path)
        except BeerError as error:
            log.warning("%s cannot write its model of round %d: %s", name, round_, error)

    def write_summary(self, metrics: Metrics) -> Summary:
        """Writes summary.json. A node that was started again after the end keeps its figures."""
        before = self._earlier[1]
        if before and not self._has_stepped and before.rounds == self._client.recipe.rounds:
            summary = before.model_copy(deep=True)
            summary.metrics = summary.nodes[0].metrics = metrics or summary.metrics
        else:
            summary = self._summary(metrics)
        own, earlier = summary.nodes[0], before.nodes[0].deposit_bytes_sent if before else 0
        own.deposit_bytes_sent = earlier + self._client.progress().deposit_bytes_sent
        if summary.verdict:  # a deposit may follow the end
            moved = self._traffic(own)
            summary.verdict.bytes_sent, summary.verdict.findings[0] = round(moved.sent), moved.text
        self.folder.write_summary(summary)
        return summary

    def announce(self, metrics: Metrics) -> None:
        """Ends the record, and logs where the final model is."""
        self.record.end(metrics)
        listed = "".join(f", {plain(key)} {value:.4g}" for key, value in metrics.items())
        path = self.folder.model_path()
        log.info("%s has finished%s. Its model is %s", self._client.name, listed, path)

    def conclude(self, metrics: Metrics) -> Summary:
        """Leaves the result at the relay if asked, counts those bytes, and logs the verdict."""
        self._client.exporter.wait_for_deposit()
        summary = self.write_summary(metrics)
        for finding in summary.verdict.findings if summary.verdict else ():
            log.info("%s", finding)
        for warning in summary.verdict.warnings if summary.verdict else ():
            log.warning("%s", warning)
        return summary

    def _summary(self, metrics: Metrics) -> Summary:
        client, progress, recipe = self._client, self._client.progress(), self._client.recipe
        last, before = self._earlier
        has_stayed = client.view.incarnation or last.round >= recipe.rounds
        totals = {
            "metrics": metrics,
            "loss": None,
            "bytes_sent": round(last.bytes_sent) + progress.bytes_sent,
            "bytes_received": round(last.bytes_received) + progress.bytes_received,
            "left_at": None if has_stayed else last.round,
            "rounds_trained": self._rounds_trained(progress),
            "held_back": client.held_back(),
            "aggregates": progress.aggregates or bool(before and before.nodes[0].aggregates),
        }
        own = NodeSummary.model_validate(vars(progress) | totals)
        self.record.flush()
        losses = [step.loss for step in self._steps() if step.loss is not None]
        one_model = recipe.mesh or recipe.closes or not progress.neighbours
        budget = client.ledger.settings if client.ledger else None
        return Summary(
            run=client.run,
            rounds=recipe.rounds,
            consensus_rounds=recipe.closes,
            seconds=self._stepped_at - self._started_at + (before.seconds if before else 0),
            metrics=metrics,
            nodes=[own],
            parameters=self._layout.size(),
            settings=recipe.settings() | (budget.model_dump() if budget else {}),
            verdict=verdict.judge(
                self._traffic(own),
                verdict.own_agreement(own.drift, one_model=one_model),
                verdict.learning(losses, local_steps=recipe.local_steps, alone=True),
                *verdict.troubles({own.name: own.health}, recipe.rounds),
                *verdict.held_back(own.held_back),
                *verdict.missing_data(client.view.absences, recipe.rounds),
                *verdict.privacy({own.name: own.health}, budget),
            ),
        )

    def _rounds_trained(self, progress: Progress) -> int:
        """The rounds for which FedAvg's bytes count. A restart may repeat some, which do not."""
        last, a_round = self._earlier[0], verdict.fedavg_bytes(self._values, 1)
        earlier = last.round if last.fedavg_bytes is None else round(last.fedavg_bytes / a_round)
        trained = earlier + (progress.rounds_trained or 0)
        return min(trained, progress.round, self._client.recipe.rounds)

    def _traffic(self, own: NodeSummary) -> verdict.Traffic:
        rounds = self._client.recipe.rounds if own.rounds_trained is None else own.rounds_trained
        moved = verdict.traffic(*own.all_bytes, rounds=rounds, values=self._values, who=own.name)
        role = " That includes its work as an aggregator, which ordinary members are spared."
        deposit = (
            f" Handing over its model, for `beer pull` and for absent devices, took "
            f"{size(own.deposit_bytes_sent)} of what it sent."
        )
        return replace(
            moved, text=moved.text + role * own.aggregates + deposit * bool(own.deposit_bytes_sent)
        )

    @cached_property
    def _earlier(self) -> tuple[Step, Summary | None]:
        """The run's totals from before this process, and the summary of any end that it has had."""
        steps = self._steps()
        last = Step(
            round=max((step.round for step in steps), default=0),
            loss=None,
            bytes_sent=max((step.bytes_sent for step in steps), default=0),
            bytes_received=max((step.bytes_received for step in steps), default=0),
            fedavg_bytes=steps[-1].fedavg_bytes if steps else None,
        )
        return last, self.folder.summary_of(self._client.run)

    @property
    def _unfinished_path(self) -> Path:
        return self._state / self._client.run / "unfinished.safetensors"

    def _steps(self) -> list[Step]:
        """This run's rounds on record, across restarts. The record is not needed to train."""
        with suppress(BeerError):
            history = History.load(self.folder.path)
            return history.steps if history.start.run == self._client.run else []
        return []
