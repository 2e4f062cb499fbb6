"""A node as a training loop sees it: ask for a round, compute a gradient, step."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

import numpy as np

from beer_flwr.core.layout import Array, Layout, Model, Vector, is_finite
from beer_flwr.core.recipe import Recipe
from beer_flwr.core.step import Descend, Learner
from beer_flwr.errors import (
    DivergedError,
    RunOverError,
    StorageError,
    Terminated,
)
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.checkpoints import Checkpoint, Checkpoints
from beer_flwr.fleet.storage import lock_folder
from beer_flwr.net.host import Host
from beer_flwr.protocol.node import Node

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Round:
    """A training round to compute a gradient for. `model` is another object after a join."""

    number: int
    model: Model
    recipe: Recipe
    _learner: Learner

    @property
    def lr_factor(self) -> float:
        return self.recipe.lr_factor(self.number)


@dataclass(frozen=True)
class Progress:
    """A node's standing after a round. Closing rounds have no loss."""

    round: int
    last_round: int
    loss: float | None
    bytes_sent: int
    bytes_received: int
    closing_bytes_sent: int


class Hooks:
    """What a client asks of the model's owner. All but `export` run on the training thread."""

    def export(self, layout: Layout, model: Model) -> Mapping[str, Array]:
        """The tensors of the model's file, for `beer pull`."""
        return model.named(layout)

    def private_state(self) -> Mapping[str, Array]:
        """What a checkpoint holds besides the model. It comes back as `Client.restored`."""
        return {}

    def stepped(self, progress: Progress, model: Model) -> None:
        """After each round, the closing ones included."""

    def finished(self, model: Model) -> None:
        """Save the model here: the fleet is told only afterwards."""


