"""Writing down what a ServerApp decides, for nodes that train without a server.

The ServerApp runs up to the point at which it would begin to train. Its strategy then configures
every round in order, from generators that the run's seed fixes. `with_its_script` runs this
module in a process of its own.
"""

import copy
import logging
import os
import pickle
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import Parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, Server
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from beer_flwr.core.step.settings import Preferences, resolve
from beer_flwr.errors import BeerError, ConfigError, TaskError
from beer_flwr.fleet.config import Fleet
from beer_flwr.flower import aggregation
from beer_flwr.flower.aggregation import CONFIGURING, INSIDE_FLOWER, VOUCH
from beer_flwr.flower.app import NUM_EXAMPLES, App, Request, model_in
from beer_flwr.flower.arrays import Arrays, Schema, from_record, to_record
from beer_flwr.flower.grid.server import BeerGrid, phase_of
from beer_flwr.flower.internals import connect_clients, encode_records
from beer_flwr.flower.local_grid import LocalGrid, node_id
from beer_flwr.flower.project import Project
from beer_flwr.flower.script import EVALUATE, KINDS, TRAIN, Rounds, Script, Written
from beer_flwr.flower.strategy import BeerStrategy
from beer_flwr.flower.wrapping import unwrap
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.users_code import users_code

_ARGUMENTS = {"self", "grid", "initial_arrays", "num_rounds", "timeout", "evaluate_fn"}
_ARGUMENTS |= {"train_config", "evaluate_config"}


class Stop(BaseException):
    """Ends the ServerApp, past its own `except Exception`."""


