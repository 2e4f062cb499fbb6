"""A device's own metrics.jsonl, which goes on across its restarts and never stops its training."""

import logging
from collections.abc import Callable, Iterable

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import StorageError
from beer_flwr.report.link_changes import LinkChanges
from beer_flwr.report.metrics_log import MetricsLog
from beer_flwr.report.rows import Evaluation, Fault, Metrics, Schedule, Start
from beer_flwr.report.run_folder import RunFolder

log = logging.getLogger(__name__)


class DeviceLog:
    """A MetricsLog that records nothing before `start`, after `end`, or once a write has failed."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._links = LinkChanges(node)
        self._metrics: MetricsLog | None = None
        self._round = 0

    def start(self, folder: RunFolder, start: Start) -> None:
        self._round = start.round
        try:
            folder.drop_torn_row()
            self._metrics = MetricsLog(folder, start)
        except StorageError as error:
            self._give_up(error)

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
        """Records a round. `taken` counts the rounds that the node took part in since the last
        call, so a longer gap means that it was away. The bytes and `fedavg` are running totals."""
        faults = self._links.note(round_, neighbours)
        if not self._round < round_ <= self._round + max(1, taken):
            detail = f"it had been out of the fleet since round {self._round:,}"
            faults.append(Fault(round=round_, node=self._node, what="rejoined", detail=detail))
        self._round = round_
        self._write(lambda metrics: metrics.step(round_, loss, sent, received, fedavg))
        if faults:
            self._write(lambda metrics: metrics.add(*faults))

    def evaluated(self, round_: int, scores: Metrics) -> None:
        self._write(lambda metrics: metrics.add(Evaluation(round=round_, mean=scores)))

    def rescheduled(self, old: Recipe, new: Recipe) -> None:
        after = new.schedule[-1].after if new.schedule != old.schedule else self._round
        row = Schedule.of(after, new.rounds, new.settings())
        self._write(lambda metrics: metrics.reschedule(row))

    def flush(self) -> None:
        self._write(MetricsLog.add)

    def end(self, result: Metrics | BaseException) -> None:
        """Records the final metrics, or the exception that ended the run."""
        if result and isinstance(result, dict):
            self.evaluated(self._round, result)
        error = result if isinstance(result, BaseException) else None
        self._write(lambda metrics: metrics.end(error))
        self._metrics = None

    def _write(self, change: Callable[[MetricsLog], None]) -> None:
        try:
            if self._metrics:
                change(self._metrics)
        except StorageError as error:
            self._give_up(error)

    def _give_up(self, error: StorageError) -> None:
        log.warning("%s records no more metrics, and goes on: %s", self._node, error)
        self._metrics = None
