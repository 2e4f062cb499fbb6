"""Flower's Grid in one process, with faults on demand. Messages and state travel encoded."""

import copy
from dataclasses import dataclass
from itertools import count

from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.common.serde import (
    context_from_proto,
    context_to_proto,
    message_from_proto,
    message_to_proto,
)
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from beer_flwr.flower import BeerStrategy
from beer_flwr.flower.graph.messages import HEAD, Instruction
from tests.flower import toy

# The toy's targets are noise of full rank, of which a small share would take many rounds to send.
MESH = {"topology": "complete", "compressor": "lowrank:80%"}
RING = {"topology": "ring"}


@dataclass
class Call:
    node: int
    partition: int | None
    message: Message
    order: object = None
    arrays: object = None
    round: int | None = None
    reply: Message | None = None

    def is_step(self, round_, partition=None):
        is_round = self.message.metadata.message_type == "train" and self.round == round_
        return is_round and partition in (None, self.partition)


class FaultyGrid:
    """`meddle(call, deliver)` stands between the strategy and each node, and returns the reply."""

    def __init__(self, app, nodes, run_config=None, meddle=None):
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        self.app, self.run_config, self.size = app, run_config or {}, nodes
        self.meddle = meddle or (lambda call, deliver: deliver(call))
        self.contexts, self.calls, self._replies = {}, [], {}
        self.run = Run.create_empty(1)
        self._ids = count(1)
        for partition in range(nodes):
            self.connect(partition)

    def connect(self, partition, node=None):
        node = node or 1000 + next(self._ids) * 7919 % 10007  # unrelated to the partition
        config = {} if partition is None else {"partition-id": partition}
        config["num-partitions"] = self.size
        self.contexts[node] = Context(1, node, config, RecordDict(), self.run_config)
        return node

    def node_of(self, partition):
        return next(node for node in self.contexts if self._partition(node) == partition)

    def kill(self, partition):
        del self.contexts[self.node_of(partition)]

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(next(self._ids))
            node = message.metadata.dst_node_id
            call = Call(node, self._partition(node), message)
            if HEAD in message.content:
                call.order, call.arrays, _ = Instruction.read(message.content)
            call.round = message.content.get("config", {}).get("server-round")
            self.calls.append(call)
            if reply := self.meddle(call, self.deliver):
                call.reply = copy.deepcopy(reply)  # the strategy changes a reply's content
                replies.append(reply)
        return replies

    def push_messages(self, messages):
        messages = list(messages)
        self._replies |= {
            r.metadata.reply_to_message_id: r for r in self.send_and_receive(messages)
        }
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def deliver(self, call):
        if call.node not in self.contexts:
            reply = Message(Error(0, "Node Unavailable"), reply_to=call.message)
            reply.metadata.__dict__["_src_node_id"] = 1  # as the SuperLink sends it
            return reply
        context = context_from_proto(context_to_proto(self.contexts[call.node]))
        self.contexts[call.node] = context
        try:
            return _encoded(self.app(_encoded(call.message), context))
        except Exception as error:
            return Message(Error(0, repr(error)), reply_to=call.message)

    def heard(self, round_):
        """For each partition that was told to take this round, the positions of those it hears."""
        steps = {call.partition: call.order for call in self.calls if call.is_step(round_)}
        return {p: {int(name.split(".")[1]) for name in order.links} for p, order in steps.items()}

    def _partition(self, node):
        return (
            self.contexts[node].node_config.get("partition-id") if node in self.contexts else None
        )


def _encoded(message):
    return message_from_proto(message_to_proto(message))


def train(grid, rounds, **settings):
    return BeerStrategy(**settings).start(grid, ArrayRecord(toy.initial()), rounds)
