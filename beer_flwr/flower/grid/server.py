"""BeerGrid: Flower's Grid, with the models in its messages compressed in both directions."""

import copy
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from logging import WARNING
from typing import Any

from flwr.app import Error, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from beer_flwr.core.compressors import LOWRANK
from beer_flwr.errors import BeerError
from beer_flwr.fleet.config import validate
from beer_flwr.flower.grid.coding import ANSWER, ORDER, head_of
from beer_flwr.flower.grid.server_codec import USUAL_KEY, SentModel, ServerCodec
from beer_flwr.flower.grid.shares import SMALL_MODEL
from beer_flwr.flower.internals import encoded_size
from beer_flwr.flower.proxy import GridProxy
from beer_flwr.flower.traffic import ByteCounts, MessagePhase

_PHASES: dict[str, MessagePhase] = {
    MessageType.TRAIN: "training",
    MessageType.EVALUATE: "evaluation",
}
_NO_UPDATE = (
    "messages were not compressed, since their replies hold no update of a model of more than "
    f"{SMALL_MODEL:,} floats. That is so with trees and with secure aggregation. Of several large "
    f"ArrayRecords in a message, the model must be the one named {USUAL_KEY!r}."
)
WRAP_HINT = "Is the ClientApp wrapped, as in `app = beer_flwr.flower.wrap(app)`?"


def phase_of(message: Message) -> MessagePhase:
    return _PHASES.get(message.metadata.message_type.partition(".")[0], "other")


@dataclass(frozen=True)
class Pending:
    """A strategy's message that awaits its reply. `model` is None unless `sent` is compressed."""

    original: Message
    sent: Message
    model: SentModel | None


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
        # Of several in a row, as under `beer simulate`, only the one next to the nodes compresses.
        self.innermost: BeerGrid = grid.innermost if isinstance(grid, BeerGrid) else self
        self._is_idle = name == "none" or self.innermost is not self
        self._codec = ServerCodec(None if name == LOWRANK else name)
        self._lock = threading.RLock()  # a `server_fn` sends each message from its own thread
        self._pushed: dict[str, Pending] = {}  # by the ids under which they were sent
        self._resent: dict[str, str] = {}  # from a message's id to that of its second try
        self._seen: set[int] = set()  # nodes that have been sent a model
        self._label: object = None  # of the round
        self._listed = self._trained = 0
        self._every = 1.0  # once in how many rounds a node trains
        self._warn_once = cache(lambda text: log(WARNING, "BEER: %s", text))

    def summary(self) -> str:
        """A node's bytes so far, beside those of the same messages without BEER."""
        return self.innermost.traffic.of_a_node(len(self.innermost.nodes) or 1).text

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
            received = self.inner.send_and_receive([each.sent for each in waiting], *args, **kwargs)
            answered, waiting = self._decode(list(received), _by_id(waiting))
            replies += answered
        return replies

    def push_messages(self, messages: Iterable[Message], *args: Any, **kwargs: Any) -> list[str]:
        return self._push(self._encode(list(messages)), *args, **kwargs)

    def pull_messages(
        self, message_ids: Iterable[str] | None = None, *args: Any, **kwargs: Any
    ) -> list[Message]:
        if message_ids is not None:
            args = [self._resent.get(each, each) for each in message_ids], *args
        replies, again = self._decode(list(self.inner.pull_messages(*args, **kwargs)), self._pushed)
        for pending in again:
            self._push([pending])
            self._resent[pending.original.metadata.message_id] = pending.sent.metadata.message_id
        return replies

    def _push(self, waiting: list[Pending], *args: Any, **kwargs: Any) -> list[str]:
        ids = list(self.inner.push_messages([each.sent for each in waiting], *args, **kwargs))
        self._pushed.update(_by_id(waiting))
        return ids

    def _encode(self, messages: list[Message]) -> list[Pending]:
        with self._lock:
            if training := [each for each in messages if phase_of(each) == "training"]:
                self._count_round(training)
            self.traffic.plain_downloaded += sum(map(encoded_size, messages))
            # A copy has the same metadata, to which the inner Grid adds the message's id.
            return [self._compress(message, copy.copy(message)) for message in messages]

    def _encode_again(self, message: Message) -> Pending:
        """The message with the whole model, for a node that has lost its state, as by a restart."""
        old = message.metadata
        self._codec.nodes.pop(old.dst_node_id, None)
        arguments = message.content, old.dst_node_id, old.message_type
        return self._compress(message, Message(*arguments, group_id=old.group_id, ttl=old.ttl))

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

    def _compress(self, original: Message, sent: Message) -> Pending:
        """Compresses the model in `sent`, which is a copy of `original`, and counts the bytes."""
        phase, node, model = phase_of(sent), sent.metadata.dst_node_id, None
        self.nodes.add(node)
        if not self._is_idle and phase != "other":
            sent.content, trains = RecordDict(dict(sent.content)), phase == "training"
            if model := self._codec.encode(sent.content, node, self.round, self._every, trains):
                phase = phase if node in self._seen else "joining"
                self._seen.add(node)
            elif trains:
                self._warn_once(_NO_UPDATE)
        self.traffic.downloaded[phase] += encoded_size(sent)
        return Pending(original, sent, model)

    def _decode(
        self, received: list[Message], waiting: dict[str, Pending]
    ) -> tuple[list[Message], list[Pending]]:
        """The replies as the nodes made them, and the messages that must be sent again.

        It takes the messages that are answered out of `waiting`.
        """
        replies, again = [], []
        with self._lock:
            for reply in received:
                self.traffic.uploaded[phase_of(reply)] += encoded_size(reply)
                pending = waiting.pop(reply.metadata.reply_to_message_id, None)
                if restored := self._restore(reply, pending) if pending else reply:
                    self.traffic.plain_uploaded += encoded_size(restored)
                    replies.append(restored)
                elif pending:
                    again.append(self._encode_again(pending.original))
        return replies, again

    def _restore(self, reply: Message, pending: Pending) -> Message | None:
        """The reply as the app made it, or None if the node has lost its state."""
        model, node = pending.model, pending.sent.metadata.dst_node_id
        if model and reply.has_content() and ANSWER not in reply.content:
            self._warn_once(f"a node's messages were not compressed. {WRAP_HINT}")
        elif model and reply.has_content():
            try:
                head = head_of(reply.content, ANSWER)
                if "lost" in head and "after" in pending.sent.content[ORDER]:
                    return None
                self._codec.decode(reply.content, node, model, head)
            except (BeerError, KeyError, TypeError, ValueError) as error:
                reason = f"BEER cannot read its reply: {error}"
                return Message(Error(0, reason), reply_to=pending.original)
            if model.trains and "update" not in head:
                self._warn_once(_NO_UPDATE)
        if pending.sent.metadata is pending.original.metadata:
            return reply
        body: Any = reply.content if reply.has_content() else reply.error
        return Message(body, reply_to=pending.original)


def _by_id(waiting: list[Pending]) -> dict[str, Pending]:
    """Messages that have been sent, by the ids that their replies name."""
    return {each.sent.metadata.message_id: each for each in waiting}
