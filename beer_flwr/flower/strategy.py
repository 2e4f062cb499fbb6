"""BeerStrategy: FedAvg's rounds, configs and metrics, with BEER in place of its averaging."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from logging import INFO, WARNING
from typing import Any, NoReturn, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from beer_flwr.core.step.settings import BASELINES, NODE_ALGORITHMS, choose_route
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.config import validate
from beer_flwr.flower.aggregation import keeping_the_model, server_step
from beer_flwr.flower.app import NUM_EXAMPLES
from beer_flwr.flower.arrays import Schema, from_record
from beer_flwr.flower.conclusion import conclude
from beer_flwr.flower.courier import Courier, Traffic
from beer_flwr.flower.hub import Hub, Plan
from beer_flwr.flower.seating import Seating
from beer_flwr.flower.stand_in import StandInGrid
from beer_flwr.flower.through_hub import ThroughHub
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
_ELSEWHERE = {
    "rounds": "Pass num_rounds to start().",
    "local-steps": "The app's train handler takes the local steps.",
    "consensus-rounds": "The strategy collects the mean model instead.",
}


class BeerStrategy(FedAvg):
    """Trains ClientApps that `beer_flwr.flower.wrap` has wrapped.

    Given an app's own `strategy`, it runs that one's rounds. Otherwise it is a FedAvg, and takes
    FedAvg's arguments. `topology`, `compressor`, `grace` and the keys in `training` are those of a
    fleet file. A node that fails to answer is asked `retries` more times and then left behind.
    `frozen` and `buffers` are patterns of array names.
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
        self._strategy, self.trust_aggregation = strategy, trust_aggregation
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
        self._fleet, self._training = file.fleet, file.training.training()
        if self._training.algorithm in BASELINES:
            raise ConfigError(
                f"algorithm: inside Flower, choose from {', '.join(NODE_ALGORITHMS)}."
            )
        # A wrong graph is told now, not once the nodes are there.
        choose_route(self._training, self._seating().name, 1)
        self.patterns = {"frozen": frozen, "buffers": buffers}
        self._retries = retries
        self._hub: Hub | None = None
        self.traffic = Traffic()
        self.verdict: Verdict | None = None

    @property
    def strategy(self) -> Strategy:
        """The one that configures the rounds and aggregates the metrics."""
        return self._strategy or self

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, Any], **arguments: Any) -> "BeerStrategy":
        """With the settings under `[tool.flwr.app.config.beer]`, which override `arguments`.

        A run config has no lists, so one is written as JSON text: `topology = "[[0, 1], [1, 2]]"`.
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

    def summary(self) -> None:
        training = self._training
        log(INFO, "\t├──> Algorithm: %s", training.algorithm or "auto")
        log(INFO, "\t├──> Topology: %s", self._fleet.topology)
        log(INFO, "\t└──> Compressor: %s", training.compressor or "auto")

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """As FedAvg's. On a graph, `evaluate_fn` gets the public copies' mean until the end."""
        own = self.strategy
        start = partial(
            super().start if own is self else own.start,
            initial_arrays=initial_arrays,
            num_rounds=num_rounds,
            timeout=timeout,
            train_config=train_config,
            evaluate_config=evaluate_config,
            evaluate_fn=evaluate_fn,
        )
        if isinstance(grid, StandInGrid):  # over relays, the fleet file sets BEER up
            return start(grid)
        initial = from_record(initial_arrays)
        schema = Schema.of(initial, **self.patterns)
        plan = Plan(
            replace(self._training, rounds=num_rounds),
            schema,
            self._fleet.grace,
            type(own).__name__,
            server_step(own, trusted=self.trust_aggregation),
            samples=getattr(own, "fraction_train", 1) < 1,
        )
        self.traffic = Traffic()
        courier = Courier(grid, timeout, self._retries, self.traffic)
        hub = self._hub = Hub(plan, initial, self._seating(), courier)
        weighted_by = getattr(own, "weighted_by_key", NUM_EXAMPLES)
        with keeping_the_model(own):
            result = start(cast(Grid, ThroughHub(grid, hub, initial_arrays, weighted_by)))
        for phase, downloaded in self.traffic.downloaded.items():
            sizes = f"{self.traffic.uploaded[phase]:,}", f"{downloaded:,}"
            log(INFO, "BEER %s: the nodes uploaded %s bytes and downloaded %s", phase, *sizes)
        self.verdict = conclude(hub, schema.layout, self.traffic, result)
        for finding in self.verdict.findings:
            log(INFO, "BEER: %s", finding)
        for warning in self.verdict.warnings:
            log(WARNING, "BEER: %s", warning)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._hub is None and not isinstance(grid, StandInGrid):
            raise ConfigError(
                "BeerStrategy runs only through its own start(). No other strategy or loop can "
                "drive it, since no dense models reach the server."
            )
        return super().configure_train(server_round, arrays, config, grid)

    def initialize_parameters(self, client_manager: object) -> NoReturn:
        """The first thing that the server of a `server_fn` asks of its strategy."""
        raise ConfigError(
            "a server_fn cannot take BeerStrategy. Call BeerStrategy().start(grid, arrays) in a "
            "function under @app.main() instead. The NumPyClient can stay as it is."
        )

    def _seating(self) -> Seating:
        try:
            return Seating(self._fleet.topology, self._training.seed)
        except ConfigError as error:
            raise ConfigError(f"topology: {error}") from None


def _training_keys(arguments: dict[str, Any]) -> dict[str, Any]:
    keys = {key.replace("_", "-"): value for key, value in arguments.items()}
    for key in keys.keys() - _TRAINING:
        known = [*_TRAINING, *_FEDAVG, *(BeerStrategy.__init__.__kwdefaults__ or {})]
        hint = _ELSEWHERE.get(key) or suggestion(key, known)
        raise ConfigError(f"BeerStrategy has no setting {key.replace('-', '_')!r}. {hint}")
    return keys
