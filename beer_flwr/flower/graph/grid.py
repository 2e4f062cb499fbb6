"""The Grid as a strategy sees it on a graph: it seems to send and receive whole models."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from beer_flwr.core.layout import Array
from beer_flwr.flower.aggregation import needs_one_model
from beer_flwr.flower.app import Request, model_in
from beer_flwr.flower.arrays import from_record, to_record
from beer_flwr.flower.graph.hub import Hub
from beer_flwr.flower.grid.server import phase_of
from beer_flwr.flower.internals import encoded_size
from beer_flwr.flower.proxy import GridProxy


class GraphGrid(GridProxy):
    """Hands a strategy's train and evaluate messages to the hub, without their models.

    Each train reply gets the nodes' mean model, so the strategy's own mean is that model too.
    """

    def __init__(self, grid: Grid, hub: Hub, weighted_by: str) -> None:
        super().__init__(grid)
        self._hub, self._weighted_by = hub, weighted_by
        self._listed: set[int] | None = None  # the nodes that the strategy has sampled from
        self._replies: list[Message] = []  # to pushed messages

    def get_node_ids(self) -> list[int]:
        nodes = list(self.inner.get_node_ids())
        self._listed = self._listed or set(nodes)
        return nodes

    def push_messages(self, messages: Iterable[Message], **_: Any) -> list[str]:
        """Takes the whole round at once, and keeps its replies for the next pull."""
        self._replies += (replies := self.send_and_receive(messages))
        return [reply.metadata.reply_to_message_id for reply in replies]

    def pull_messages(self, *_: Any, **__: Any) -> list[Message]:
        replies, self._replies = self._replies, []
        return replies

    def send_and_receive(self, messages: Iterable[Message], **options: Any) -> list[Message]:
        messages = list(messages)
        if messages and phase_of(messages[0]) == "other":  # a question of the strategy's own
            return list(self.inner.send_and_receive(messages, **options))
        listed, self._listed = self._listed or set(), None
        if not messages:
            return []
        self._hub.transport.timeout = options.get("timeout", self._hub.transport.timeout)
        for record in {id(record): record for record in map(model_in, messages)}.values():
            self.require_the_model(record)
        self._hub.transport.traffic.plain_downloaded += sum(map(encoded_size, messages))
        requests = {m.metadata.dst_node_id: Request.of(m, self._weighted_by) for m in messages}
        if phase_of(messages[0]) == "evaluation":
            return self._hub.evaluate(requests)
        # A strategy that asks all the nodes that it saw also means those that have come since.
        if len(requests) < len(listed):
            raise needs_one_model("trains a sample of the nodes")
        replies = self._hub.train(requests)
        key, model = next(iter(requests.values())).arrays_key, to_record(self._hub.arrays())
        for reply in replies:
            reply.content = RecordDict({key: model, **reply.content})
        self._hub.transport.traffic.plain_uploaded += sum(map(encoded_size, replies))
        return replies

    def require_the_model(self, record: ArrayRecord) -> None:
        """Refuses a model that the strategy has changed, since no node would get that change."""
        theirs, ours = from_record(record), self._hub.arrays()
        if theirs.keys() != ours.keys() or not all(_is_close(theirs[n], ours[n]) for n in ours):
            raise needs_one_model("has other arrays than the mean of the nodes' models")


def _is_close(theirs: Array, ours: Array) -> bool:
    """Whether two arrays are equal to within the rounding of a mean."""
    if ours.dtype.kind != "f" or not np.isfinite(ours).all():
        return True  # neither integers nor masks are averaged
    rounding = max(30 * np.finfo(ours.dtype).eps.item(), 1e-4)
    return theirs.shape == ours.shape and np.allclose(theirs, ours, rounding, 1e-7)
