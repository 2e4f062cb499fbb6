"""Running an app's ServerApp over relays, up to the point at which it begins to train.

There is no server, yet the initial model, the configs and the samples are written in its code.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn
from unittest.mock import patch

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import LegacyContext, Server
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Result, Strategy

from beer_flwr.errors import BeerError, ConfigError, TaskError
from beer_flwr.flower import aggregation, internals
from beer_flwr.flower.app import App, Request, model_in
from beer_flwr.flower.arrays import Arrays, from_record, to_record
from beer_flwr.flower.legacy import Legacy, fill_history
from beer_flwr.flower.node import unwrap
from beer_flwr.flower.project import Project
from beer_flwr.flower.script import EVALUATE, TRAIN, Script, ask_every_round, seeded
from beer_flwr.flower.stand_in import RUN_ID, StandInGrid
from beer_flwr.flower.strategy import BeerStrategy
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.users_code import users_code

_MINIMUMS = [
    f"min_{kind}_{unit}"
    for kind in ("available", "train", "fit", "evaluate")
    for unit in ("nodes", "clients")
]


class Escape(BaseException):
    """Ends the ServerApp, past its own `except Exception`. It may carry an error of ours."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


@dataclass(frozen=True)
class Start:
    """A call of a strategy's `start` that has been held back. `resume` lets it run."""

    strategy: Strategy
    resume: Callable[[], Result]
    watches: bool  # whether any of the app's code sees the model of each round


