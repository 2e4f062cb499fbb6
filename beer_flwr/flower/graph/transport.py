"""Getting a response from each node through Flower's Grid."""

from collections.abc import Mapping
from logging import WARNING

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from beer_flwr.errors import PayloadError
from beer_flwr.flower.graph.messages import Response
from beer_flwr.flower.internals import encoded_size
from beer_flwr.flower.traffic import ByteCounts, Phase

Contents = Mapping[int, tuple[str, RecordDict]]
"""A message type and content for each node."""

Outcome = tuple[Response, ArrayRecord, Message]
"""A node's response, our arrays, and a reply that has only the app's own records."""


class Transport:
    """Sends the hub's instructions, repeats them up to `retries` times, and counts the bytes."""

    def __init__(self, grid: Grid, retries: int) -> None:
        self.grid, self.retries, self.traffic = grid, retries, ByteCounts()
        self.timeout: float | None = None

    def ask(self, phase: Phase, contents: Contents) -> dict[int, Outcome]:
        """A connected node that is silent or raises is asked again, except to evaluate."""
        outcomes = self._ask_once(phase, contents)
        for _ in range(0 if phase == "evaluation" else self.retries):
            missing = {node for node in outcomes if outcomes[node][0].failure == "missing"}
            for node in (again := missing and missing & set(self.grid.get_node_ids())):
                log(WARNING, "BEER: asking node %d again: %s", node, outcomes[node][0].reason)
            outcomes |= self._ask_once(phase, {node: contents[node] for node in again})
        return outcomes

    def _ask_once(self, phase: Phase, contents: Contents) -> dict[int, Outcome]:
        sent = {node: Message(content, node, kind) for node, (kind, content) in contents.items()}
        self.traffic.downloaded[phase] += sum(map(encoded_size, sent.values()))
        replies = (
            [*self.grid.send_and_receive([*sent.values()], timeout=self.timeout)] if sent else []
        )
        self.traffic.uploaded[phase] += sum(map(encoded_size, replies))
        silence = Response(failure="missing", reason=f"no reply within {self.timeout} seconds")
        outcomes = {node: (silence, ArrayRecord(), message) for node, message in sent.items()}
        # The SuperLink replies in the place of a node that has gone.
        by_id = {m.metadata.message_id: node for node, m in sent.items() if m.metadata.message_id}
        for reply in replies:
            node = by_id.get(reply.metadata.reply_to_message_id, reply.metadata.src_node_id)
            if node in sent:
                outcomes[node] = _outcome(reply)
        return outcomes


def _outcome(reply: Message) -> Outcome:
    if reply.has_error():
        return Response(failure="missing", reason=str(reply.error.reason)), ArrayRecord(), reply
    try:
        response, arrays, reply.content = Response.read(reply.content)
    except PayloadError as error:
        return Response(failure="unusable", reason=f"it sent {error}"), ArrayRecord(), reply
    return response, arrays, reply
