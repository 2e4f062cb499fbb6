"""A Flower app as a Task: its ClientApp, called as the script of its ServerApp says."""

import copy
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from flwr.clientapp import ClientApp

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Role
from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import DivergedError, TaskError
from beer_flwr.fleet.flower_script import FILE
from beer_flwr.flower.app import App, Request, Trained, metrics_of
from beer_flwr.flower.arrays import Arrays, Schema
from beer_flwr.flower.metrics import TRAINING, numbers, training_loss
from beer_flwr.flower.noise import is_mostly_noise
from beer_flwr.flower.project import Project
from beer_flwr.flower.script import EVALUATE, OPTION, TRAIN, read_script
from beer_flwr.flower.server_step import ServerOptimizer
from beer_flwr.flower.wrapping import unwrap
from beer_flwr.report.rows import Metrics
from beer_flwr.tasks import NodeInfo
from beer_flwr.text import some

log = logging.getLogger(__name__)

# Flower never runs two handlers in one process at once, but a large simulation has threads.
_ONE_AT_A_TIME = threading.Lock()


class FlowerTask:
    """A Task whose gradient is the model less what the app's train handler makes of it."""

    lr = 1.0
    is_app = True

    def __init__(self, app_folder: Path, node: NodeInfo) -> None:
        self._node, self._round, self._next_round = node, 1, 1
        project = self._project = Project(app_folder, node.options)
        self._app = App(unwrap(project.load("clientapp", ClientApp)), project.context(node))
        script, initial = read_script(Path(project.options.get(OPTION) or app_folder / FILE))
        self._script = script
        project.set_rounds(script.rounds)

        schema = self._schema = Schema.of(initial, **project.patterns(script))
        self._initial = schema.for_app(schema.model(initial).named(schema.layout))
        # Integers, and masks of infinities, never travel.
        masks = {name: array for name, array in self._initial.items() if not is_finite(array)}
        self._local = schema.integers(initial) | masks
        self.roles = {
            name: role.value
            for role in (Role.BUFFER, Role.FROZEN)
            for name in schema.names(role)
            if name not in masks
        }
        self.own_optimizer = script.step and ServerOptimizer(script.step, schema.layout.size())
        self.is_sampled, self.is_noisy = script.samples, False
        self._withheld: list[str] = []
        self._train_metrics: Metrics = {}

        # Only a train reply tells the count, and the fleet needs it first. So round 1 is trained
        # now. If the node then starts elsewhere, that call and the state it left are dropped.
        self._state_before = copy.deepcopy(self._app.context.state)
        self._first_reply: Trained | None = None
        self.num_examples = 1.0  # for a node that rests in round 1: it may well have some
        if request := self._request(TRAIN):
            self._train_ahead(request)

    def initial_parameters(self) -> Arrays:
        return {name: array for name, array in self._initial.items() if name not in self._local}

    def prepare(self, recipe: Recipe) -> None:
        """Tells the app how many rounds the fleet takes, which a device learns only now."""
        if self._project.set_rounds(recipe.rounds):
            self._drop_the_first_call()
        self._script.require_fitting(recipe)
        if self.own_optimizer:
            self.own_optimizer.lr = recipe.lr

    def begin_round(self, number: int) -> None:
        self._next_round = number

    def gradient(self, parameters: Arrays) -> tuple[float | None, Arrays] | None:
        self._round = self._next_round
        given = self._schema.for_app(parameters | self._local)
        if self._round != 1 or not all(map(np.array_equal, given.values(), self._initial.values())):
            self._drop_the_first_call()
        trained, self._first_reply = self._first_reply, None
        if not (request := self._request(TRAIN)):
            self.num_examples = 0  # the node is not in this round's sample
            return None
        with self._calling_the_app():
            trained = trained or self._app.train(request, given, self._withheld)
            gradient = self._schema.gradient(given, trained.arrays)
        self.num_examples, self._withheld = trained.examples, trained.withheld
        metrics = numbers(metrics_of(trained.records, request.weighted_by))
        self._train_metrics = numbers(metrics, TRAINING)
        if not trained.examples:
            return None
        for name in self._schema.names(Role.BUFFER):
            parameters[name][...] = trained.arrays[name]
        self._local |= self._schema.integers(trained.arrays)
        return training_loss(metrics), gradient

    def end_round(self, number: int, parameters: Arrays) -> None:
        self._round = number

    def evaluate(self, parameters: Arrays) -> Metrics:
        """The metrics of the app's evaluate handler, and those of its last training."""
        if not (request := self._request(EVALUATE)):
            return self._train_metrics
        # The rounds in which a node evaluates depend on its speed, so training must see no trace.
        context = self._app.context
        state, context.state = context.state, copy.deepcopy(context.state)
        try:
            with self._calling_the_app():
                records = self._app.evaluate(request, self.export(parameters))
        finally:
            context.state = state
        return numbers(metrics_of(records, request.weighted_by)) | self._train_metrics

    def export(self, parameters: Arrays) -> Arrays:
        return self._schema.for_app(parameters | self._local, without=self._withheld)

    def _request(self, kind: str) -> Request | None:
        own = self._project.options.get(f"{kind}-config", {})
        return self._script.request(kind, self._round, self._node.index, own)

    def _train_ahead(self, request: Request) -> None:
        """Trains round 1 before the run begins, and learns what the app's updates are like."""
        try:
            with self._calling_the_app():
                first = self._first_reply = self._app.train(request, self._initial)
                update = self._schema.gradient(self._initial, first.arrays)
        except DivergedError as error:  # in later rounds, the training loop says this
            raise DivergedError(
                f"{self._node.name} diverged in round 1: {error}. Lower the app's learning rate."
            ) from None
        self.num_examples, self.is_noisy = first.examples, is_mostly_noise(update)
        still = [name for name, array in update.items() if not array.any()]
        share = sum(update[name].size for name in still) / self._schema.layout.size()
        if 0.25 < share < 1:
            log.warning(
                "%s: the app left %.0f%% of the model unchanged (%s). If it always does, "
                "list those arrays in task.options.frozen, and they will cost no bytes.",
                *(self._node.name, 100 * share, some(still, 3)),
            )

    def _drop_the_first_call(self) -> None:
        """Undoes `_train_ahead`, if its reply has not been used."""
        if self._first_reply:
            self._first_reply, self._app.context.state = None, self._state_before

    @contextmanager
    def _calling_the_app(self) -> Iterator[None]:
        """In the block no other node's handler runs, and a TaskError names this node."""
        try:
            with _ONE_AT_A_TIME:
                yield
        except TaskError as error:
            raise TaskError(f"{self._node.name}: {error}") from None
