"""BeerStrategy: an app's own strategy on a BeerGrid, or on a named graph."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from logging import INFO, WARNING
from typing import Any, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from beer_flwr.core.step.settings import (
    BASELINES,
    MESH,
    NODE_ALGORITHMS,
    Preferences,
    Training,
    choose_route,
    resolve,
)
from beer_flwr.core.topology import normal_topology
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.config import validate
from beer_flwr.flower import aggregation
from beer_flwr.flower.adjusting import AdjustingGrid
from beer_flwr.flower.app import NUM_EXAMPLES
from beer_flwr.flower.arrays import Schema, from_record, to_record
from beer_flwr.flower.graph.grid import GraphGrid
from beer_flwr.flower.graph.hub import Hub
from beer_flwr.flower.graph.membership import GraphMembership, first_topology
from beer_flwr.flower.graph.transport import Transport
from beer_flwr.flower.grid.server import BeerGrid
from beer_flwr.flower.metrics import by_round
from beer_flwr.flower.proxy import GridProxy
from beer_flwr.flower.traffic import ByteCounts, conclude
from beer_flwr.report.verdict import Verdict

_FEDAVG = [*inspect.signature(FedAvg).parameters]
_TRAINING = (
    "algorithm",
    "lr",
    "schedule",
    "gamma",
    "momentum",
    "tracker-interval",
    "damping",
    "ahead",
    "guard",
    "weighting",
    "seed",
)
_STEP_SETTINGS = ("lr", "schedule", "momentum", "weighting")
_ELSEWHERE = {
    "rounds": "Pass num_rounds to start().",
    "local-steps": "The app's train handler takes the local steps.",
    "consensus-rounds": "The strategy collects the mean model instead.",
}


class BeerStrategy(FedAvg):
    """Runs a strategy with compressed messages, on ClientApps that `wrap` has wrapped.

    Given an app's own `strategy`, it runs that one. Otherwise it is a FedAvg, and takes FedAvg's
    arguments. `topology`, `compressor` and the keys in `training` are those of a fleet file. The
    others are for a named graph: `frozen` and `buffers` are patterns of array names, a node is
    asked `retries` more times, and round 1 waits `grace` seconds for all nodes.
    """

    def __init__(
        self,
        strategy: Strategy | None = None,
        *,
        topology: str | Sequence[Sequence[int]] = "auto",
        compressor: str = "auto",
        frozen: Sequence[str] = (),
        buffers: Sequence[str] = (),
        retries: int = 2,
        grace: float = 30,
        trust_aggregation: bool = False,
        **training: Any,
    ) -> None:
        fedavgs = {key: training.pop(key) for key in _FEDAVG if key in training}
        super().__init__(**{"min_train_nodes": 1, "min_evaluate_nodes": 1, **fedavgs})
        if not isinstance(strategy, Strategy | None) or isinstance(strategy, BeerStrategy):
            raise ConfigError(
                "BeerStrategy takes a strategy from flwr.serverapp.strategy, such as FedProx(), "
                f"not {strategy!r:.60}."
            )
        if strategy and fedavgs:
            raise ConfigError(f"{min(fedavgs)}: give it to {type(strategy).__name__} instead.")
        self.strategy, self.trust_aggregation = strategy or self, trust_aggregation
        if not isinstance(retries, int) or retries < 0:
            raise ConfigError(f"retries: must be a whole number from 0, not {retries!r}.")
        if isinstance(topology, list | tuple):
            topology = [list(edge) if isinstance(edge, tuple) else edge for edge in topology]
        file = validate(
            {
                "fleet": {"topology": topology, "grace": grace},
                "training": _training_keys(training) | {"compressor": compressor},
            }
        )
        given = file.training.training()
        if given.algorithm in BASELINES:
            raise ConfigError(
                f"algorithm: inside Flower, choose from {', '.join(NODE_ALGORITHMS)}."
            )
        edges, self._grace, self._retries = file.fleet.topology, grace, retries
        algorithm, graph = choose_route(
            given, normal_topology(edges) if isinstance(edges, str) else None
        )
        self._training = replace(given, algorithm=algorithm)
        self._topology = graph or edges
        try:  # a wrong graph is told now, not once the nodes are there
            self._spectrum = first_topology(self._topology, given.seed).spectrum
        except ConfigError as error:
            raise ConfigError(f"topology: {error}") from None
        if algorithm == MESH and given.guard:
            raise ConfigError(
                "guard: the strategy sees every node's update, and decides what to do with an "
                "odd one. Use one such as FedTrimmedAvg or FedMedian, and leave guard at 'auto'."
            )
        self.patterns: dict[str, Any] = {"frozen": frozen, "buffers": buffers}
        # These change what is learned, so they also hold where a fleet file decides the rest.
        self.step_settings = {
            key: getattr(given, key) for key in _STEP_SETTINGS if getattr(given, key) is not None
        }
        self.traffic = ByteCounts()
        self.verdict: Verdict | None = None

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, Any], **arguments: Any) -> "BeerStrategy":
        """A BeerStrategy with the settings under `[tool.flwr.app.config.beer]`.

        They override `arguments`. A run config has no lists, so one is written as JSON text:
        `topology = "[[0, 1], [1, 2]]"`.
        """
        for key, value in run_config.items():
            if key.startswith("beer."):
                if isinstance(value, str) and value.lstrip().startswith("["):
                    try:
                        value = json.loads(value)
                    except ValueError as error:
                        raise ConfigError(f"{key}: {value!r} is no JSON list: {error}.") from None
                arguments[key.removeprefix("beer.").lower().replace("-", "_")] = value
        return cls(**arguments)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Runs the strategy's own `start` with the same arguments, and logs the verdict."""
        own, training = self.strategy, replace(self._training, rounds=num_rounds)
        weighted_by = getattr(own, "weighted_by_key", NUM_EXAMPLES)

        def run(on: Grid) -> Result:
            start = super(BeerStrategy, self).start if own is self else own.start
            if args:
                return start(on, initial_arrays, num_rounds, *args, **kwargs)
            return start(on, initial_arrays=initial_arrays, num_rounds=num_rounds, **kwargs)

        # A BeerGrid that it is given, as by `beer simulate`, decides how the models travel.
        if training.algorithm == MESH or isinstance(grid, BeerGrid):
            compressing = self._beer_grid(grid, training, initial_arrays, weighted_by)
            self.traffic, result = compressing.innermost.traffic, run(compressing)
            nodes, drifts = len(compressing.innermost.nodes), []
        else:
            hub = self._hub(grid, training, initial_arrays)
            self.traffic, on_graph = hub.transport.traffic, GraphGrid(grid, hub, weighted_by)
            result = run(on_graph)
            if hub.round:
                on_graph.require_the_model(result.arrays)
                hub.close()  # the strategy may have stopped early
                result.arrays = to_record(hub.arrays())
            nodes, drifts = hub.nodes, hub.drifts()
        self.verdict = conclude(self.traffic.of_a_node(nodes or 1), by_round(result), drifts)
        for line in self.verdict.lines:
            log(INFO if line in self.verdict.findings else WARNING, "BEER: %s", line)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.strategy is not self or not isinstance(grid, GridProxy):
            raise ConfigError(
                "BeerStrategy runs only through its own start(). Put it around the outer strategy, "
                "or give your own loop a BeerGrid(grid)."
            )
        return super().configure_train(server_round, arrays, config, grid)

    def initialize_parameters(self, client_manager: object) -> NoReturn:
        """Refuses to be the strategy of a `server_fn`, whose server calls this first."""
        raise ConfigError(
            "a server_fn cannot take BeerStrategy. Keep the strategy that it had, and write "
            "app = wrap(ServerApp(server_fn=server_fn))."
        )

    def _beer_grid(
        self, grid: Grid, training: Training, initial: ArrayRecord, weighted_by: str
    ) -> BeerGrid:
        compressor = training.compressor or "auto"
        if not self.step_settings:
            return BeerGrid(grid, compressor)
        schema = Schema.of(from_record(initial), **self.patterns)
        recipe = resolve(training, Preferences(lr=1.0, app=True), 1, self._spectrum, schema.layout)
        return AdjustingGrid(grid, compressor, recipe, schema, weighted_by)

    def _hub(self, grid: Grid, training: Training, initial: ArrayRecord) -> Hub:
        if step := aggregation.server_step(self.strategy):
            raise aggregation.needs_one_model(f"applies the optimizer of {step.kind}")
        if not self.trust_aggregation:  # the rest runs as always, and its models are checked
            running = {*aggregation.CONFIGURING, "start", "aggregate_evaluate"}
            aggregation.require_flowers_own(self.strategy, but=running)
        schema = Schema.of(arrays := from_record(initial), **self.patterns)
        transport = Transport(grid, self._retries)
        membership = GraphMembership(self._topology, training.seed, transport, self._grace)
        return Hub(training, schema, arrays, membership, transport)


def _training_keys(arguments: dict[str, Any]) -> dict[str, Any]:
    """BeerStrategy's further arguments as a fleet file's `[training]`. It refuses unknown ones."""
    keys = {key.replace("_", "-"): value for key, value in arguments.items()}
    for key in keys.keys() - _TRAINING:
        known = [*_TRAINING, *_FEDAVG, *(BeerStrategy.__init__.__kwdefaults__ or {})]
        hint = _ELSEWHERE.get(key) or suggestion(key, known)
        raise ConfigError(f"BeerStrategy has no setting {key.replace('-', '_')!r}. {hint}")
    return keys
