"""A Grid whose nodes are functions in this process."""

import copy
import threading
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from beer_flwr.flower import internals
from beer_flwr.flower.internals import RUN_ID, SUPERLINK_NODE_ID, Run


def node_id(index: int) -> int:
    return SUPERLINK_NODE_ID + 1 + index


class LocalGrid(Grid):
    """Hands each message to `deliver`, which returns its reply.

    `on_use` is called whenever the ServerApp lists the nodes or sends them messages.
    """

    run: Run = Run.create_empty(RUN_ID)

    def __init__(
        self,
        nodes: int,
        deliver: Callable[[Message], Message],
        on_use: Callable[[], None] = lambda: None,
    ) -> None:
        self._nodes, self._deliver, self._on_use = nodes, deliver, on_use
        self._serials = count(1)
        self._replies: dict[str, Message] = {}
        self._lock = threading.Lock()
        internals.act_as_server()

    def set_run(self, run: Run) -> None:
        self.run = run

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
        self._on_use()
        return [node_id(index) for index in range(self._nodes)]

    def push_messages(self, messages: Iterable[Message], **_: Any) -> list[str]:
        self._on_use()
        identifiers = []
        for message in messages:
            with self._lock:
                identifiers.append(identifier := f"{next(self._serials):08}")
                internals.name_message(message, identifier)
                # As over a network, neither side sees what the other does to a message.
                self._replies[identifier] = copy.deepcopy(self._deliver(copy.deepcopy(message)))
        return identifiers

    def pull_messages(self, message_ids: Iterable[str] | None = None, **_: Any) -> list[Message]:
        wanted = [*(self._replies if message_ids is None else message_ids)]
        return [self._replies.pop(each) for each in wanted if each in self._replies]

    def send_and_receive(self, messages: Iterable[Message], **_: Any) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))
