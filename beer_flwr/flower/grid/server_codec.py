"""The server's end of a BeerGrid: what each node holds, and the messages to and from it."""

import copy
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import psutil
from flwr.app import ArrayRecord, RecordDict

from beer_flwr.core.compressors import LOWRANK
from beer_flwr.core.layout import Array, Vector
from beer_flwr.flower.grid import coding, shares
from beer_flwr.flower.grid.coding import ORDER, SharedState, SplitRecord, VectorCodec

_MEMORY = psutil.virtual_memory().total
_NEARLY_ALL = 0.9
USUAL_KEY = "arrays"  # under which Flower's strategies send the model


@dataclass
class NodeCopy(SharedState):
    """The server's copy of a node's state.

    Nodes with the same history share its vectors, so those are replaced and never changed.
    """

    target: Vector  # the strategy's model that `model` follows
    round: int  # in which the node got that
    step: tuple[bytes, str] = b"", ""  # the last one that it was sent, with its compressor
    course: float = 0  # `shares.course` when that step was made


@dataclass(frozen=True)
class SentModel:
    """A model that a message has taken to a node, and that `node`'s state once it has answered."""

    model: SplitRecord
    node: NodeCopy
    round: int
    trains: bool


@dataclass
class GlobalModel:
    """A model that the strategy has sent, and the steps to it, by the id of their start."""

    record: ArrayRecord
    floats: SplitRecord
    steps: dict[int, tuple[NodeCopy, NodeCopy]] = field(default_factory=dict)


class ServerCodec:
    """Compresses the strategy's messages, and restores the nodes' replies.

    `compressor` is that of the replies, or None to choose one for each.
    """

    def __init__(self, compressor: str | None) -> None:
        self.nodes: dict[int, NodeCopy] = {}  # the one that has answered last comes last
        # Only an app that answers with an update can be trained on a model that lags behind.
        self._gets_updates, self._updated_in = False, 0
        self._compressor = compressor
        self._serials = count(1)
        self._global: GlobalModel | None = None
        self._integers: set[str] = set()  # the names of such arrays

    def encode(
        self, content: RecordDict, node_id: int, round_: int, every: float, trains: bool
    ) -> SentModel | None:
        """Compresses the model in a message's content, in place. None if there is no such model.

        `every` says once in how many rounds a node trains, and `trains` whether it does now.
        """
        if (key := _model_key(content)) is None:
            return None
        newest = self._global_model(content.array_records[key])
        if newest.floats.layout.size() <= (0 if self._compressor else shares.SMALL_MODEL):
            return None
        model, node = newest.floats, self.nodes.get(node_id)
        head = content[ORDER] = coding.make_head(serial=next(self._serials), key=key)
        if node and self._gets_updates and node.codec.layout == model.layout:
            head["after"], content[key] = node.serial, model.rest
            if model.outline != node.outline:
                head["outline"] = model.outline
            if node.target is not model.vector:
                node = self._step(node, newest, round_, every)
                head["step"], head["step-compressor"] = node.step
        else:
            head["integers"] = sorted(self._integers)
            whole, codec = model.vector, VectorCodec(model.layout)
            node = NodeCopy(codec, model.outline, whole, np.zeros_like(whole), 0, whole, round_)
        if trains:
            head["compressor"] = self._compressor or LOWRANK
            head["held-back"] = shares.of_an_update(round_, every, node.course)
        return SentModel(model, node, round_, trains)

    def decode(self, content: RecordDict, node_id: int, sent: SentModel, head: Any) -> None:
        """Puts the model that `head` stands for back into the content of a node's reply."""
        node = replace(sent.node, serial=head["serial"])
        if sent.trains and "update" in head:
            key, news = head["key"], node.codec.decode(head["update"], str(head["compressor"]))
            moves = node.codec.layout.views(np.float32(head["scale"]) * (node.estimate + news))
            node.estimate = node.estimate + coding.BETA * news
            arrays = {name: array - moves[name] for name, array in sent.model.arrays.items()}
            outline = head.get("outline") or node.outline
            content[key] = coding.joined(outline, arrays, content.array_records[key])
            self._updated_in = sent.round
        if sent.trains:
            self._gets_updates = self._updated_in >= sent.round
        self.nodes.pop(node_id, None)
        self.nodes[node_id] = node
        # A node that is forgotten gets the whole model again.
        if 3 * node.model.nbytes * len(self.nodes) > _MEMORY / 2:
            del self.nodes[next(iter(self.nodes))]

    def _global_model(self, record: ArrayRecord) -> GlobalModel:
        last = self._global
        if not last or [*last.record.items()] != [*record.items()]:
            own = ArrayRecord({name: copy.copy(array) for name, array in record.items()})
            last = self._global = GlobalModel(own, SplitRecord.of(own, self._is_float))
        return last

    def _is_float(self, name: str, array: Array) -> bool:
        """Whether an array has always held floats. FedAvg turns one of integers into floats."""
        if array.dtype.kind != "f":
            self._integers.add(name)
        return name not in self._integers

    def _step(self, node: NodeCopy, newest: GlobalModel, round_: int, every: float) -> NodeCopy:
        """The node after one step to the newest model, however many it has missed."""
        if id(node.model) not in newest.steps:
            moved = self._compress_step(
                node, newest.floats, round_, max(every, round_ - node.round)
            )
            # The old copy is kept too, so that its model's id stays its own.
            newest.steps[id(node.model)] = node, moved
        _, moved = newest.steps[id(node.model)]
        return replace(moved, outline=node.outline, round=round_, estimate=node.estimate)

    def _compress_step(
        self, node: NodeCopy, target: SplitRecord, round_: int, every: float
    ) -> NodeCopy:
        """The node after a newly compressed step towards `target`."""
        layout, fresh, step = target.layout, node.target - target.vector, node.model - target.vector
        course = shares.course(fresh, node.codec.decode(*node.step)) if node.step[0] else 0
        compressor = shares.lowrank_for(layout, fresh, shares.of_a_step(round_, every, course))
        if self._compressor and self._compressor.startswith(LOWRANK):
            compressor = max(
                compressor, self._compressor, key=lambda name: coding.codec_of(name, layout).alpha
            )
        # These may be variances, which a reply keeps positive only if the node has them right.
        exact = {
            name
            for name, move in layout.views(step).items()
            if move.any() and target.arrays[name].min() >= 0
        }
        codec = copy.deepcopy(node.codec)
        codec.observe(node.model, fresh)
        payload = codec.encode(step, compressor, exact)
        return replace(
            node,
            codec=codec,
            model=node.model - codec.decode(payload, compressor),
            target=target.vector,
            step=(payload, compressor),
            course=course,
        )


def _model_key(content: RecordDict) -> str | None:
    """The key of the record with nearly all of a message's array bytes, or else the usual key.

    Another large record, such as SCAFFOLD's control variate, would be harmed by a model's lag.
    """
    sizes = {key: record.count_bytes() for key, record in content.array_records.items()}
    keys = [key for key in sizes if sizes[key] > _NEARLY_ALL * sum(sizes.values())]
    return next((key for key in [*keys, USUAL_KEY] if key in sizes), None)
