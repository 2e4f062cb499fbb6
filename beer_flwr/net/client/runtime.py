"""The driver's runtime on a device: checkpoints on disk, and the hooks of the model's owner."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from beer_flwr.core.layout import Array, Model
from beer_flwr.errors import StorageError
from beer_flwr.fleet.checkpoints import Checkpoint, Checkpoints
from beer_flwr.net.client.hooks import Hooks, Progress
from beer_flwr.net.client.host import Host
from beer_flwr.net.client.signals import Termination
from beer_flwr.tasks.task import OwnOptimizer

log = logging.getLogger(__name__)


class DeviceRuntime:
    def __init__(
        self,
        name: str,
        host: Host,
        hooks: Hooks,
        optimizer: OwnOptimizer | None,
        progress: Callable[[], Progress],
    ) -> None:
        self.termination = Termination()
        self._name, self._host, self._hooks, self._progress = name, host, hooks, progress
        self._optimizer = optimizer
        self._checkpoints: Checkpoints | None = None
        self._failing = False

    def open(self, checkpoints: Checkpoints) -> Checkpoint | None:
        self._checkpoints = checkpoints
        if saved := checkpoints.load():
            log.info("%s has a checkpoint of round %d", self._name, saved.round)
            if self._optimizer:  # the training thread is waiting for its first round
                self._optimizer.restore(saved.private)
        return saved

    def now(self) -> float:
        return time.monotonic()

    def note_loss(self, loss: float | None) -> None:
        if self._checkpoints and loss is not None and math.isfinite(loss):
            self._checkpoints.losses.note(loss)

    def note_collapse(self) -> None:
        if self._checkpoints:
            with suppress(StorageError):
                self._checkpoints.distrust_newest()

    @contextmanager
    def holding(self) -> Iterator[None]:
        with self._host.changed, self.termination.deferred():
            try:
                yield
            finally:
                self._host.flush()

    def store(self, round_: int, model: Model, shared: Mapping[str, Array]) -> bool:
        if not self._checkpoints:
            return False
        assert self._host.node
        private = self._optimizer.private_state() if self._optimizer else {}
        checkpoint = Checkpoint(round_, model, private, shared)
        try:
            stored = self._checkpoints.save(checkpoint, final=self._host.node.is_final)
        except StorageError as error:
            if not self._failing:
                log.error(
                    "%s: %s Training goes on, and the checkpoint of round %d stays.",
                    *(self._name, error, self._host.node.checkpoint),
                )
            self._failing = True
            return False
        self._failing = False
        return stored

    def stepped(self, round_: int, model: Model) -> None:
        self._hooks.stepped(self._progress(), model)

    def save(self, model: Model) -> None:
        self._hooks.finished(model)
