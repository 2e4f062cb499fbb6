"""Writing down what a ServerApp decides, for nodes that train without a server.

The ServerApp runs up to the point at which it would begin to train. Its strategy then configures
every round in order, from generators that the run's seed fixes. `with_its_script` runs this
module in a process of its own.
"""

import logging
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.server import Server
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from beer_flwr.core.step.settings import Preferences, resolve
from beer_flwr.errors import BeerError, ConfigError, TaskError
from beer_flwr.fleet.config import Fleet
from beer_flwr.flower.aggregation import (
    CONFIGURING,
    INSIDE_FLOWER,
    TRUST,
    VOUCH,
    overrides,
    require_enough_nodes,
    require_flowers_own,
    server_step,
)
from beer_flwr.flower.app import NUM_EXAMPLES, App, Request, model_in
from beer_flwr.flower.arrays import Arrays, Schema, from_record
from beer_flwr.flower.configuring import TrainingCall, seed_generators
from beer_flwr.flower.grid.server import BeerGrid, phase_of
from beer_flwr.flower.initial import in_order, named_model
from beer_flwr.flower.local_grid import LocalGrid
from beer_flwr.flower.project import Project
from beer_flwr.flower.script import EVALUATE, TRAIN, ServerScript, StoredRequest, Timetable
from beer_flwr.flower.strategy import BeerStrategy
from beer_flwr.flower.wrapping import unwrap
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.users_code import users_code

_WATCHED = {"start", "fit", "__call__", "configure_train"}
# The classes that can run the rounds, each with an argument of the call that does.
_BEGINNINGS = {Strategy: "initial_arrays", Server: "num_rounds", DefaultWorkflow: "context"}
# The arguments of a strategy's `start` that need no server.
_ARGUMENTS = {
    *("self", "grid", "initial_arrays", "num_rounds", "timeout"),
    *("train_config", "evaluate_config", "evaluate_fn"),
}


class Stop(BaseException):
    """Ends the ServerApp, past its own `except Exception`.

    Its argument is the ServerApp's first message, or the arguments of its call to begin training.
    """