class Client:
    """A context manager. Leaving it checkpoints and tells the fleet, so that nobody waits.

    Inside it, SIGTERM raises Terminated on the main thread, between steps. Without a `state`
    folder there are no checkpoints. The client takes over `model`.
    """

    def __init__(
        self,
        bundle: Bundle,
        layout: Layout,
        model: Model,
        *,
        state: Path | None,
        hooks: Hooks | None = None,
        examples: int | None = None,
        momentum: float | None = None,
        insecure: bool = False,
    ) -> None:
        self.name = bundle.name
        self.restored: Mapping[str, Array] = {}  # known once `next_round` has returned
        self._hooks = hooks or Hooks()
        self._state = state
        self._examples = examples
        self._checkpoints: Checkpoints | None = None
        self._checkpoint_due = self._checkpoint_failed = False
        self._announced_finish = False
        self._stepping = False
        self._terminate = False
        self._cleanup = ExitStack()

        def make_node(run: str) -> Node:
            self._checkpoints = Checkpoints(state, run, layout) if state else None
            saved = self._checkpoints.load() if self._checkpoints else None
            if saved:
                log.info("%s has a checkpoint of round %d", self.name, saved.round)
                self.restored = saved.private
            return Node(
                self.name,
                bundle.node.index,
                layout,
                saved.model if saved else model,
                checkpoint=saved.round if saved else 0,
                examples=examples or 0,
                momentum=momentum,
            )

        self._host = Host(
            bundle,
            layout,
            make_node=make_node,
            export=lambda model: self._hooks.export(layout, model),
            insecure=insecure,
        )

    def __enter__(self) -> "Client":
        if self._state:
            self._cleanup.callback(lock_folder(self._state).release)
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._cleanup.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        self._host.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._stepping = True  # a second signal must not cut the checkpoint short
        with self._cleanup:
            try:
                if self._host.node and not isinstance(error, DivergedError):
                    self._checkpoint(self._host.node)
            finally:
                self._host.leave(_farewell(error))

    @property
    def node(self) -> Node:
        """For reading, once `next_round` has returned."""
        assert self._host.node
        return self._host.node

    def next_round(self) -> Round | None:
        """Waits for a training round. After the last, closes the run and returns None.

        Then `node.model` is final. Raises RunOverError if the run ended without this node.
        """
        while True:
            if self._checkpoint_due:  # only now, when the gradient's memory is free again
                self._checkpoint_due = False
                self._checkpoint(self.node)
            with self._host.changed:
                node = self._wait(_has_work)
                learner, recipe = node.learner, node.recipe
                assert recipe
                if node.view.ended:
                    break
                assert learner
                if node.round < recipe.rounds:
                    recipe.require_examples(self.name, self._examples)
                    node.computing = True
                    return Round(node.round + 1, node.model, recipe, learner)
                stepped = node.round < recipe.last_round and self._take(node.gossip)
            if stepped:
                self._after_step(node, None)
            elif learner.round == recipe.last_round:
                self._finish(node)
                with self._host.changed:
                    node.finished = node.learner is learner
                    self._host.flush()
        if node.round < recipe.last_round:
            raise RunOverError(
                f"{self.name} missed the end of run {node.view.run}: the fleet finished without it."
            )
        if not self._announced_finish:
            self._finish(node)
        return None

    def step(self, round_: Round, loss: float | None, gradient: Vector, descend: Descend) -> bool:
        """Waits for the neighbours and takes the round, with a gradient that it takes over.

        False if the node lost its round meanwhile. `next_round` then rejoins.
        """
        if not is_finite(gradient):
            raise DivergedError("its gradient is not finite")
        with self._host.changed:
            node = self.node
            node.computing, node.loss = False, loss
            if (weight := node.weight) != 1:
                gradient *= np.float32(weight)
            while True:
                self._wait(lambda n: n.learner is not round_._learner or n.ready() or n.view.ended)
                if node.learner is not round_._learner or node.view.ended:
                    return False
                if self._take(lambda: node.train(gradient, descend)):
                    break
        self._after_step(node, loss)
        return True

    def progress(self, loss: float | None = None) -> Progress:
        node = self.node
        assert node.recipe
        return Progress(
            node.round,
            node.recipe.last_round,
            loss,
            node.outbox.bytes_sent,
            node.bytes_received,
            node.outbox.closing_bytes_sent,
        )

    def linger(self) -> None:
        """Serves `beer pull` after the end. Raises RunReplacedError when a new run begins."""
        with self._host.changed:
            self._wait(lambda _: False)

    def _wait(self, condition: Callable[[Node], bool]) -> Node:
        host = self._host
        if host.node and host.node.learner is None:
            host.node.computing = False
            host.flush()
        while not host.failure:
            if host.node and condition(host.node):
                return host.node
            host.changed.wait()
        raise host.failure

    def _take(self, step: Callable[[], bool]) -> bool:
        with self._uninterrupted():
            try:
                return step()
            finally:
                self._host.flush()

    def _after_step(self, node: Node, loss: float | None) -> None:
        self._checkpoint_due = node.round % max(1, node.view.checkpoint_rounds) == 0
        self._hooks.stepped(self.progress(loss), node.model)

    def _finish(self, node: Node) -> None:
        self._checkpoint(node)
        self._hooks.finished(node.model)
        self._announced_finish = True

    def _checkpoint(self, node: Node) -> None:
        with self._host.changed:  # only this thread changes a model's values, so no copy is needed
            round_, model = node.round, node.model
        if not self._checkpoints or round_ == node.checkpoint:
            return
        if not (is_finite(model.x) and is_finite(model.buffers)):
            return
        try:
            self._checkpoints.save(Checkpoint(round_, model, self._hooks.private_state()))
        except StorageError as error:
            if not self._checkpoint_failed:
                log.error(
                    "%s: %s Training goes on, and the checkpoint of round %d stays.",
                    *(self.name, error, node.checkpoint),
                )
            self._checkpoint_failed = True
            return
        self._checkpoint_failed = False
        with self._host.changed:
            node.checkpoint = round_
            self._host.flush()

    def _on_sigterm(self, *_: object) -> None:
        self._terminate = True
        if not self._stepping:
            raise Terminated

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False
        if self._terminate:
            raise Terminated


def _has_work(node: Node) -> bool:
    if node.view.ended:
        return True
    if not node.learner or not node.recipe or node.finished:
        return False
    # A gradient needs no neighbour: their messages travel while it is computed.
    return node.round < node.recipe.rounds or node.round == node.recipe.last_round or node.ready()


def _farewell(error: BaseException | None) -> str:
    """Says why, but nothing of a task's exception, which might quote private data."""
    if isinstance(error, DivergedError):
        return "it diverged"
    if isinstance(error, Terminated | KeyboardInterrupt):
        return "it was stopped"
    if isinstance(error, Exception):
        return "it failed; see its log"
    return "it is done"
