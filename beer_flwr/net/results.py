"""What a node on a device leaves behind: a log of its progress, its model and its summary."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from beer_flwr.core.layout import Array, Layout
from beer_flwr.fleet.storage import require_writable
from beer_flwr.net.client import Client, Progress
from beer_flwr.report.device_log import DeviceLog
from beer_flwr.report.rows import Metrics, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary

log = logging.getLogger(__name__)

_LOG_SECONDS = 10


class Results:
    """They go to `out`, or else to the run's folder under `state`."""

    def __init__(self, client: Client, layout: Layout, state: Path, out: Path | None) -> None:
        if out:
            require_writable(out)  # now, not after a week of training
        self._client, self._layout = client, layout
        self._state, self._out = state, out
        self._record = DeviceLog(client.name)
        self._started_at = self._stepped_at = self._logged_at = time.monotonic()

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self._out or self._state / self._client.run)

    def started(self) -> None:
        self._started_at = self._stepped_at = time.monotonic()
        client, recipe = self._client, self._client.recipe
        start = Start(
            round=client.progress().round,
            run=client.run,
            engine="client",
            nodes=1,
            rounds=recipe.rounds,
            consensus_rounds=recipe.closes,
            parameters=self._layout.size(),
            settings={"node": client.name, **recipe.settings()},
        )
        self._record.start(self.folder, start)

    def cut_short(self, error: BaseException) -> None:
        self._record.end(error)

    def stepped(self, progress: Progress) -> None:
        self._stepped_at = time.monotonic()
        self._record.step(
            progress.round,
            progress.loss,
            progress.bytes_sent,
            progress.bytes_received,
            progress.neighbours,
        )
        if self._stepped_at - self._logged_at >= _LOG_SECONDS:
            self._logged_at = self._stepped_at
            recipe = self._client.recipe
            doing = "closing" if progress.round > recipe.rounds else "training"
            log.info(
                "%s is at round %d of %d: %s, %s bytes sent",
                *(self._client.name, progress.round, recipe.last_round),
                doing if progress.loss is None else f"loss {progress.loss:.4g}",
                f"{progress.bytes_sent:,}",
            )

    def write_model(self, tensors: Mapping[str, Array]) -> None:
        if aside := self.folder.set_aside_other_runs(self._client.run):
            log.info("moved an earlier run's result to %s", aside)
        self.folder.write_model(tensors)

    def write_summary(self, metrics: Metrics) -> Summary:
        client, progress = self._client, self._client.progress()
        own = NodeSummary(
            name=client.name,
            metrics=metrics,
            bytes_sent=progress.bytes_sent,
            bytes_received=progress.bytes_received,
            closing_bytes_sent=progress.closing_bytes_sent,
            drift=progress.drift,
        )
        summary = Summary(
            run=client.run,
            rounds=client.recipe.rounds,
            consensus_rounds=client.recipe.closes,
            seconds=self._stepped_at - self._started_at,
            metrics=metrics,
            nodes=[own],
            parameters=self._layout.size(),
        )
        self.folder.write_summary(summary)
        return summary

    def announce(self, metrics: Metrics) -> None:
        self._record.end(metrics)
        listed = "".join(f", {key} {value:.4g}" for key, value in metrics.items())
        path = self.folder.model_path()
        log.info("%s has finished%s. Its model is %s", self._client.name, listed, path)
