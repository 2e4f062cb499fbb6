"""A node as a training loop sees it: ask for a round, compute a gradient, submit it."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model
from beer_flwr.core.step.settings import Preferences, Recipe
from beer_flwr.errors import BadDataError, DivergedError, StorageError, Terminated
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.checkpoints import Checkpoint, Checkpoints
from beer_flwr.fleet.evaluated_models import EvaluatedModels
from beer_flwr.fleet.folder_files import FolderFiles
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.fleet.start import device_start
from beer_flwr.fleet.storage import lock_folder
from beer_flwr.net.client.exporter import Exporter, collect_final
from beer_flwr.net.client.forks import no_fork
from beer_flwr.net.client.hooks import Hooks, Progress
from beer_flwr.net.client.host import Host
from beer_flwr.net.client.signals import Termination
from beer_flwr.protocol.node import driver
from beer_flwr.protocol.node.exchange import LocalState, Round
from beer_flwr.protocol.node.node import Duty, Node, Work
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.report.health import Health
from beer_flwr.tasks.task import OwnOptimizer
from beer_flwr.wire import LOOP_ENDED
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1
# What the relay is told of the exception that ends a node. The first that fits holds.
_GOODBYES = {
    BadDataError: "its data gave no finite gradient",
    DivergedError: "it diverged",
    Terminated: "it was stopped",
    KeyboardInterrupt: "it was stopped",
    Exception: "it failed; see its log",
}


class Client:
    """A context manager that connects a node. Leaving it checkpoints and tells the fleet.

    Inside it, SIGTERM raises Terminated on the main thread, between steps.

    Args:
        model: the task's initial model, which the client takes over.
        state: the folder for checkpoints. Without one, there are none.
        private: the gradients have noise, so no loss or metric may leave. A `ledger` implies it.
        stays: whether a node that has missed the run's end waits for the final model for ever.
    """

    def __init__(
        self,
        bundle: Bundle,
        layout: Layout,
        model: Model,
        *,
        state: Path | None,
        hooks: Hooks | None = None,
        preferences: Preferences = Preferences(),  # noqa: B008
        optimizer: OwnOptimizer | None = None,
        examples: float | None = None,
        ledger: Ledger | None = None,
        private: bool = False,
        stays: bool = False,
        insecure: bool = False,
    ) -> None:
        assert ledger or not bundle.node.privacy
        self.name, self.ledger, self.private = bundle.name, ledger, private or bool(ledger)
        self._state, self._stays, self._optimizer = state, stays, optimizer
        self._hooks = hooks or Hooks()
        self._termination = Termination()
        self._checkpoints: Checkpoints | None = None
        self._cannot_store = self._is_leaving = False
        self._background = ThreadPoolExecutor(1, "beer-exchange")
        self._host = Host(
            bundle,
            layout,
            replace(preferences, noisy=preferences.noisy or self.private),
            state=state,
            make_node=partial(self._make_node, bundle, layout, model, examples),
            heard=lambda node, frame: self.exporter.heard(node, frame),
            insecure=insecure,
        )
        self.exporter: Exporter = Exporter(self._host, partial(self._hooks.export, layout))

    def __enter__(self) -> "Client":
        with ExitStack() as cleanup:
            if self._state:
                cleanup.callback(lock_folder(self._state).release)
            cleanup.enter_context(self._termination.installed())
            self._host.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._termination.is_ignored = True  # A second signal must not cut the checkpoint short.
        with self._host.changed:
            self._host.watchdog.stop()
            self._is_leaving = True
            self._host.changed.notify_all()
        self._background.shutdown()
        node = None if isinstance(error, DivergedError) else self._host.node
        with self._cleanup:
            try:
                if node:
                    driver.checkpoint(node, self)
                elif self._checkpoints and isinstance(error, DivergedError):
                    with suppress(StorageError):
                        self._checkpoints.distrust_newest()
            finally:
                self._host.leave(_goodbye_reason(error, self.private))
            if node and node.round and not node.is_final:
                self._hooks.unfinished(node.round, node.model)

    # These are known once `next_round` has returned.

    @property
    def run(self) -> str:
        return self._node.view.run

    @property
    def recipe(self) -> Recipe:
        assert self._node.recipe
        return self._node.recipe

    @property
    def model(self) -> Model:
        return self._node.model

    @property
    def view(self) -> pb.View:
        return self._node.view

    def progress(self) -> Progress:
        """The node's figures as they stand."""
        node, local, uplink = self._node, self._node.local, self._host.uplink
        return Progress(
            name=self.name,
            metrics={},
            round=node.round,
            loss=node.loss if node.round <= self.recipe.rounds else None,
            bytes_sent=local.outbox.bytes_sent,
            bytes_received=node.bytes_received,
            closing_bytes_sent=local.outbox.closing_bytes_sent,
            deposit_bytes_sent=local.outbox.export_bytes_sent,
            control_bytes_sent=uplink.control_bytes_sent,
            control_bytes_received=uplink.control_bytes_received,
            aggregates=self._host.has_aggregated,
            neighbours=[link.peer for link in node.links],
            weight=self.recipe.weight(self.name, local.examples or 0),
            drift=local.drift,
            rounds_taken=local.health.rounds,
            rounds_trained=max(0, local.health.rounds - node.rests),
            health=Health.of(node.health),
            privacy_history=self.ledger.history if self.ledger else [],
        )

    def held_back(self) -> list[str]:
        """The tensors whose updates the compressor has not got through. A graph has none."""
        with self.holding() as node:
            return node.mesh.member.held_back() if node.mesh else []

    def next_round(self) -> Round | None:
        """Takes the round that was submitted, and waits for the next. None after the last.

        Then `model` is final. Raises RunOverError if the node has missed the run's end, and
        cannot get the final model.
        """
        while True:
            node = self._host.wait(lambda node: node.duty() is not Duty.WAIT)
            outcome = driver.advance(node, self)
            if isinstance(outcome, Round):
                self.recipe.weight(self.name, node.local.examples)  # or say that it is unknown
                return outcome
            if outcome is Duty.LEAVE and node.is_final:
                return None
            if outcome is Duty.LEAVE:
                final = collect_final(self._host, node, patient=self._stays)
                with self.holding():
                    node.take_final(*final)

    def exchange_in_background(self) -> Future[None]:
        """Takes the submitted round on another thread. Await that before calling `next_round`."""

        def exchange() -> None:
            duty: Round | Duty = Duty.WAIT
            while duty is Duty.WAIT and not self._is_leaving:
                node = self._host.wait(lambda n: self._is_leaving or n.duty() is not Duty.WAIT)
                with no_fork():
                    duty = driver.advance(node, self, steps_only=True)

        return self._background.submit(exchange)

    def is_time_up(self, steps_taken: int) -> bool:
        """Whether to end the round's local steps here, so as not to hold up the others."""
        return self._node.pace.is_time_up(time.monotonic(), steps_taken)

    def submit(self, work: Work) -> None:
        """Hands in the gradient of the round that `next_round` gave. The client takes it over."""
        if not is_finite(work.gradient):
            raise DivergedError("its gradient is not finite")
        # The loss decides which checkpoint is kept, and the relay sees that.
        loss = None if self.private else work.loss
        if self._checkpoints and loss is not None and math.isfinite(loss):
            self._checkpoints.losses.note(loss)
        with self.holding() as node:
            if ledger := self.ledger:
                health, work = node.local.health, replace(work, examples=ledger.examples)
                health.epsilon, health.budget_spent = ledger.epsilon, ledger.used_up
                if ledger.used_up:
                    work.gradient.fill(0)
            node.submit(work, time.monotonic())

    def compare_models(self, reason: str) -> None:
        """Has the members of a mesh agree on one model before the next round."""
        with self.holding() as node:
            if node.mesh:
                log.debug("%s has the models compared: %s", self.name, reason)
                node.mesh.compare_models()

    def explained(self, error: DivergedError, lr: str) -> DivergedError:
        """The error with the round, and advice. `lr` says where the user sets the learning rate."""
        odd = self._node.local.health.clipped or self._node.local.health.aside
        return self.recipe.diverged(self.name, self._node.round + 1, error, lr, odd_one_out=odd)

    def idle(self) -> None:
        """Waits a moment after the run's end, while the network thread serves `beer pull`.

        Raises RunReplacedError once the admin has extended the run or started another.
        """
        self._host.wait(lambda _: False, _IDLE_SECONDS)

    # The client is the `Runtime` of its node's driver.

    now = staticmethod(time.monotonic)

    @contextmanager
    def holding(self) -> Iterator[Node]:
        """Gives sole use of the node, and afterwards sends what it has to say."""
        with self._host.changed, self._termination.deferred():
            try:
                yield self._node
            finally:
                self._host.flush()

    def store(self, round_: int, model: Model, shared: Mapping[str, Array]) -> bool:
        if not self._checkpoints:
            return False
        private = self._optimizer.private_state() if self._optimizer else {}
        checkpoint = Checkpoint(round_, model, private, shared)
        has_failed, self._cannot_store = self._cannot_store, False
        try:
            return self._checkpoints.save(checkpoint, final=self._node.is_final)
        except StorageError as error:
            if not has_failed:
                log.error(
                    "%s: %s Training goes on, and the checkpoint of round %d stays.",
                    *(self.name, error, self._node.checkpoint),
                )
            self._cannot_store = True
            return False

    def stepped(self, round_: int, model: Model) -> None:
        self._hooks.stepped(self.progress(), model)

    def save(self, model: Model) -> None:
        self._hooks.finished(model)

    def _make_node(
        self,
        bundle: Bundle,
        layout: Layout,
        model: Model,
        examples: float | None,
        run: str,
        trust: Trust,
    ) -> Node:
        """The node of a run, from its checkpoint or else from the model that the run starts with.

        This runs once a relay has named the run, while the training thread waits for a round.
        """
        state = self._state
        checkpoints = self._checkpoints = Checkpoints(state, run, layout) if state else None
        if saved := checkpoints and checkpoints.load():
            log.info("%s has a checkpoint of round %d", self.name, saved.round)
            origin = None
            if self._optimizer:
                self._optimizer.restore(saved.private)
        else:
            start, origin = device_start(trust.charter.start, bundle, state, layout, model)
            saved = Checkpoint(0, start, {})
        local = LocalState(
            self.name,
            bundle.node.index,
            layout,
            saved.model,
            saved.round,
            examples,
            self._optimizer,
            private=self.private,
            stored=saved.shared,
            collapsed=saved.collapsed,
            files=FolderFiles(checkpoints.folder) if checkpoints else None,
        )
        if checkpoints:
            self.exporter.evaluated = EvaluatedModels(checkpoints, saved.model.x.nbytes)
        if ledger := self.ledger:
            ledger.open(run)
            local.examples, local.health.epsilon = ledger.examples, ledger.epsilon
        node, evaluated = Node(local, trust), self.exporter.evaluated
        node.tell(origin=origin, kept=evaluated.kept if evaluated else [], deposits=True)
        return node

    @property
    def _node(self) -> Node:
        assert self._host.node
        return self._host.node


def _goodbye_reason(error: BaseException | None, private: bool) -> str:
    """Why the node leaves, for the relay. It never quotes an exception, which may hold data."""
    if private and error and type(error) is not DivergedError:
        return "it has left; see its log"  # the kind of a failure may depend on one example
    return next((why for kind, why in _GOODBYES.items() if isinstance(error, kind)), LOOP_ENDED)
