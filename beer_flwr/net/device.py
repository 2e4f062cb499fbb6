"""A standalone client on a device: it logs its progress and saves its result."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from beer_flwr.core.layout import Model
from beer_flwr.errors import RunOverError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.storage import require_writable
from beer_flwr.net.client import Progress
from beer_flwr.net.host import RunReplacedError
from beer_flwr.net.training import TaskNode
from beer_flwr.report.run_folder import Metrics, NodeSummary, RunFolder, Summary

log = logging.getLogger(__name__)

_LOG_SECONDS = 10


def run_client(
    bundle: Path | str,
    *,
    overrides: Sequence[str] = (),
    state: Path | None = None,
    out: Path | None = None,
    stay: bool = False,
    insecure: bool = False,
) -> Summary:
    """Trains the bundle's task to the end of the run. With `stay`, of every later run too."""
    while True:
        loaded = Bundle.load(bundle, "node")  # anew for each run, which may have another bundle
        device = _Device(loaded, state or loaded.default_state(), out, overrides, insecure)
        try:
            with device.client:
                return device.run(stay)
        except RunReplacedError as error:
            if not stay:
                raise
            log.info("%s", error)


class _Device(TaskNode):
    def __init__(
        self,
        bundle: Bundle,
        state: Path,
        out: Path | None,
        overrides: Sequence[str],
        insecure: bool,
    ) -> None:
        if out:
            require_writable(out)  # now, not after a week of training
        super().__init__(bundle, state=state, overrides=overrides, insecure=insecure)
        self._state, self._out = state, out
        self._started_at = self._stepped_at = self._logged_at = time.monotonic()
        self._metrics: Metrics = {}

    def run(self, stay: bool) -> Summary:
        try:
            self.train()
            summary = self._write_summary()  # again, now that every byte has been sent
        except RunOverError as error:
            if not stay or isinstance(error, RunReplacedError):
                raise
            log.warning("%s", error)
            self.client.linger()
        if stay:
            log.info("%s stays, for `beer pull` and for the next run", self.client.name)
            self.client.linger()
        return summary

    def started(self) -> None:
        self._started_at = self._stepped_at = time.monotonic()

    def stepped(self, progress: Progress, model: Model) -> None:
        self._stepped_at = time.monotonic()
        if self._stepped_at - self._logged_at >= _LOG_SECONDS:
            self._logged_at = self._stepped_at
            loss = "closing" if progress.loss is None else f"loss {progress.loss:.4g}"
            log.info(
                "%s is at round %d of %d: %s, %s bytes sent",
                *(self.client.name, progress.round, progress.last_round, loss),
                f"{progress.bytes_sent:,}",
            )

    def finished(self, model: Model) -> None:
        folder = self._folder()
        if aside := folder.set_aside_other_runs(self.client.node.view.run):
            log.info("moved an earlier run's result to %s", aside)
        folder.write_model(self.objective.export(model))
        self._metrics = self.objective.evaluate(model)
        self._write_summary()
        metrics = "".join(f", {key} {value:.4g}" for key, value in self._metrics.items())
        log.info(
            "%s has finished%s. Its model is %s", self.client.name, metrics, folder.model_path()
        )

    def _folder(self) -> RunFolder:
        return RunFolder(self._out or self._state / self.client.node.view.run)

    def _write_summary(self) -> Summary:
        node, progress = self.client.node, self.client.progress()
        assert node.recipe
        own = NodeSummary(
            name=node.name,
            metrics=self._metrics,
            bytes_sent=progress.bytes_sent,
            bytes_received=progress.bytes_received,
            closing_bytes_sent=progress.closing_bytes_sent,
        )
        summary = Summary(
            run=node.view.run,
            rounds=node.recipe.rounds,
            consensus_rounds=node.recipe.consensus_rounds,
            seconds=self._stepped_at - self._started_at,
            metrics=self._metrics,
            nodes=[own],
            parameters=self.objective.layout.size(),
        )
        self._folder().write_summary(summary)
        return summary
