"""BeerGrid: Flower's Grid, with the models in its messages compressed in both directions."""

import threading
from collections.abc import Iterable
from functools import cache
from logging import WARNING
from typing import Any

from flwr.app import Error, Message, MessageType
from flwr.common import log
from flwr.serverapp import Grid

from beer_flwr.core.compressors import LOWRANK
from beer_flwr.errors import BeerError
from beer_flwr.fleet.config import validate
from beer_flwr.flower.grid.coding import ANSWER, ORDER, head_of
from beer_flwr.flower.grid.links import Pending, ServerCodec
from beer_flwr.flower.grid.shares import SMALL_MODEL
from beer_flwr.flower.internals import encoded_size
from beer_flwr.flower.proxy import GridProxy
from beer_flwr.flower.traffic import ByteCounts, Phase

_PHASES: dict[str, Phase] = {MessageType.TRAIN: "training", MessageType.EVALUATE: "evaluation"}
_NO_UPDATE = (
    "messages were not compressed, since their replies hold no update of a model of more than "
    f"{SMALL_MODEL:,} floats. That is so with trees and with secure aggregation."
)
WRAP_HINT = "Is the ClientApp wrapped, as in `app = beer_flwr.flower.wrap(app)`?"


def phase_of(message: Message) -> Phase:
    return _PHASES.get(message.metadata.message_type.partition(".")[0], "other")


