"""A Flower app as a Task: its ClientApp, called as the script of its ServerApp says."""

import copy
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord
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
from beer_flwr.flower.script import EVALUATE, OPTION, TRAIN, StoredRequest, read_script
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
        path = Path(project.options.get(OPTION) or app_folder / FILE)
        script, initial = read_script(path)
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
        if request := self._request():
            with self._naming_the_node(first=True):
                first = self._first_reply = self._app.train(request, self._initial)
                self.num_examples = first.examples
                update = schema.gradient(self._initial, first.arrays)
            self.is_noisy = is_mostly_noise(update)
            self._suggest_freezing(update)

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
        with self._naming_the_node():
            trained = self._train(given)
            self.num_examples = trained.examples if trained else 0
            if not trained or not trained.examples:
                return None
            gradient = self._schema.gradient(given, trained.arrays)
        for name in self._schema.names(Role.BUFFER):
            parameters[name][...] = trained.arrays[name]
        self._local |= self._schema.integers(trained.arrays)
        return training_loss(numbers(metrics_of(trained.records))), gradient

    def end_round(self, number: int, parameters: Arrays) -> None:
        self._round = number

    def evaluate(self, parameters: Arrays) -> Metrics:
        """The app's metrics. A node outside the sample evaluates too, if the strategy asks any."""
        asked, context = self._script.asked[EVALUATE], self._app.context
        stored = asked.of_node(self._round, self._node.index) or [None, *asked.messages][-1]
        if not stored:
            return self._train_metrics
        request = self._completed(EVALUATE, stored)
        # The rounds in which it does depend on its speed, so training must see no trace.
        state, context.state = context.state, copy.deepcopy(context.state)
        try:
            with _ONE_AT_A_TIME, self._naming_the_node():
                records = self._app.evaluate(request, self.export(parameters))
        finally:
            context.state = state
        return (
            numbers(metrics_of(records, request.weighted_by) if records else {})
            | self._train_metrics
        )

    def export(self, parameters: Arrays) -> Arrays:
        return self._schema.for_app(parameters | self._local, without=self._withheld)

    def _train(self, given: Arrays) -> Trained | None:
        """The app's reply, or None in a round in which this node is not sampled."""
        if self._round != 1 or not all(map(np.array_equal, given.values(), self._initial.values())):
            self._drop_the_first_call()
        trained, self._first_reply = self._first_reply, None
        if not (request := self._request()):
            return None
        with _ONE_AT_A_TIME:
            trained = trained or self._app.train(request, given, self._withheld)
        self._withheld = trained.withheld
        self._train_metrics = numbers(metrics_of(trained.records, request.weighted_by), TRAINING)
        return trained

    def _drop_the_first_call(self) -> None:
        if self._first_reply:
            self._first_reply, self._app.context.state = None, self._state_before

    def _request(self) -> Request | None:
        stored = self._script.asked[TRAIN].of_node(self._round, self._node.index)
        return self._completed(TRAIN, stored) if stored else None

    def _completed(self, kind: str, stored: StoredRequest) -> Request:
        """A request of the script, with the present round and the fleet file's config."""
        request = self._script.request(stored)
        key = next(iter(request.records.config_records), "config")
        own = self._project.options.get(f"{kind}-config", {})
        config = {**request.config, "server-round": self._round, **own}
        request.records[key] = ConfigRecord(config)
        return request

    def _suggest_freezing(self, gradient: Arrays) -> None:
        still = [name for name, array in gradient.items() if not array.any()]
        share = sum(gradient[name].size for name in still) / self._schema.layout.size()
        if 0.25 < share < 1:
            log.warning(
                "%s: the app left %.0f%% of the model unchanged (%s). If it always does, "
                "list those arrays in task.options.frozen, and they will cost no bytes.",
                *(self._node.name, 100 * share, some(still, 3)),
            )

    @contextmanager
    def _naming_the_node(self, *, first: bool = False) -> Iterator[None]:
        name = self._node.name
        try:
            yield
        except TaskError as error:
            raise TaskError(f"{name}: {error}") from None
        except DivergedError as error:
            if not first:
                raise  # the training loop names the node and the round
            raise DivergedError(
                f"{name} diverged in round 1: {error}. Lower the app's learning rate."
            ) from None
