"""Getting a response from each node through Flower's Grid."""

from collections.abc import Mapping
from logging import WARNING
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from beer_flwr.errors import PayloadError
from beer_flwr.flower.graph.messages import Response
from beer_flwr.flower.internals import encoded_size
from beer_flwr.flower.traffic import ByteCounts, MessagePhase

Contents = Mapping[int, tuple[str, RecordDict]]
"""A message type and content for each node."""

NodeAnswer = tuple[Response, ArrayRecord, Message]
"""A node's response, our arrays, and unless it has failed, a reply with the app's records alone."""


class Transport:
    """Sends the hub's instructions, repeats them up to `retries` times, and counts the bytes."""

    def __init__(self, grid: Grid, retries: int) -> None:
        self._grid, self._retries, self.traffic = grid, retries, ByteCounts()
        self.timeout: float | None = None

    def connected(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def ask(self, phase: MessagePhase, contents: Contents) -> dict[int, NodeAnswer]:
        """Each node's answer. One that is silent or raises is asked again, except to evaluate."""
        answers = self._ask_once(phase, contents)
        for _ in range(0 if phase == "evaluation" else self._retries):
            missing = {node for node in answers if answers[node][0].failure == "missing"}
            for node in (again := missing and missing & self.connected()):
                log(WARNING, "BEER: asking node %d again: %s", node, answers[node][0].reason)
            answers |= self._ask_once(phase, {node: contents[node] for node in again})
        return answers

    def _ask_once(self, phase: MessagePhase, contents: Contents) -> dict[int, NodeAnswer]:
        sent = [Message(content, node, kind) for node, (kind, content) in contents.items()]
        self.traffic.downloaded[phase] += sum(map(encoded_size, sent))
        replies = [*self._grid.send_and_receive(sent, timeout=self.timeout)] if sent else []
        self.traffic.uploaded[phase] += sum(map(encoded_size, replies))
        # A reply's sender tells nothing: the SuperLink replies in the place of a node that is gone.
        by_id = {reply.metadata.reply_to_message_id: reply for reply in replies}
        return {m.metadata.dst_node_id: self._read(by_id.get(m.metadata.message_id)) for m in sent}

    def _read(self, reply: Any) -> NodeAnswer:
        if reply is None or reply.has_error():
            reason = reply.error.reason if reply else f"no reply within {self.timeout} seconds"
            return Response(failure="missing", reason=str(reason)), ArrayRecord(), reply
        try:
            response, arrays, reply.content = Response.read(reply.content)
        except PayloadError as error:
            return Response(failure="unusable", reason=f"it sent {error}"), ArrayRecord(), reply
        return response, arrays, reply
