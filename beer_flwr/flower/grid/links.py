"""The server's end of a BeerGrid: what each node holds, and the messages to and from it."""

import copy
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import psutil
from flwr.app import ArrayRecord, Message, RecordDict

from beer_flwr.core.compressors import LOWRANK
from beer_flwr.core.layout import Array, Vector
from beer_flwr.flower.grid import coding, shares
from beer_flwr.flower.grid.coding import ORDER, Coder, Floats, Outline


@dataclass(frozen=True)
class Link:
    """The server's copy of a node's state. Nodes with the same history share its vectors."""

    serial: int  # of the order that brought the node there
    coder: Coder
    outline: Outline  # of the last model that it got whole
    model: Vector
    target: Vector  # the strategy's model that `model` follows
    round: int  # in which it got that
    estimate: Vector
    step: tuple[bytes, str] = b"", ""  # the last, with its compressor
    course: float = 0  # of the model, before that step


@dataclass(frozen=True)
class Order:
    """A message under way, and the `link` that holds once the node has answered it."""

    original: Message
    sent: Message
    model: Floats
    link: Link
    round: int
    trains: bool


@dataclass
class Version:
    """A model that the strategy has sent, and the steps that lead to it."""

    record: ArrayRecord
    floats: Floats
    steps: dict[int, tuple[Link, Link]] = field(default_factory=dict)


class Links:
    """`compressor` is that of the replies, or None to choose it."""

    def __init__(self, compressor: str | None) -> None:
        self.nodes: dict[int, Link] = {}  # the one that has answered last comes last
        # Only an app that answers with an update can be trained on a model that lags behind.
        self._gets_updates, self._updated_in = False, 0
        self._compressor = compressor
        self._serials = count(1)
        self._version: Version | None = None
        self._integers: set[str] = set()  # the names of such arrays

    def order(
        self, message: Message, original: Message, round_: int, every: float, trains: bool
    ) -> Order | None:
        """None if the message has no model to compress.

        `every` says once in how many rounds a node trains, and `trains` whether it does now.
        """
        records = message.content.array_records
        key = max(records, key=lambda key: records[key].count_bytes(), default=None)
        if key is None:
            return None
        version = self._version_of(records[key])
        if version.floats.layout.size() <= (0 if self._compressor else shares.SMALL_MODEL):
            return None
        model, link = version.floats, self.nodes.get(message.metadata.dst_node_id)
        content = RecordDict(dict(message.content))
        head = content[ORDER] = coding.make_head(serial=(serial := next(self._serials)), key=key)
        if link and self._gets_updates and link.coder.layout == model.layout:
            head["after"], content[key] = link.serial, model.rest
            if model.outline != link.outline:
                head["outline"] = model.outline
            if link.target is not model.vector:
                link = self._step(link, version, round_, every)
                head["step"], head["step-compressor"] = link.step
        else:
            head["integers"] = sorted(self._integers)
            whole = model.outline, model.vector, model.vector, round_
            link = Link(0, Coder(model.layout), *whole, np.zeros_like(model.vector))
        if trains:
            head["compressor"] = self._compressor or LOWRANK
            head["held-back"] = shares.of_an_update(round_, every, link.course)
        sent = copy.copy(message)  # with the same metadata, to which the Grid adds an id
        sent.content = content
        return Order(original, sent, model, replace(link, serial=serial), round_, trains)

    def settle(self, order: Order, head: Any, content: RecordDict) -> bool:
        """Puts the node's model back into its reply. Returns whether that was compressed."""
        link, compressed = order.link, "update" in head
        if compressed and order.trains:
            payload, scale, key, outline = map(head.get, ("update", "scale", "key", "outline"))
            news = link.coder.decode(payload, str(head["compressor"]))
            moves = link.coder.layout.views(np.float32(scale) * (link.estimate + news))
            link = replace(link, estimate=link.estimate + coding.BETA * news)
            arrays = {name: array - moves[name] for name, array in order.model.arrays.items()}
            content[key] = coding.joined(
                outline or link.outline, arrays, content.array_records[key]
            )
            self._updated_in = order.round
        if order.trains:
            self._gets_updates = self._updated_in >= order.round
        self.nodes.pop(node := order.sent.metadata.dst_node_id, None)
        self.nodes[node] = link
        # A node that is forgotten gets the whole model again.
        if 3 * link.model.nbytes * len(self.nodes) > psutil.virtual_memory().total / 2:
            del self.nodes[next(iter(self.nodes))]
        return compressed

    def _version_of(self, record: ArrayRecord) -> Version:
        last = self._version
        if not last or [*last.record.items()] != [*record.items()]:
            own = ArrayRecord({name: copy.copy(array) for name, array in record.items()})
            last = self._version = Version(own, Floats.of(own, self._is_float))
        return last

    def _is_float(self, name: str, array: Array) -> bool:
        """FedAvg turns integers into floats, which must still travel as they are."""
        if array.dtype.kind != "f":
            self._integers.add(name)
        return name not in self._integers

    def _step(self, link: Link, version: Version, round_: int, every: float) -> Link:
        """One step from whatever the node holds, however many models it has missed."""
        if id(link.model) not in version.steps:
            every = max(every, round_ - link.round)
            # The old link is kept too, so that its model's id stays its own.
            version.steps[id(link.model)] = link, self._encode(link, version.floats, round_, every)
        _, moved = version.steps[id(link.model)]
        return replace(moved, outline=link.outline, round=round_, estimate=link.estimate)

    def _encode(self, link: Link, target: Floats, round_: int, every: float) -> Link:
        layout, fresh, step = target.layout, link.target - target.vector, link.model - target.vector
        course = shares.course(fresh, link.coder.decode(*link.step)) if link.step[0] else 0
        compressor = shares.lowrank_for(layout, fresh, shares.of_a_step(round_, every, course))
        if self._compressor and self._compressor.startswith(LOWRANK):
            compressor = max(
                compressor, self._compressor, key=lambda name: coding.codec(name, layout).alpha
            )
        # These may be variances, which a reply keeps positive only if the node has them right.
        moving = (name for name, move in layout.views(step).items() if move.any())
        exact = {name for name in moving if target.arrays[name].min() >= 0}
        coder = copy.deepcopy(link.coder)
        coder.observe(link.model, fresh)
        payload = coder.encode(step, compressor, exact)
        model = link.model - coder.decode(payload, compressor)
        return replace(
            link,
            coder=coder,
            model=model,
            target=target.vector,
            step=(payload, compressor),
            course=course,
        )