class ServerSide:
    """Runs a ServerApp up to its training, on a Grid whose nodes never answer."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._project = fleet, Project.of(fleet)
        self._node = NodeInfo(fleet.names[0], 0, len(fleet.names), fleet.training.seed)
        self._trusted = bool(self._project.options.get(TRUST))
        self._grid = BeerGrid(LocalGrid(len(fleet.names), _stop_at), "none")
        self._owners: list[Any] = []  # the strategies, Servers and workflows that it has called
        self._beer: BeerStrategy | None = None

    def write_down(self) -> tuple[Fleet, bytes]:
        """The fleet with the app's rounds and settings, and the content of the script's file."""
        project, fleet = self._project, self._fleet
        with users_code("the ClientApp"):  # it may import torch, which is then seeded too
            client = App(unwrap(project.load("clientapp", ClientApp)), project.context(self._node))
        seed_generators(self._node.seed)
        with users_code("the ServerApp"):
            named = named_model(project)
            script, servers = self._script(skips=bool(named and "train-config" in project.options))
            named = named and in_order(project, named, servers, is_legacy=client.is_legacy)
            initial = named or servers or client.own_arrays()
        if not initial:
            raise ConfigError(
                f"the app in {project.folder} does not tell its initial model. Name a "
                "function that makes it, as in task.options.initial = 'my_app.task:Net'."
            )
        own = self._beer.step_settings if self._beer else {}
        settings = {key: own[key] for key in own if key in fleet.automatic}
        fleet = fleet.changed(
            training=settings | {"rounds": script.rounds or fleet.training.rounds}
        )
        layout, graph = Schema.of(initial, **project.patterns(script)).layout, fleet.topology
        script.require_fitting(
            resolve(fleet.training, Preferences(1, app=True), graph.nodes, graph.spectrum, layout)
        )
        return fleet, script.file(initial)

    def _script(self, *, skips: bool) -> tuple[ServerScript, Arrays]:
        """The ServerApp's script and initial model, unless there is none or the user `skips` it."""
        if not self._project.has("serverapp") or (skips and self._trusted):
            return ServerScript(), {}
        if skips:
            raise ConfigError(
                "with task.options.initial and train-config, the ServerApp is not run, and "
                f"its strategy is not applied. {VOUCH}"
            )
        if isinstance(start := self._run_to_the_start(), Message):
            return self._from_its_loop(start)
        try:
            return self._from_strategy(start)
        except Stop as stop:
            raise _unanswerable(*stop.args) from None

    def _run_to_the_start(self) -> Any:
        """The arguments of the call that would begin the training, or else the first message."""
        try:
            with users_code("the ServerApp"):
                app = self._project.load("serverapp", ServerApp)
                seed_generators(self._node.seed)
                sys.setprofile(self._watch)
                app(self._grid, self._project.server_context())
        except Stop as stop:
            return stop.args[0]
        except TaskError as error:
            raise TaskError(
                f"{error}\nThe ServerApp runs in a copy of the app's folder, to tell the model and "
                "the configs. To do without it, give task.options.initial, train-config (which may "
                f"be {{}}) and {TRUST}."
            ) from None
        finally:
            sys.setprofile(None)
        raise ConfigError("the app's ServerApp ends without training.")

    def _watch(self, frame: FrameType, event: str, _: object) -> None:
        """A profile function, which stops the ServerApp at the call that would begin training."""
        if event != "call" or frame.f_code.co_name not in _WATCHED:
            return
        for kind, telling in _BEGINNINGS.items():
            if isinstance(owner := frame.f_locals.get("self"), kind):
                self._owners.append(owner)
                if telling in frame.f_locals and frame.f_code is not BeerStrategy.start.__code__:
                    raise Stop(dict(frame.f_locals))

    def _from_its_loop(self, message: Message) -> tuple[ServerScript, Arrays]:
        if phase_of(message) != "training":
            raise _unanswerable(message)
        if not self._trusted:
            raise ConfigError(
                "the ServerApp sends train messages in a loop of its own, so what it makes of the "
                f"replies is not known. {INSIDE_FLOWER} {VOUCH}"
            )
        # `server_step` refuses central privacy too.
        if any(server_step(each) for each in self._owners if isinstance(each, Strategy)):
            raise ConfigError(f"the app's own loop has a server optimizer. {INSIDE_FLOWER}")
        train = StoredRequest.of(Request.of(message))
        asked = {
            TRAIN: Timetable(messages=[train], rounds=[0]),
            EVALUATE: Timetable(messages=[replace(train, message_type=EVALUATE)], rounds=[0]),
        }
        return ServerScript(strategy="ServerApp", asked=asked), from_record(model_in(message))

    def _from_strategy(self, arguments: dict[str, Any]) -> tuple[ServerScript, Arrays]:
        beer = self._beer = next((s for s in self._owners if isinstance(s, BeerStrategy)), None)
        self._trusted |= bool(beer and beer.trust_aggregation)
        start = TrainingCall.of(arguments, self._grid)
        step = server_step(start.strategy)
        own_configs = overrides(start.strategy) & CONFIGURING
        require_enough_nodes(start.strategy, self._node.count)
        # What sees the results is harmless, unless the app's own configs could follow it.
        for each in () if self._trusted else (start.strategy, *self._owners):
            require_flowers_own(each, but=own_configs or {"aggregate_evaluate", "evaluate"})
        self._require_no_server(arguments)
        rounds = self._fleet.given_rounds or start.rounds
        if not isinstance(rounds, int) or rounds < 1:
            raise ConfigError(
                f"the app asks its strategy for {rounds!r} rounds. Give it 1 or more."
            )
        seed, nodes = self._node.seed, self._node.count
        if own_configs and not self._trusted and not start.follows_the_round_alone(rounds, seed):
            raise ConfigError(
                f"the configs of {type(start.strategy).__name__} may depend on more than the "
                f"round, and over relays nodes know no more than that. {INSIDE_FLOWER} Or set "
                f"task.options.{TRUST} = true, to take them as they are now."
            )
        asked = start.ask(rounds, seed)
        if not asked[TRAIN].messages:
            raise ConfigError(
                "the app's strategy asks no node to train in any round. Check its fraction."
            )
        return ServerScript(
            strategy=type(start.strategy).__name__,
            rounds=rounds,
            asked=asked,
            samples=any(isinstance(r, dict) and len(r) < nodes for r in asked[TRAIN].rounds),
            weighted_by=getattr(start.strategy, "weighted_by_key", NUM_EXAMPLES),
            step=step,
            patterns=beer.patterns if beer else {},
        ), start.initial

    def _require_no_server(self, arguments: dict[str, Any]) -> None:
        """Refuses a workflow, or an argument of `start`, that only a server could carry out."""
        owner = arguments["self"]
        is_plain = type(owner) is DefaultWorkflow and vars(owner) == vars(DefaultWorkflow())
        if isinstance(owner, DefaultWorkflow) and not is_plain:
            raise ConfigError(
                "the app has a workflow, such as secure aggregation, that a server carries out, "
                f"and over relays none runs. {INSIDE_FLOWER}"
            )
        for name, value in arguments.items() if isinstance(owner, Strategy) else ():
            if name not in _ARGUMENTS and value and (name == "should_stop" or not self._trusted):
                raise ConfigError(
                    f"the app gives `{name}` to its strategy's start(), and over relays no server "
                    f"runs that. {INSIDE_FLOWER}"
                )


def _stop_at(message: Message) -> NoReturn:
    raise Stop(message)


def _unanswerable(message: Message) -> ConfigError:
    return ConfigError(
        f"the ServerApp sends a {message.metadata.message_type!r} message outside its strategy's "
        f"rounds, and over relays no node can answer it. Leave that out. Or: {INSIDE_FLOWER}"
    )


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)  # no message will travel
    try:
        outcome: object = ServerSide(pickle.load(sys.stdin.buffer)).write_down()
    except BeerError as error:
        outcome = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)  # the ServerApp was stopped, and may have left threads that would go on
