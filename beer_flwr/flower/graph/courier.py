"""Getting an answer from each node through Flower's Grid."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from logging import WARNING

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from beer_flwr.errors import PayloadError
from beer_flwr.flower.graph.messages import Answer
from beer_flwr.flower.internals import encoded_size
from beer_flwr.flower.traffic import Phase, Traffic

Orders = Mapping[int, tuple[str, RecordDict]]
"""A message type and content for each node."""

Outcome = tuple[Answer, ArrayRecord, Message]
"""A node's answer, our arrays, and a reply that has the app's own records."""


@dataclass
class Courier:
    grid: Grid
    retries: int
    traffic: Traffic = field(default_factory=Traffic)
    timeout: float | None = None

    def ask(self, phase: Phase, orders: Orders, retries: int | None = None) -> dict[int, Outcome]:
        """An order that meets silence or an exception is sent again while its node is connected."""
        sent = {node: Message(content, node, kind) for node, (kind, content) in orders.items()}
        self.traffic.downloaded[phase] += sum(map(encoded_size, sent.values()))
        silence = Answer(
            failure="missing", reason=f"it did not reply within {self.timeout} seconds"
        )
        outcomes = {node: (silence, ArrayRecord(), message) for node, message in sent.items()}
        for reply in (
            self.grid.send_and_receive([*sent.values()], timeout=self.timeout) if sent else ()
        ):
            self.traffic.uploaded[phase] += encoded_size(reply)
            # The SuperLink replies in the place of a node that has gone.
            asked = reply.metadata.reply_to_message_id
            by_id = (node for node in sent if asked and sent[node].metadata.message_id == asked)
            if (node := next(by_id, reply.metadata.src_node_id)) in sent:
                outcomes[node] = _outcome(reply)
        left = self.retries if retries is None else retries
        missing = {node for node in outcomes if left and outcomes[node][0].failure == "missing"}
        for node in (again := missing and missing & set(self.grid.get_node_ids())):
            log(WARNING, "BEER: asking node %d again: %s", node, outcomes[node][0].reason)
        return outcomes | (
            self.ask(phase, {n: orders[n] for n in again}, left - 1) if again else {}
        )


def _outcome(reply: Message) -> Outcome:
    if reply.has_error():
        return Answer(failure="missing", reason=str(reply.error.reason)), ArrayRecord(), reply
    try:
        answer, arrays, reply.content = Answer.read(reply.content)
    except PayloadError as error:
        answer, arrays = Answer(failure="unusable", reason=f"it sent {error}"), ArrayRecord()
    return answer, arrays, reply