class ServerSide:
    """A device needs only the script, so here the ServerApp ends where it would begin to train.

    `rounds` are the fleet's, if it has a number of its own. `node` tells the fleet's size and seed.
    """

    def __init__(self, project: Project, node: NodeInfo, rounds: int | None = None) -> None:
        self.project, self.node, self._rounds = project, node, rounds
        self._grid = StandInGrid(node.count, self._escaping(self.answer))
        self._context = Context(
            RUN_ID, internals.SUPERLINK_NODE_ID, {}, RecordDict(), project.run_config
        )
        self._named: Arrays = {}
        self.script: Script | None = None  # once the ServerApp has begun to train

    def run(self) -> Script:
        project = self.project
        project.load("clientapp", ClientApp)  # it may import torch, which is then seeded too
        with seeded(self.node.seed):  # all draw the same initial model, which then need not travel
            self._named = project.initial(self._context)
            if project.has("serverapp") and not (self._named and "train-config" in project.options):
                self._run_app()
            if not self.script:
                aggregation.require_plain_sources(project.sources(), trusted=project.trusted)
                self.script = Script(self._initial({}))
        return self.script

    def begin(self, start: Start) -> Result:
        raise Escape

    def answer(self, messages: list[Message]) -> list[Message]:
        self.script = self.script_of_own_loop(messages)
        raise Escape

    def surroundings(self) -> ExitStack:
        """What the app writes into its working directory is for a server, so it is discarded."""
        stack = ExitStack()
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="beer-")))
        with suppress(OSError):  # such as on Windows, without the right to make links
            for entry in Path.cwd().iterdir():
                (scratch / entry.name).symlink_to(entry, entry.is_dir())
            stack.enter_context(chdir(scratch))
        return stack

    def script_of_own_loop(self, messages: list[Message]) -> Script:
        request = Request.of(messages[0])
        if not request.message_type.startswith(TRAIN):
            raise unanswerable(request.message_type)
        aggregation.require_plain_sources(self.project.sources(), trusted=True)
        if not self.project.trusted:
            raise aggregation.own_loop()
        return Script.repeating(request, self._initial(from_record(model_in(messages[0]))))

    def _run_app(self) -> None:
        try:
            with users_code("the ServerApp"):
                app = self.project.load("serverapp", ServerApp)
                with self.surroundings(), self._intercepting():
                    app(self._grid, self._context)
        except Escape as escape:
            if escape.error:
                raise escape.error from escape.error.__cause__
        except TaskError as error:
            if self.script:
                raise
            raise TaskError(
                f"{error}\nThe ServerApp runs to tell the model and the config. To do without it, "
                "give both task.options.initial and task.options.train-config (which may be {})."
            ) from error

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        def attribute(strategy: Strategy, name: str) -> Any:
            value = object.__getattribute__(strategy, name)
            if name == "start" and not self.script:  # whichever class defines it
                return partial(self._escaping(self._start), strategy, value)
            return value

        def workflow(own: Any, grid: object, context: LegacyContext) -> None:
            self._escaping(self._workflow)(own, context)

        with (
            patch.object(Strategy, "__getattribute__", attribute, create=True),
            internals.without_a_runtime(self._escaping(self._server_fn), workflow, self._wait),
        ):
            yield

    def _start(
        self, strategy: Strategy, start: Callable[..., Result], /, *args: Any, **kwargs: Any
    ) -> Result:
        call = _Call(strategy, start, args, kwargs)
        own = strategy.strategy if isinstance(strategy, BeerStrategy) else strategy
        theirs = own.strategy if isinstance(own, Legacy) else own
        beer = strategy if isinstance(strategy, BeerStrategy) else None
        trusted = self.project.trusted or bool(beer and beer.trust_aggregation)
        step = aggregation.server_step(theirs, trusted=trusted)
        for each in {id(each): each for each in (strategy, theirs)}.values():
            aggregation.require_no_server(each, trusted=trusted)
        for name in _MINIMUMS:  # a real server would wait for ever
            if getattr(theirs, name, 0) > self.node.count:
                setattr(theirs, name, self.node.count)

        initial = self._initial(from_record(call.get("initial_arrays")))
        call.set("initial_arrays", arrays := to_record(initial))
        if self._rounds and not call.has("num_rounds"):
            call.set("num_rounds", self._rounds)
        rounds = call.get("num_rounds")
        if not isinstance(rounds, int) or rounds < 1:
            raise ConfigError(
                f"the app asks its strategy for {rounds!r} rounds. Give it 1 or more."
            )
        configs = {kind: call.get(f"{kind}_config") for kind in (TRAIN, EVALUATE)}
        asked = ask_every_round(own, arrays, configs, rounds, self._grid, self.node.seed)
        self.script = Script(
            initial, type(theirs).__name__, rounds, asked, step, beer.patterns if beer else {}
        )
        evaluates = getattr(theirs, "evaluate_fn", call.get("evaluate_fn")) is not None
        stock = type(theirs) is BeerStrategy or aggregation.is_flowers(type(theirs))
        return self.begin(Start(own, call.run, evaluates or not stock))

    def _server_fn(self, *, server: Any, strategy: Any, client_manager: Any, **rest: Any) -> None:
        if server and type(server) is not Server:
            raise ConfigError(
                f"the app has a server of its own, {type(server).__name__}, and over relays no "
                "server runs. Give ServerAppComponents a strategy instead."
            )
        if server:
            strategy, client_manager = server.strategy, server.client_manager()
        self._start_legacy(strategy, client_manager, rest["config"])

    def _workflow(self, workflow: Any, context: LegacyContext) -> None:
        if part := internals.custom_workflow(workflow):
            raise ConfigError(
                f"the app's {getattr(part, '__name__', type(part).__name__)} is a workflow that "
                "a server carries out, and over relays none runs. Use a plain DefaultWorkflow()."
            )
        result = self._start_legacy(context.strategy, context.client_manager, context.config)
        context.state[internals.MAIN_PARAMS_RECORD] = result.arrays
        fill_history(context.history, result)

    def _start_legacy(self, strategy: Any, clients: Any, config: Any) -> Result:
        legacy = Legacy(strategy, clients, self._grid.get_node_ids())
        rounds = {"num_rounds": config.num_rounds} if config else {}
        arrays = legacy.initial_arrays()
        return legacy.start(self._grid, arrays, evaluate_fn=legacy.evaluate_fn, **rounds)

    def _wait(self, seconds: float) -> NoReturn:
        count = self.node.count
        raise Escape(ConfigError(f"the app's strategy waits for more nodes than the {count} here."))

    def _initial(self, servers: Arrays) -> Arrays:
        client = App(
            unwrap(self.project.load("clientapp", ClientApp)), self.project.context(self.node)
        )
        if self._named:
            return self.project.in_order(self._named, servers, by_position=client.is_legacy)
        if not (initial := servers or client.own_arrays()):
            raise ConfigError(
                f"the app in {self.project.folder} does not tell its initial model. Name a "
                "function that makes it, as in task.options.initial = 'my_app.task:Net'."
            )
        return initial

    @staticmethod
    def _escaping(function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except BeerError as error:
                raise Escape(error) from None

        return guarded


def unanswerable(message_type: str) -> ConfigError:
    return ConfigError(
        f"the ServerApp sends a {message_type!r} message outside its strategy's rounds, and over "
        "relays no node can answer it. Leave that out, or run the app inside Flower."
    )


class _Call:
    """The arguments of a `start`, by the names that Flower's own has for them."""

    def __init__(
        self, strategy: Strategy, start: Callable[..., Result], args: Any, kwargs: Any
    ) -> None:
        self._start = start
        self._signature = inspect.signature(start)
        if "initial_arrays" not in self._signature.parameters:  # it takes *args and **kwargs
            self._signature = inspect.signature(partial(Strategy.start, strategy))
        known = self._signature.parameters
        self._more = {key: kwargs.pop(key) for key in [*kwargs] if key not in known}
        self._bound = self._signature.bind(*args, **kwargs)

    def has(self, name: str) -> bool:
        return name in self._bound.arguments or name in self._more

    def get(self, name: str) -> Any:
        usual = inspect.signature(Strategy.start).parameters[name]
        default = self._signature.parameters.get(name, usual).default
        return self._bound.arguments.get(name, self._more.get(name, default))

    def set(self, name: str, value: object) -> None:
        (self._bound.arguments if name in self._signature.parameters else self._more)[name] = value

    def run(self) -> Result:
        return self._start(*self._bound.args, **self._bound.kwargs, **self._more)
