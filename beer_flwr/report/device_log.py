"""A device's own metrics.jsonl, which goes on across its restarts and never stops its training."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import StorageError
from beer_flwr.report.link_changes import LinkChanges
from beer_flwr.report.metrics_log import MetricsLog
from beer_flwr.report.rows import Evaluation, Fault, Metrics, Schedule, Start
from beer_flwr.report.run_folder import RunFolder

log = logging.getLogger(__name__)


class DeviceLog:
    """It records nothing before `start`, after `end`, or once a write has failed."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._links = LinkChanges(node)
        self._metrics: MetricsLog | None = None
        self._round = 0

    def start(self, folder: RunFolder, start: Start) -> None:
        self._round = start.round
        with self._writing():
            folder.drop_torn_row()
            self._metrics = MetricsLog(folder, start)

    def step(
        self,
        round_: int,
        loss: float | None,
        sent: int,
        received: int,
        neighbours: Iterable[str],
        taken: int = 1,
        fedavg: float | None = None,
    ) -> None:
        """It has `taken` part in so many rounds since the last call. `fedavg` is for the run."""
        if not self._metrics:
            return
        faults = self._links.note(round_, neighbours)
        if not self._round < round_ <= self._round + max(1, taken):
            detail = f"it had been out of the fleet since round {self._round:,}"
            faults.append(Fault(round=round_, node=self._node, what="rejoined", detail=detail))
        self._round = round_
        with self._writing():
            self._metrics.step(round_, loss, sent, received, fedavg)
            if faults:
                self._metrics.add(*faults)

    def evaluated(self, round_: int, metrics: Metrics) -> None:
        if self._metrics:
            with self._writing():
                self._metrics.add(Evaluation(round=round_, mean=metrics))

    def rescheduled(self, old: Recipe, new: Recipe) -> None:
        if self._metrics:
            after = new.schedule[-1].after if new.schedule != old.schedule else self._round
            with self._writing():
                self._metrics.reschedule(Schedule.of(after, new.rounds, new.settings()))

    def flush(self) -> None:
        if self._metrics:
            with self._writing():
                self._metrics.add()

    def end(self, result: Metrics | BaseException) -> None:
        metrics, self._metrics = self._metrics, None
        if not metrics:
            return
        with self._writing():
            if result and isinstance(result, dict):
                metrics.add(Evaluation(round=self._round, mean=result))
            metrics.end(result if isinstance(result, BaseException) else None)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            log.warning("%s records no more metrics, and goes on: %s", self._node, error)
            self._metrics = None
