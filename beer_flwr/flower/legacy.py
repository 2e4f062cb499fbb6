"""A strategy of Flower's older API in the form of the Message API, so that one loop runs both."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Parameters,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import ClientManager, History, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from beer_flwr.errors import ConfigError
from beer_flwr.flower.app import NUM_EXAMPLES, metrics_of
from beer_flwr.flower.metrics import numbers

_OK = Status(Code.OK, "")


class Legacy(Strategy):
    def __init__(
        self, strategy: legacy.Strategy | None, clients: ClientManager | None, nodes: Iterable[int]
    ) -> None:
        self.strategy = strategy or legacy.FedAvg()
        self._clients = SimpleClientManager() if clients is None else clients
        self._proxies = {node: _Proxy(node) for node in nodes}
        for proxy in self._proxies.values():
            self._clients.register(proxy)

    def initial_arrays(self) -> ArrayRecord:
        return _record(self.strategy.initialize_parameters(self._clients)) or ArrayRecord()

    def evaluate_fn(self, server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        result = self.strategy.evaluate(server_round, _parameters(arrays))
        return _metrics({"loss": float(result[0]), **result[1]}) if result else None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        parameters = _parameters(arrays)
        asked = self.strategy.configure_fit(server_round, parameters, self._clients)
        return _messages(MessageType.TRAIN, asked, parameters, arrays)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        parameters = _parameters(arrays)
        asked = self.strategy.configure_evaluate(server_round, parameters, self._clients)
        return _messages(MessageType.EVALUATE, asked, parameters, arrays)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        results, model = [], None
        for reply in replies:
            model = model or _parameters(next(iter(reply.content.array_records.values())))
            proxy, examples, metrics = self._read(reply)
            results.append((proxy, FitRes(_OK, model, examples, metrics)))
        if not results:
            return None, None
        parameters, aggregated = self.strategy.aggregate_fit(server_round, results, [])
        return _record(parameters), _metrics(aggregated)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        results = [
            (proxy, EvaluateRes(_OK, metrics["loss"], examples, metrics))
            for proxy, examples, metrics in map(self._read, replies)
        ]
        if not results:
            return None
        loss, aggregated = self.strategy.aggregate_evaluate(server_round, results, [])
        return _metrics({"loss": loss, **aggregated})

    def summary(self) -> None:
        pass

    def _read(self, reply: Message) -> tuple[ClientProxy, int, dict[str, Any]]:
        metrics: dict[str, Any] = metrics_of(reply.content)
        for others in reply.content.config_records.values():
            metrics |= others
        return self._proxies[reply.metadata.src_node_id], int(metrics.pop(NUM_EXAMPLES)), metrics


def fill_history(history: History, result: Result) -> None:
    for round_, record in result.train_metrics_clientapp.items():
        history.add_metrics_distributed_fit(round_, _scalars(record))
    for by_round, add_loss, add_metrics in (
        (
            result.evaluate_metrics_clientapp,
            history.add_loss_distributed,
            history.add_metrics_distributed,
        ),
        (
            result.evaluate_metrics_serverapp,
            history.add_loss_centralized,
            history.add_metrics_centralized,
        ),
    ):
        for round_, record in by_round.items():
            metrics = _scalars(record)
            if "loss" in metrics:
                add_loss(round_, metrics.pop("loss"))
            add_metrics(round_, metrics)


class _Proxy(ClientProxy):
    def __init__(self, node: int) -> None:
        super().__init__(str(node))
        self.node_id = node

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ConfigError(
            "the app's strategy calls a client itself, as with get_properties, and over relays "
            "there is no server to call from."
        )

    get_properties = get_parameters = fit = evaluate = reconnect = _refuse


def _messages(
    kind: str, asked: Iterable[tuple[ClientProxy, Any]], given: Parameters, arrays: ArrayRecord
) -> list[Message]:
    messages = []
    for proxy, instruction in asked:
        model = arrays if instruction.parameters is given else _record(instruction.parameters)
        content = {"arrays": model or ArrayRecord(), "config": ConfigRecord(instruction.config)}
        messages.append(Message(RecordDict({**content}), proxy.node_id, kind))  # type: ignore[dict-item]
    return messages


def _parameters(arrays: ArrayRecord) -> Parameters:
    return ndarrays_to_parameters(arrays.to_numpy_ndarrays())


def _record(parameters: Parameters | None) -> ArrayRecord | None:
    if parameters is None:
        return None
    return ArrayRecord({str(i): Array(a) for i, a in enumerate(parameters_to_ndarrays(parameters))})


def _metrics(values: Mapping[str, Any]) -> MetricRecord | None:
    return MetricRecord({**numbers(values)}) or None


def _scalars(record: MetricRecord) -> dict[str, Any]:
    return dict(record)
