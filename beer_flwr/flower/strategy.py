"""BeerStrategy: FedAvg's rounds, configs and metrics, with BEER in place of its averaging."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from logging import INFO, WARNING
from typing import Any, NoReturn, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from beer_flwr.core.step.settings import BASELINES, NODE_ALGORITHMS, choose_route
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.config import validate
from beer_flwr.flower.app import NUM_EXAMPLES, Request
from beer_flwr.flower.arrays import Schema, from_record, to_record
from beer_flwr.flower.conclusion import conclude
from beer_flwr.flower.courier import Courier, Traffic
from beer_flwr.flower.hub import Hub, Plan
from beer_flwr.flower.seating import Seating
from beer_flwr.report.verdict import Verdict

Aggregate = Callable[[list[RecordDict], str], MetricRecord]

_TRAINING = (
    "algorithm",
    "lr",
    "schedule",
    "gamma",
    "momentum",
    "tracker-interval",
    "damping",
    "weighting",
    "seed",
)
_ELSEWHERE = {
    "rounds": "Pass num_rounds to start().",
    "local-steps": "The app's train handler takes the local steps.",
    "consensus-rounds": "The strategy collects the mean model instead.",
    "fraction-train": "In BEER every node trains in every round.",
    "min-train-nodes": "In BEER every node trains in every round. Use min_available_nodes.",
}


class BeerStrategy(FedAvg):
    """Trains ClientApps that `beer_flwr.flower.wrap` has wrapped.

    `topology`, `compressor`, `grace` and the keys in `training` are those of a fleet file. A node
    that fails to answer is asked `retries` more times and then left behind. `frozen` and `buffers`
    are patterns of array names. The other arguments are FedAvg's.
    """

    def __init__(
        self,
        *,
        topology: str | Sequence[Sequence[int]] = "auto",
        compressor: str = "auto",
        frozen: Sequence[str] = (),
        buffers: Sequence[str] = (),
        retries: int = 2,
        grace: float = 30,
        fraction_evaluate: float = 1.0,
        min_evaluate_nodes: int = 1,
        min_available_nodes: int = 2,
        weighted_by_key: str = NUM_EXAMPLES,
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: Aggregate | None = None,
        evaluate_metrics_aggr_fn: Aggregate | None = None,
        **training: Any,
    ) -> None:
        super().__init__(
            fraction_evaluate=fraction_evaluate,
            min_train_nodes=1,
            min_evaluate_nodes=min_evaluate_nodes,
            min_available_nodes=min_available_nodes,
            weighted_by_key=weighted_by_key,
            arrayrecord_key=arrayrecord_key,
            configrecord_key=configrecord_key,
            train_metrics_aggr_fn=train_metrics_aggr_fn,
            evaluate_metrics_aggr_fn=evaluate_metrics_aggr_fn,
        )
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
        initial = from_record(initial_arrays)
        schema = Schema.of(initial, **self.patterns)
        plan = Plan(replace(self._training, rounds=num_rounds), schema, self._fleet.grace)
        self.traffic = Traffic()
        courier = Courier(grid, timeout, self._retries, self.traffic)
        self._hub = Hub(plan, initial, self._seating(), courier)
        through_hub = cast(Grid, _ThroughHub(grid, self._hub, self.weighted_by_key))
        result = super().start(
            through_hub,
            initial_arrays,
            num_rounds,
            timeout,
            train_config,
            evaluate_config,
            evaluate_fn,
        )
        for phase, downloaded in self.traffic.downloaded.items():
            sizes = f"{self.traffic.uploaded[phase]:,}", f"{downloaded:,}"
            log(INFO, "BEER %s: the nodes uploaded %s bytes and downloaded %s", phase, *sizes)
        self.verdict = conclude(self._hub, schema.layout, self.traffic, result)
        for finding in self.verdict.findings:
            log(INFO, "BEER: %s", finding)
        for warning in self.verdict.warnings:
            log(WARNING, "BEER: %s", warning)
        return result

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._hub is None:
            raise ConfigError(
                "BeerStrategy runs only through its own start(). No other strategy or loop can "
                "drive it, since no dense models reach the server."
            )
        contents = [reply.content for reply in replies]
        log(INFO, "aggregate_train: Relayed the deltas of %d nodes", len(contents))
        metrics = self.train_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None
        return to_record(self._hub.arrays()), metrics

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
    if keys.get("fraction-train") == 1:
        del keys["fraction-train"]
    for key in keys.keys() - _TRAINING:
        known = [*_TRAINING, *(BeerStrategy.__init__.__kwdefaults__ or {})]
        hint = _ELSEWHERE.get(key) or suggestion(key, known)
        raise ConfigError(f"BeerStrategy has no setting {key.replace('-', '_')!r}. {hint}")
    return keys


class _ThroughHub:
    """The Grid as FedAvg's loop sees it. The model in each message stays here, and the rest goes.

    So a subclass can override `configure_train` to change the config, just as with FedAvg.
    """

    def __init__(self, grid: Grid, hub: Hub, weighted_by: str) -> None:
        self._grid, self._hub, self._weighted_by = grid, hub, weighted_by

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        requests = {m.metadata.dst_node_id: Request.of(m, self._weighted_by) for m in messages}
        if not requests:
            return []
        usual = next(iter(requests.values()))
        if usual.message_type.startswith(MessageType.QUERY):  # a subclass's own question
            return self._grid.send_and_receive(messages, timeout=timeout)
        if usual.message_type.startswith(MessageType.TRAIN):
            return self._hub.train(lambda node: requests.get(node, usual))
        return self._hub.evaluate(requests)