class BeerGrid(GridProxy):
    """A Grid on which any strategy or loop sends and receives whole models, for far fewer bytes.

    The nodes' ClientApp must be wrapped by `wrap`. `compressor` is that of their replies, as in a
    fleet file, and "none" leaves every message as it is. `traffic` counts the bytes.
    """

    def __init__(self, grid: Grid, compressor: str = "auto") -> None:
        super().__init__(grid)
        name = validate({"training": {"compressor": compressor}}).training.compressor
        self.traffic = ByteCounts()
        self.round = 0
        self.nodes: set[int] = set()  # all that have been listed or sent a message
        self._is_idle = name == "none" or isinstance(grid, BeerGrid)
        self._codec = ServerCodec(None if name == LOWRANK else name)
        self._lock = threading.RLock()  # a `server_fn` sends each message from its own thread
        self._pending: dict[int, Pending] = {}  # by their serials
        self._resent: dict[str, str] = {}  # from a message's id to that of its second try
        self._seen: set[int] = set()  # nodes that have been sent a model
        self._label: object = None  # of the round
        self._listed = self._trained = 0
        self._every = 1.0  # once in how many rounds a node trains
        self._warn_once = cache(lambda text: log(WARNING, "BEER: %s", text))

    def summary(self) -> str:
        """A node's bytes so far, beside those of the same messages without BEER."""
        own = self.inner if isinstance(self.inner, BeerGrid) else self
        return own.traffic.of_a_node(len(own.nodes) or 1).text

    def get_node_ids(self, *args: Any, **kwargs: Any) -> list[int]:
        nodes = list(self.inner.get_node_ids(*args, **kwargs))
        self._listed = len(nodes)
        self.nodes.update(nodes)
        return nodes

    def send_and_receive(
        self, messages: Iterable[Message], *args: Any, **kwargs: Any
    ) -> list[Message]:
        replies, waiting = [], self._encode(list(messages))
        while waiting:
            answered, again = self._decode(self.inner.send_and_receive(waiting, *args, **kwargs))
            with self._lock:
                for message in waiting:  # those that have timed out
                    self._pending.pop(_serial(message, ORDER), None)
            replies += answered
            waiting = [*map(self._encode_again, again)]
        return replies

    def push_messages(self, messages: Iterable[Message], *args: Any, **kwargs: Any) -> Any:
        return self.inner.push_messages(self._encode(list(messages)), *args, **kwargs)

    def pull_messages(
        self, message_ids: Iterable[str] | None = None, *args: Any, **kwargs: Any
    ) -> list[Message]:
        if message_ids is not None:
            args = [self._resent.get(each, each) for each in message_ids], *args
        replies, again = self._decode(self.inner.pull_messages(*args, **kwargs))
        for message in again:
            for new_id in self.inner.push_messages([self._encode_again(message)]):
                self._resent[message.metadata.message_id] = new_id
        return replies

    def _encode(self, messages: list[Message]) -> list[Message]:
        with self._lock:
            if training := [each for each in messages if phase_of(each) == "training"]:
                self._count_round(training)
            self.traffic.plain_downloaded += sum(map(encoded_size, messages))
            return [self._compressed(message, message) for message in messages]

    def _encode_again(self, message: Message) -> Message:
        """The message with the whole model, for a node that has lost its state, as by a restart."""
        old = message.metadata
        arguments = message.content, old.dst_node_id, old.message_type
        with self._lock:
            self._codec.nodes.pop(old.dst_node_id, None)
            return self._compressed(
                Message(*arguments, group_id=old.group_id, ttl=old.ttl), message
            )

    def _count_round(self, training: list[Message]) -> None:
        """Begins a new round, unless these train messages name the same one as the last."""
        configs = training[0].content.config_records.values()
        named = next((each["server-round"] for each in configs if "server-round" in each), None)
        label = training[0].metadata.group_id or named or object()
        if label != self._label:
            # A round may come message by message, so the last one tells the sample's size best.
            sample = self._trained or len(training)
            self._every = max(1, (self._listed or len(self.nodes)) / sample)
            self.round, self._label, self._trained = self.round + 1, label, 0
        self._trained += len(training)

    def _compressed(self, message: Message, original: Message) -> Message:
        phase, node = phase_of(message), message.metadata.dst_node_id
        self.nodes.add(node)
        if not self._is_idle and phase != "other":
            trains = phase == "training"
            if pending := self._codec.encode(message, original, self.round, self._every, trains):
                self._pending[pending.node.serial], message = pending, pending.sent
                phase = phase if node in self._seen else "joining"
                self._seen.add(node)
            elif trains:
                self._warn_once(_NO_UPDATE)
        self.traffic.downloaded[phase] += encoded_size(message)
        return message

    def _decode(self, received: Iterable[Message]) -> tuple[list[Message], list[Message]]:
        """The replies as the nodes made them, and the messages that must be sent again."""
        replies, again = [], []
        for reply in received:
            with self._lock:
                self.traffic.uploaded[phase_of(reply)] += encoded_size(reply)
                pending = self._pending.pop(self._serial_of(reply), None)
                restored = self._restored(reply, pending) if pending else reply
                if restored is not None:
                    self.traffic.plain_uploaded += encoded_size(restored)
                    replies.append(restored)
                elif pending:
                    again.append(pending.original)
        return replies, again

    def _serial_of(self, reply: Message) -> int:
        """The serial of the message that a reply answers, or 0 if that was not compressed.

        An error carries no serial, and may come from the SuperLink, so it is matched by its id.
        """
        pending = self._pending.get(serial := _serial(reply, ANSWER))
        if pending and pending.sent.metadata.dst_node_id == reply.metadata.src_node_id:
            return serial
        asked = reply.metadata.reply_to_message_id
        return next((n for n, o in self._pending.items() if o.sent.metadata.message_id == asked), 0)

    def _restored(self, reply: Message, pending: Pending) -> Message | None:
        """The reply as the app made it, or None if the node has lost its state."""
        if reply.has_content() and ANSWER not in reply.content:
            self._warn_once(f"a node's messages were not compressed. {WRAP_HINT}")
        elif reply.has_content():
            try:
                head = head_of(reply.content, ANSWER)
                if "lost" in head and "after" in pending.sent.content[ORDER]:
                    return None
                if not self._codec.decode(pending, head, reply.content) and pending.trains:
                    self._warn_once(_NO_UPDATE)
            except (BeerError, KeyError, TypeError, ValueError) as error:
                reason = f"BEER cannot read its reply: {error}"
                return Message(Error(0, reason), reply_to=pending.original)
        if pending.sent.metadata is pending.original.metadata:
            return reply
        body: Any = reply.content if reply.has_content() else reply.error
        return Message(body, reply_to=pending.original)


def _serial(message: Message, key: str) -> int:
    head = message.content.config_records.get(key) if message.has_content() else None
    return serial if head and isinstance(serial := head.get("serial"), int) else 0
