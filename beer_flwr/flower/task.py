"""A Flower app as a Task: what `use = "flower:DIR"` runs."""

import copy
import itertools
import logging
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Context, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import ServerApp

from beer_flwr.core.layout import Role
from beer_flwr.errors import ConfigError, DivergedError, TaskError
from beer_flwr.flower.app import App, Request, examples_of, metrics_of
from beer_flwr.flower.arrays import Arrays, Schema
from beer_flwr.flower.metrics import training_loss
from beer_flwr.flower.node import unwrap
from beer_flwr.flower.project import Project
from beer_flwr.flower.server_side import Configure, ServerSide, node_id, rehearse
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.users_code import users_code

log = logging.getLogger(__name__)

_RUN_ID = 1
# Flower never runs two handlers in one process at once, but a large simulation has threads.
_ONE_AT_A_TIME = threading.Lock()


class FlowerTask:
    """The gradient is the model less what the app's train handler makes of it."""

    lr = 1.0
    is_app = True

    def __init__(self, app_folder: Path, node: NodeInfo) -> None:
        self._name = node.name
        self._round = 1
        self._rounds: Iterator[int] = itertools.count(1)  # until an engine tells them
        project = Project(app_folder, node.options)
        self._overrides = {
            kind: project.config(f"{kind}-config")
            for kind in (MessageType.TRAIN, MessageType.EVALUATE)
        }
        own = {"partition-id": node.index, "num-partitions": node.count}
        node_config = own | project.table("node-config")
        context = Context(
            _RUN_ID, node_id(node.index), node_config, RecordDict(), project.run_config
        )
        self._app = App(unwrap(project.load("clientapp", ClientApp)), context)
        self._server, initial = self._find_model(project, node)
        settings = {**self._server.patterns, **project.options}
        patterns = {key: settings.get(key, ()) for key in ("buffers", "frozen")}
        self._schema = Schema.of(initial, **patterns)
        self._initial = self._schema.for_app(self._schema.model(initial).named(self._schema.layout))
        self._integers = self._schema.integers(initial)
        self.roles = {
            name: role.value
            for role in (Role.BUFFER, Role.FROZEN)
            for name in self._schema.names(role)
        }

        # Only a train reply tells the count, and the fleet needs it first. So round 1 is trained
        # now. If the node then starts elsewhere, that call and the state it left are dropped.
        self._state_before = copy.deepcopy(context.state)
        request = self._request(MessageType.TRAIN, self._server.train)
        self._weighted_by = request.weighted_by
        self._ahead: tuple[Arrays, RecordDict] | None = self._app.train(request, self._initial)
        with self._naming_the_node():
            self.num_examples = examples_of(self._ahead[1], request.weighted_by)
            self._suggest_freezing(self._schema.gradient(self._initial, self._ahead[0]))

    def initial_parameters(self) -> Arrays:
        return self._initial

    def begin_round(self, number: int) -> None:
        self._rounds = itertools.repeat(number)

    def gradient(self, parameters: Arrays) -> tuple[float, Arrays]:
        self._round = next(self._rounds)
        given = self.export(parameters)
        with self._naming_the_node():
            returned, records = self._train(given)
            gradient = self._schema.gradient(given, returned)
            self.num_examples = examples_of(records, self._weighted_by)
        for name in self._schema.names(Role.BUFFER):
            parameters[name][...] = returned[name]
        self._integers = self._schema.integers(returned)
        return _loss(metrics_of(records), gradient), gradient

    def evaluate(self, parameters: Arrays) -> dict[str, float]:
        with _ONE_AT_A_TIME, self._naming_the_node():
            request = self._request(MessageType.EVALUATE, self._server.evaluate)
            metrics = metrics_of(
                self._app.evaluate(request, self.export(parameters)) or RecordDict()
            )
        metrics.pop(request.weighted_by, None)
        return metrics

    def export(self, parameters: Arrays) -> Arrays:
        return self._schema.for_app(parameters | self._integers)

    def _train(self, given: Arrays) -> tuple[Arrays, RecordDict]:
        ahead, self._ahead = self._ahead, None
        if ahead:
            if self._round == 1 and all(
                map(np.array_equal, given.values(), self._initial.values())
            ):
                return ahead
            self._app.context.state = self._state_before
        with _ONE_AT_A_TIME:
            return self._app.train(self._request(MessageType.TRAIN, self._server.train), given)

    def _request(self, kind: str, configure: Configure) -> Request:
        request = configure(self._round)
        if request is None:
            usual = self._server.train(self._round) or Request(kind, RecordDict())
            request = replace(usual, message_type=kind)
        records = copy.deepcopy(request.records)
        key = next(iter(records.config_records), "config")
        config = {**request.config, "server-round": self._round, **self._overrides[kind]}
        records[key] = ConfigRecord(config)
        return replace(request, records=records)

    def _find_model(self, project: Project, node: NodeInfo) -> tuple[ServerSide, Arrays]:
        context = Context(_RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), project.run_config)
        server = ServerSide()
        with _seeded(node.seed):
            initial = project.initial(context)
            if project.has("serverapp") and not (initial and "train-config" in project.options):
                try:
                    with users_code(node.name):
                        server = rehearse(project.load("serverapp", ServerApp), context, node)
                except TaskError as error:
                    raise TaskError(
                        f"{error}\nThat was the ServerApp, which runs up to its first round to "
                        "tell the model and the config. To do without it, give both "
                        "task.options.initial and task.options.train-config (which may be {})."
                    ) from error
            trial = App(self._app.client_app, copy.deepcopy(self._app.context))
            initial = initial or server.initial or trial.own_arrays()
        if not initial:
            raise ConfigError(
                f"the app in {project.folder} does not tell its initial model. Name a function "
                "that makes it, as in task.options.initial = 'my_app.task:Net'."
            )
        return server, initial

    def _suggest_freezing(self, gradient: Arrays) -> None:
        still = [name for name, array in gradient.items() if not array.any()]
        share = sum(gradient[name].size for name in still) / self._schema.layout.size()
        if 0.25 < share < 1:
            log.warning(
                "%s: the app left %.0f%% of the model unchanged (%s). If it always does, "
                "list those arrays in task.options.frozen, and they will cost no bytes.",
                *(self._name, 100 * share, ", ".join(still[:3]) + ", ..." * (len(still) > 3)),
            )

    @contextmanager
    def _naming_the_node(self) -> Iterator[None]:
        try:
            yield
        except TaskError as error:
            raise TaskError(f"{self._name}: {error}") from None
        except DivergedError as error:
            if not self._ahead:
                raise  # the training loop names the node and the round
            raise DivergedError(
                f"{self._name} diverged in round 1: {error}. Lower the app's learning rate."
            ) from None


def _loss(metrics: dict[str, float], gradient: Arrays) -> float:
    """The app's training loss. If it reports none, the length of its step stands in."""
    if (loss := training_loss(metrics)) is not None:
        return loss
    return float(sum(np.vdot(array, array) for array in gradient.values()) ** 0.5)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Every node draws the same initial model, which then need not travel.

    The generators are put back afterwards: privacy noise must never come from a known seed.
    """
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield
