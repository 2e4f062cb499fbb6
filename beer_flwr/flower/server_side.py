"""What an app's ServerApp would send to a node, found by running it up to its first round.

Over relays there is no server, yet the initial model and the configs are written in its code.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn, cast
from unittest.mock import patch

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.common import Parameters, parameters_to_ndarrays
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.supercore.task_identity import TaskIdentity

from beer_flwr.errors import ConfigError
from beer_flwr.flower.app import NUM_EXAMPLES, Request
from beer_flwr.flower.arrays import Arrays, from_record
from beer_flwr.flower.strategy import BeerStrategy
from beer_flwr.tasks import NodeInfo

Configure = Callable[[int], Request | None]
"""The request of a round, if the strategy makes one."""

_SAME_IN_EVERY_ROUND = (FedAvg.configure_train, FedAvg.configure_evaluate)  # but for its number


@dataclass(frozen=True)
class ServerSide:
    initial: Arrays = field(default_factory=dict)
    train: Configure = lambda _: None
    evaluate: Configure = lambda _: None
    patterns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a BeerStrategy's


def node_id(index: int) -> int:
    return SUPERLINK_NODE_ID + 1 + index


def rehearse(app: ServerApp, context: Context, node: NodeInfo) -> ServerSide:
    """Nothing of the ServerApp runs from the start of its strategy on."""
    TaskIdentity.run_id = TaskIdentity.task_id = context.run_id  # a Message cannot be made without
    TaskIdentity.node_id = SUPERLINK_NODE_ID

    def start(
        strategy: Strategy,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 0,
        timeout: float = 0,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: object = None,
    ) -> NoReturn:
        raise _Found(_of_strategy(strategy, initial_arrays, train_config, evaluate_config, node))

    def start_legacy(*, strategy: Any, server: Any, **_: object) -> NoReturn:
        raise _Found(_of_legacy_strategy(server.strategy if server else strategy, node))

    try:
        with (
            patch.object(Strategy, "start", start),
            patch("flwr.serverapp.server_app.start_grid", start_legacy),
            _quiet(),
        ):
            app(cast(Grid, _StandInGrid(node.count)), context)
    except _Found as found:
        return found.server_side
    return ServerSide()


class _Found(BaseException):
    """Passes through the app's own `except Exception`."""

    def __init__(self, server_side: ServerSide) -> None:
        self.server_side = server_side


class _StandInGrid:
    def __init__(self, nodes: int) -> None:
        self._ids = [node_id(index) for index in range(nodes)]

    def get_node_ids(self) -> list[int]:
        return list(self._ids)

    def send_and_receive(self, messages: Iterable[Message], **_: object) -> list[Message]:
        """An app with a loop of its own gives itself away by its first train message."""
        for message in messages:
            if message.metadata.message_type.startswith(MessageType.TRAIN):
                record = next(iter(message.content.array_records.values()), ArrayRecord())
                raise _Found(_of_message(from_record(record), Request.of(message)))
        return []

    push_messages = send_and_receive


def _of_message(initial: Arrays, request: Request) -> ServerSide:
    evaluate = Request(MessageType.EVALUATE, request.records, request.arrays_key)
    return ServerSide(initial, lambda _: request, lambda _: evaluate)


def _of_strategy(
    strategy: Strategy,
    arrays: ArrayRecord,
    train_config: ConfigRecord | None,
    evaluate_config: ConfigRecord | None,
    node: NodeInfo,
) -> ServerSide:
    _refuse_central_privacy(strategy)
    minimums = ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes")
    grid = _StandInGrid(max(node.count, *(getattr(strategy, name, 0) for name in minimums)))
    weighted_by = getattr(strategy, "weighted_by_key", NUM_EXAMPLES)

    def asking(configure: Callable[..., Iterable[Message]], config: ConfigRecord) -> Configure:
        def request(round_: int) -> Request | None:
            with _quiet():
                sent = {m.metadata.dst_node_id: m for m in configure(round_, arrays, config, grid)}
            message = sent.get(node_id(node.index)) or next(iter(sent.values()), None)
            return Request.of(message, weighted_by) if message else None

        # Asking makes a message for every node, so a fleet's round would cost the nodes squared.
        if getattr(configure, "__func__", None) in _SAME_IN_EVERY_ROUND:
            first = request(1)
            return lambda _: first
        return request

    return ServerSide(
        from_record(arrays),
        asking(strategy.configure_train, train_config or ConfigRecord()),
        asking(strategy.configure_evaluate, evaluate_config or ConfigRecord()),
        strategy.patterns if isinstance(strategy, BeerStrategy) else {},
    )


def _of_legacy_strategy(strategy: Any, node: NodeInfo) -> ServerSide:
    if strategy is None:
        return ServerSide()
    _refuse_central_privacy(strategy)
    client = SimpleNamespace(cid=str(node_id(node.index)), node_id=node_id(node.index))
    clients = SimpleNamespace(
        num_available=lambda: node.count,
        wait_for=lambda *_, **__: True,
        sample=lambda *_, **__: [client],
        all=lambda: {client.cid: client},
    )
    parameters = strategy.initialize_parameters(clients) or Parameters([], "")

    def asking(message_type: str, configure: Callable[..., Any]) -> Configure:
        def request(round_: int) -> Request | None:
            for _, instruction in configure(round_, parameters, clients):
                config = ConfigRecord(instruction.config)
                return Request(message_type, RecordDict({"config": config}))
            return None

        return request

    return ServerSide(
        {str(i): array for i, array in enumerate(parameters_to_ndarrays(parameters))},
        asking(MessageType.TRAIN, strategy.configure_fit),
        asking(MessageType.EVALUATE, strategy.configure_evaluate),
    )


def _refuse_central_privacy(strategy: object) -> None:
    for kind in type(strategy).__mro__:
        if kind.__name__.startswith(("DifferentialPrivacy", "DPFedAvg")):
            raise ConfigError(
                f"the app's {type(strategy).__name__} adds its noise on a server, and BEER has "
                "none, so the privacy guarantee would be lost. Add the noise on each node, with "
                "Flower's LocalDpMod, and use a plain strategy."
            )


@contextmanager
def _quiet() -> Iterator[None]:
    """Flower would report on sampling nodes that do not exist."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
