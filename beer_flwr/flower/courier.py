"""Getting an answer from each node through Flower's Grid, and counting the bytes that it takes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from logging import WARNING
from typing import Literal

from flwr.app import Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from beer_flwr.errors import PayloadError
from beer_flwr.flower import internals, messages
from beer_flwr.flower.messages import Answer, Body

Phase = Literal["joining", "training", "evaluation", "closing"]


@dataclass
class Traffic:
    """Bytes of encoded message content by phase, summed over the nodes, as the nodes see it."""

    uploaded: Counter[Phase] = field(default_factory=Counter)
    downloaded: Counter[Phase] = field(default_factory=Counter)


@dataclass(frozen=True)
class Reply:
    answer: Answer
    body: Body
    message: Message


@dataclass(frozen=True)
class Failure:
    kind: str
    reason: str


class Courier:
    def __init__(self, grid: Grid, timeout: float | None, retries: int, traffic: Traffic) -> None:
        self._grid = grid
        self._timeout = timeout
        self._retries = retries
        self._traffic = traffic

    def connected(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def ask(
        self, phase: Phase, orders: Mapping[int, tuple[str, RecordDict]], *, once: bool = False
    ) -> dict[int, Reply | Failure]:
        """`orders` has a message type and content for each node.

        An order that meets silence or an exception is sent again while its node is connected.
        """
        outcomes: dict[int, Reply | Failure] = {}
        waiting = dict(orders)
        for left in reversed(range(1 if once else 1 + self._retries)):
            if not waiting:
                break
            outcomes |= self._send(phase, waiting)
            missing = {
                node: outcome
                for node in waiting
                if isinstance(outcome := outcomes[node], Failure) and outcome.kind == "missing"
            }
            again = missing.keys() & self.connected() if missing and left else set()
            waiting = {node: orders[node] for node in missing if node in again}
            for node in waiting:
                log(WARNING, "BEER: asking node %d again: %s", node, missing[node].reason)
        return outcomes

    def _send(
        self, phase: Phase, orders: Mapping[int, tuple[str, RecordDict]]
    ) -> dict[int, Reply | Failure]:
        sent = [Message(content, node, kind) for node, (kind, content) in orders.items()]
        self._traffic.downloaded[phase] += sum(_size(message) for message in sent)
        silence = Failure("missing", f"it did not reply within {self._timeout} seconds")
        outcomes: dict[int, Reply | Failure] = dict.fromkeys(orders, silence)
        for reply in self._grid.send_and_receive(sent, timeout=self._timeout):
            # The SuperLink replies in the place of a node that has gone.
            asked = {message.metadata.message_id: message.metadata.dst_node_id for message in sent}
            node = reply.metadata.src_node_id
            node = node if node in orders else asked.get(reply.metadata.reply_to_message_id, node)
            if node in orders:
                self._traffic.uploaded[phase] += _size(reply)
                outcomes[node] = _outcome(reply)
        return outcomes


def _size(message: Message) -> int:
    return internals.encoded_size(message.content) if message.has_content() else 0


def _outcome(reply: Message) -> Reply | Failure:
    if reply.has_error():
        return Failure("missing", str(reply.error.reason))
    try:
        answer, body = messages.read_answer(reply.content)
    except PayloadError as error:
        return Failure("unusable", f"it sent {error}")
    return Failure(answer.failure, answer.reason) if answer.failure else Reply(answer, body, reply)