class ServerSide:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._project = fleet, Project.of(fleet)
        self._node = node = NodeInfo(fleet.names[0], 0, len(fleet.names), fleet.training.seed)
        self._trusted = bool(self._project.options.get(aggregation.TRUST))
        self._grid = BeerGrid(LocalGrid(node.count, self._first_message), "none")
        self._owners: list[Any] = []  # of each `start`, `fit` or workflow that it has entered
        self._arguments: dict[str, Any] = {}  # of the last of those
        self._message: Message | None = None  # if it sends one before any of those

    def write_down(self) -> tuple[Fleet, bytes]:
        """The fleet with the app's rounds and the graph that it needs, and the script's file."""
        project, script, servers = self._project, Script(), dict[str, Any]()
        logging.getLogger("flwr").setLevel(logging.ERROR)  # no message will travel
        with users_code("the ClientApp"):  # it may import torch, which is then seeded too
            client = App(unwrap(project.load("clientapp", ClientApp)), project.context(self._node))
        _seed(self._node.seed)
        with users_code("the ServerApp"):
            named = project.initial()
            if project.has("serverapp") and not (named and "train-config" in project.options):
                self._run_to_the_start()
                script, servers = (
                    self._from_its_loop(self._message) if self._message else self._from_strategy()
                )
            elif project.has("serverapp") and not self._trusted:
                raise ConfigError(
                    "with task.options.initial and train-config, the ServerApp is not run, and "
                    f"its strategy is not applied. {VOUCH}"
                )
            named = named and project.in_order(named, servers, by_position=client.is_legacy)
            if not (initial := named or servers or client.own_arrays()):
                raise ConfigError(
                    f"the app in {project.folder} does not tell its initial model. Name a "
                    "function that makes it, as in task.options.initial = 'my_app.task:Net'."
                )
        fleet = self._fleet.changed(
            training={"rounds": script.rounds or self._fleet.training.rounds}
        )
        if (
            (script.step or script.samples)
            and "topology" in fleet.automatic
            and fleet.graph != "complete"
        ):
            fleet = fleet.changed(fleet={"topology": "complete"})
        layout, graph = Schema.of(initial, **project.patterns(script)).layout, fleet.topology
        script.require_fitting(
            resolve(fleet.training, Preferences(1, app=True), graph.nodes, graph.spectrum, layout)
        )
        return fleet, script.file(initial)

    def _run_to_the_start(self) -> None:
        try:
            with users_code("the ServerApp"):
                app = self._project.load("serverapp", ServerApp)
                _seed(self._node.seed)
                sys.setprofile(self._watch)
                app(self._grid, self._project.server_context())
        except Stop:
            return
        except TaskError as error:
            raise TaskError(
                f"{error}\nThe ServerApp runs in a copy of the app's folder, to tell the model and "
                "the configs. To do without it, give task.options.initial, train-config (which may "
                f"be {{}}) and {aggregation.TRUST}."
            ) from None
        finally:
            sys.setprofile(None)
        raise ConfigError("the app's ServerApp ends without training.")

    def _watch(self, frame: FrameType, event: str, _: object) -> None:
        """Told of every call. It stops at the one with which the training would begin."""
        if event != "call" or frame.f_code.co_name not in ("start", "fit", "__call__"):
            return
        arguments = dict(frame.f_locals)
        if isinstance(owner := arguments.get("self"), Strategy | Server | DefaultWorkflow):
            self._owners.append(owner)
            hands_on = frame.f_code is BeerStrategy.start.__code__
            if not hands_on and arguments.keys() & {"initial_arrays", "num_rounds", "context"}:
                self._arguments = arguments
                raise Stop

    def _first_message(self, message: Message) -> NoReturn:
        if self._arguments:
            raise _unanswerable(message)
        self._message = message
        raise Stop

    def _from_its_loop(self, message: Message) -> tuple[Script, Arrays]:
        if phase_of(message) != "training":
            raise _unanswerable(message)
        if not self._trusted:
            raise ConfigError(
                "the ServerApp sends train messages in a loop of its own, so what it makes of the "
                f"replies is not known. {INSIDE_FLOWER} {VOUCH}"
            )
        written = _written(Request.of(message))
        both = written, Written(EVALUATE, written.records, written.arrays_key)
        asked = {
            k: Rounds(messages=[each], rounds=[0]) for k, each in zip(KINDS, both, strict=True)
        }
        return Script(strategy="ServerApp", asked=asked), from_record(model_in(message))

    def _from_strategy(self) -> tuple[Script, Arrays]:
        beer = next((each for each in self._owners if isinstance(each, BeerStrategy)), None)
        self._trusted |= bool(beer and beer.trust_aggregation)
        start = _Start.of(self._arguments)
        step = aggregation.server_step(start.strategy)
        self._require_no_server(start.strategy)
        rounds = self._fleet.given_rounds or start.rounds
        if not isinstance(rounds, int) or rounds < 1:
            raise ConfigError(
                f"the app asks its strategy for {rounds!r} rounds. Give it 1 or more."
            )
        if not self._trusted and aggregation.overrides(start.strategy) & CONFIGURING:
            self._require_same_configs(start, rounds)
        asked = self._ask(start, rounds, start.initial)
        count = self._node.count
        return Script(
            strategy=type(start.strategy).__name__,
            rounds=rounds,
            asked=asked,
            samples=any(isinstance(r, dict) and len(r) < count for r in asked[TRAIN].rounds),
            weighted_by=getattr(start.strategy, "weighted_by_key", NUM_EXAMPLES),
            step=step,
            patterns=beer.patterns if beer else {},
        ), start.initial

    def _require_no_server(self, strategy: Any) -> None:
        """Nothing that only a server could do may decide the model or the rounds."""
        aggregation.require_enough_nodes(strategy, self._node.count)
        owner = self._arguments["self"]
        if isinstance(owner, DefaultWorkflow) and (type(owner), vars(owner)) != (
            DefaultWorkflow,
            vars(DefaultWorkflow()),
        ):
            raise ConfigError(
                "the app has a workflow, such as secure aggregation, that a server carries out, "
                f"and over relays none runs. {INSIDE_FLOWER}"
            )
        if not self._trusted:
            # What sees the results is harmless, unless the app's own configs could follow it.
            own_configs = aggregation.overrides(strategy) & CONFIGURING
            watching = {"aggregate_evaluate", "evaluate"}
            for each in (strategy, *self._owners):
                aggregation.require_flowers_own(each, but=own_configs or watching)
        for name, value in self._arguments.items() if isinstance(owner, Strategy) else ():
            if name not in _ARGUMENTS and value and (name == "should_stop" or not self._trusted):
                raise ConfigError(
                    f"the app gives `{name}` to its strategy's start(), and over relays no server "
                    f"runs that. {INSIDE_FLOWER}"
                )

    def _require_same_configs(self, start: "_Start", rounds: int) -> None:
        """The app's own `configure_train` gets the initial model in place of each round's."""
        other = {name: np.asarray(a + np.ones_like(a)) for name, a in start.initial.items()}
        try:
            twins = start.copy(), start.copy()
        except Exception:
            twins = None
        if not twins or self._ask(twins[0], rounds, start.initial) != self._ask(
            twins[1], rounds, other
        ):
            raise ConfigError(
                f"the configs of {type(start.strategy).__name__} may depend on more than the "
                f"round, and over relays nodes know no more than that. {INSIDE_FLOWER} Or set "
                f"task.options.{aggregation.TRUST} = true, to take them as they are now."
            )

    def _ask(self, start: "_Start", rounds: int, model: Arrays) -> dict[str, Rounds]:
        numbers: dict[str, dict[Written, int]] = {kind: {} for kind in KINDS}
        asked: dict[str, list[Any]] = {kind: [] for kind in KINDS}
        for round_, kind in ((r, k) for r in range(1, rounds + 1) for k in KINDS):
            _seed(self._node.seed, round_, KINDS.index(kind))
            known = numbers[kind]
            by_node = {
                node - node_id(0): known.setdefault(_written(request), len(known))
                for node, request in start.configure(kind, round_, model, self._grid).items()
            }
            alike = len(by_node) == self._node.count and len({*by_node.values()}) == 1
            asked[kind].append(by_node[0] if alike else by_node)
        return {kind: Rounds(messages=[*numbers[kind]], rounds=asked[kind]) for kind in KINDS}


