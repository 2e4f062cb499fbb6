"""The Grid as a strategy sees it inside Flower: it seems to send and receive whole models."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, Message, MessageType
from flwr.serverapp import Grid

from beer_flwr.errors import ConfigError
from beer_flwr.flower.app import Request, require_the_model
from beer_flwr.flower.arrays import to_record
from beer_flwr.flower.hub import Hub


class ThroughHub:
    """The model in each message stays here, and each train reply gets the fleet's new one."""

    def __init__(self, grid: Grid, hub: Hub, initial: ArrayRecord, weighted_by: str) -> None:
        self._grid, self._hub, self._model, self._weighted_by = grid, hub, initial, weighted_by
        self._listed: set[int] | None = None  # those that the strategy has sampled from

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def get_node_ids(self) -> list[int]:
        nodes = list(self._grid.get_node_ids())
        if self._listed is None:
            self._listed = set(nodes)
        return nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        if not all(map(_is_query, messages)):
            raise ConfigError(
                "the strategy pushes train or evaluate messages itself, and they would bypass "
                "BEER. Send them with grid.send_and_receive."
            )
        return self._grid.push_messages(messages)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        if messages and _is_query(messages[0]):  # a question of the strategy's own
            return self._grid.send_and_receive(messages, timeout=timeout)
        listed, self._listed = self._listed or set(), None
        if not messages:
            return []
        require_the_model(messages, self._model)
        requests = {m.metadata.dst_node_id: Request.of(m, self._weighted_by) for m in messages}
        usual = next(iter(requests.values()))
        if not usual.message_type.startswith(MessageType.TRAIN):
            return self._hub.evaluate(requests)
        # If it asks as many as it first saw, it means all, also those that have come since.
        sampled = len(requests) < len(listed) or self._hub.samples
        others = None if sampled else usual
        replies = self._hub.train(lambda node: requests.get(node, others), sampled=sampled)
        model = to_record(self._hub.arrays())
        for reply in replies:
            reply.content, self._model = usual.with_model(model, reply.content), model
        return replies


def _is_query(message: Message) -> bool:
    return message.metadata.message_type.startswith(MessageType.QUERY)
