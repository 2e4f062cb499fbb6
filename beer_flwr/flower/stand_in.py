"""The Grid that a ServerApp gets over relays, where no message of its own reaches a node."""

from collections.abc import Callable, Iterable
from itertools import count

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from beer_flwr.flower import internals
from beer_flwr.flower.internals import SUPERLINK_NODE_ID, Run

RUN_ID = 1


def node_id(index: int) -> int:
    return SUPERLINK_NODE_ID + 1 + index


class StandInGrid(Grid):
    """It lists the fleet's nodes. `answer` gives the replies to a batch of messages."""

    def __init__(self, nodes: int, answer: Callable[[list[Message]], list[Message]]) -> None:
        self.nodes = nodes
        self._answer = answer
        self._run = Run.create_empty(RUN_ID)
        self._serials = count(1)
        self._replies: dict[str, Message] = {}
        internals.act_as_server(RUN_ID)

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return [node_id(index) for index in range(self.nodes)]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self._answer(sent) if (sent := list(messages)) else []

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        sent = list(messages)
        replies = {reply.metadata.src_node_id: reply for reply in self.send_and_receive(sent)}
        for message in sent:
            internals.name_message(message, str(next(self._serials)))
            if reply := replies.get(message.metadata.dst_node_id):
                self._replies[message.metadata.message_id] = reply
        return [message.metadata.message_id for message in sent]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(each) for each in message_ids if each in self._replies]