@dataclass
class _Start:
    """What a strategy of either API begins with. Only one of the older has `clients`."""

    strategy: Any
    initial: Arrays
    rounds: object
    configs: dict[str, ConfigRecord]
    clients: Any = None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "_Start":
        owner, context = arguments["self"], arguments.get("context")
        if isinstance(owner, Strategy):
            configs = {kind: arguments.get(f"{kind}_config") or ConfigRecord() for kind in KINDS}
            initial = from_record(arguments["initial_arrays"])
            return cls(owner, initial, arguments.get("num_rounds"), configs)
        if isinstance(context, LegacyContext):
            strategy, rounds = context.strategy, context.config.num_rounds
            clients = context.client_manager
            connect_clients(arguments["grid"], clients)
        else:
            strategy, rounds = owner.strategy, arguments["num_rounds"]
            clients = owner.client_manager()
        parameters = strategy.initialize_parameters(clients)
        arrays = parameters_to_ndarrays(parameters) if parameters else []
        return cls(strategy, {str(i): array for i, array in enumerate(arrays)}, rounds, {}, clients)

    def copy(self) -> "_Start":
        """One that can configure its rounds without a trace in this one."""
        return copy.deepcopy(self, {id(self.clients): self.clients})

    def configure(self, kind: str, round_: int, model: Arrays, grid: Any) -> dict[int, Request]:
        """What the strategy asks of each node. It must send them `model` as it is."""
        record, sent = to_record(model), list[tuple[int, Request, list[bytes]]]()
        expected = [array.data for array in record.values()]
        if self.clients is None:
            configure = getattr(self.strategy, f"configure_{kind}")
            for message in configure(round_, record, self.configs[kind], grid):
                arrays = [array.data for array in model_in(message).values()]
                sent.append((message.metadata.dst_node_id, Request.of(message), arrays))
        else:
            configure = (
                self.strategy.configure_fit if kind == TRAIN else self.strategy.configure_evaluate
            )
            for proxy, ins in configure(
                round_, Parameters([*expected], "numpy.ndarray"), self.clients
            ):
                request = Request(kind, RecordDict({"config": ConfigRecord(ins.config)}))
                sent.append((proxy.node_id, request, ins.parameters.tensors))
        if any(arrays != expected for _, _, arrays in sent):
            raise ConfigError(
                "the app's strategy sends the nodes other arrays than the fleet's model, and over "
                f"relays no server can change that. {INSIDE_FLOWER}"
            )
        return {node: request for node, request, _ in sent}


def _written(request: Request) -> Written:
    records = copy.deepcopy(request.records)
    for config in records.config_records.values():
        config.pop("server-round", None)
    return Written(request.message_type, encode_records(records).hex(), request.arrays_key)


def _seed(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0]) if entropy[1:] else entropy[0]
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _unanswerable(message: Message) -> ConfigError:
    return ConfigError(
        f"the ServerApp sends a {message.metadata.message_type!r} message outside its strategy's "
        f"rounds, and over relays no node can answer it. Leave that out. Or: {INSIDE_FLOWER}"
    )


if __name__ == "__main__":
    outcome: object
    try:
        outcome = ServerSide(pickle.load(sys.stdin.buffer)).write_down()
    except BeerError as error:
        outcome = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)  # the ServerApp was stopped, and may have left threads that would go on
