"""A node as a training loop sees it: ask for a round, compute a gradient, submit it."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Layout, Model
from beer_flwr.core.step.settings import Preferences, Recipe
from beer_flwr.errors import BadDataError, DivergedError, Terminated
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.checkpoints import Checkpoints
from beer_flwr.fleet.evaluated_models import EvaluatedModels
from beer_flwr.fleet.folder_files import FolderFiles
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.fleet.start import device_start
from beer_flwr.fleet.storage import lock_folder
from beer_flwr.net.client.exporter import Exporter, collect_final
from beer_flwr.net.client.hooks import Hooks, Progress
from beer_flwr.net.client.host import Host
from beer_flwr.net.client.runtime import DeviceRuntime
from beer_flwr.protocol.node import driver
from beer_flwr.protocol.node.exchange import LocalState, Round
from beer_flwr.protocol.node.node import Duty, Node, Work
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.report.health import Health
from beer_flwr.tasks.task import OwnOptimizer
from beer_flwr.wire import LOOP_ENDED
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

_LINGER_SECONDS = 1


class Client:
    """A context manager. Leaving it checkpoints and tells the fleet, so that nobody waits.

    Inside it, SIGTERM raises Terminated on the main thread, between steps. Without a `state`
    folder there are no checkpoints. The client takes over `model`. One that `stays` must `linger`.

    With `private`, gradients have noise, so no loss or metric may leave. A `ledger` implies that.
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
        self.name, self._stays = bundle.name, stays
        self.ledger, self.private = ledger, private or bool(ledger)
        self._state = state
        self._cleanup = ExitStack()
        self._hooks = hooks = hooks or Hooks()

        def make_node(run: str, trust: Trust) -> Node:
            checkpoints = Checkpoints(state, run, layout) if state else None
            if saved := checkpoints and self._runtime.open(checkpoints):
                round_, held, origin = saved.round, saved.model, None
            else:
                round_ = 0
                held, origin = device_start(trust.charter.start, bundle, state, layout, model)
            local = LocalState(
                self.name, bundle.node.index, layout, held, round_, examples, optimizer
            )
            local.private = self.private
            if checkpoints:
                local.files = FolderFiles(checkpoints.folder)
                self._exporter.evaluated = EvaluatedModels(checkpoints, held.x.nbytes)
            if saved:
                local.stored, local.collapsed = saved.shared, saved.collapsed
            if ledger:
                ledger.open(run)
                local.examples, local.health.epsilon = ledger.examples, ledger.epsilon
            node = Node(local, trust)
            node.tell(
                origin=origin, kept=self.evaluated.kept if self.evaluated else [], deposits=True
            )
            return node

        self._host = Host(
            bundle,
            layout,
            replace(preferences, noisy=preferences.noisy or self.private),
            state=state,
            make_node=make_node,
            heard=lambda node, frame: self._exporter.heard(node, frame),
            insecure=insecure,
        )
        self._exporter: Exporter = Exporter(self._host, lambda model: hooks.export(layout, model))
        self._runtime = DeviceRuntime(self.name, self._host, hooks, optimizer, self.progress)

    def __enter__(self) -> "Client":
        if self._state:
            self._cleanup.callback(lock_folder(self._state).release)
        self._cleanup.enter_context(self._runtime.termination.installed())
        self._host.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._runtime.termination.ignore()  # a second signal must not cut the checkpoint short
        with self._host.changed:
            self._host.watchdog.stop()
        with self._cleanup:
            try:
                if isinstance(error, DivergedError):
                    self._runtime.note_collapse()
                elif self._host.node:
                    driver.checkpoint(self._host.node, self._runtime)
            finally:
                self._host.leave(_farewell(error, self.private))
            node = self._host.node
            if node and node.round and not node.is_final and not isinstance(error, DivergedError):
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

    @property
    def evaluated(self) -> EvaluatedModels | None:
        return self._exporter.evaluated

    @contextmanager
    def holding(self) -> Iterator[Node]:
        """Sole use of the node."""
        with self._runtime.holding():
            yield self._node

    def progress(self) -> Progress:
        node, local = self._node, self._node.local
        return Progress(
            round=node.round,
            loss=node.loss if node.round <= self.recipe.rounds else None,
            bytes_sent=local.outbox.bytes_sent,
            bytes_received=node.bytes_received,
            closing_bytes_sent=local.outbox.closing_bytes_sent,
            control_bytes_sent=self._host.uplink.control_bytes_sent,
            control_bytes_received=self._host.uplink.control_bytes_received,
            neighbours=[link.peer for link in node.links],
            weight=self.recipe.weight(self.name, local.examples or 0),
            drift=local.drift,
            rounds_taken=local.health.rounds,
            rounds_trained=max(0, local.health.rounds - node.rests),
            health=Health.of(node.health),
            privacy_history=self.ledger.history if self.ledger else [],
        )

    def held_back(self) -> list[str]:
        """The tensors whose updates have not got through. Closing sends all of a graph's."""
        with self.holding() as node:
            return node.mesh.member.held_back() if node.mesh else []

    def next_round(self) -> Round | None:
        """Takes the round that was submitted, and waits for the next. None after the last.

        Then `model` is final. Raises RunOverError if the run has ended and that is not to be had.
        """
        while True:
            node = self._host.wait(lambda node: node.duty() is not Duty.WAIT)
            outcome = driver.advance(node, self._runtime)
            if isinstance(outcome, Round):
                self.recipe.weight(self.name, node.local.examples)  # or say that it is unknown
                return outcome
            if outcome is Duty.LEAVE and node.is_final:
                return None
            if outcome is Duty.LEAVE:
                final = collect_final(self._host, node, patient=self._stays)
                with self.holding():
                    node.take_final(*final)

    def is_time_up(self, steps_taken: int) -> bool:
        """Whether to end the round's local steps here, so as not to hold up the others."""
        return self._node.pace.is_time_up(time.monotonic(), steps_taken)

    def submit(self, work: Work) -> None:
        """For the round that `next_round` gave. The client takes over the gradient."""
        if not is_finite(work.gradient):
            raise DivergedError("its gradient is not finite")
        if not self.private:  # the loss decides which checkpoint is kept, and the relay sees that
            self._runtime.note_loss(work.loss)
        with self._runtime.holding():
            if ledger := self.ledger:
                health, work = self._node.local.health, replace(work, examples=ledger.examples)
                health.epsilon, health.budget_spent = ledger.epsilon, ledger.used_up
                if ledger.used_up:
                    work.gradient.fill(0)
            self._node.submit(work, time.monotonic())

    def compare_models(self, reason: str) -> None:
        """Has the members of a mesh agree on one model before the next round."""
        with self.holding() as node:
            if node.mesh:
                log.debug("%s has the models compared: %s", self.name, reason)
                node.mesh.compare_models()

    def explained(self, error: DivergedError, lr: str) -> DivergedError:
        """With advice. `lr` names the learning rate where the user sets it."""
        node = self._node
        odd = node.local.health.clipped or node.local.health.aside
        return self.recipe.diverged(self.name, node.round + 1, error, lr, odd_one_out=odd)

    @property
    def deposited_bytes(self) -> int:
        return self._node.local.outbox.export_bytes_sent

    def hand_over(self) -> None:
        """After the end, leaves the final model at a relay if the fleet asks this node to."""
        self._exporter.hand_over()

    def linger(self) -> None:
        """Serves `beer pull` for a while. Raises RunReplacedError for a new start."""
        self._host.wait(lambda _: False, _LINGER_SECONDS)

    @property
    def _node(self) -> Node:
        assert self._host.node
        return self._host.node


def _farewell(error: BaseException | None, private: bool) -> str:
    """Says why, but nothing of a task's exception, which might quote private data."""
    if private and error and type(error) is not DivergedError:
        return "it has left; see its log"  # the kind of a failure may depend on one example
    if isinstance(error, BadDataError):
        return "its data gave no finite gradient"
    if isinstance(error, DivergedError):
        return "it diverged"
    if isinstance(error, Terminated | KeyboardInterrupt):
        return "it was stopped"
    if isinstance(error, Exception):
        return "it failed; see its log"
    return LOOP_ENDED
