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
from beer_flwr.flower.grid import coding
from beer_flwr.flower.grid.coding import ORDER, Coder, Floats, Outline

# The shares of an update's energy, and of a step's, that may wait for the next round.
_HELD_BACK_UP, _HELD_BACK_DOWN = 0.5, 0.3
_LEAST_HELD_BACK = 0.005
_SETTLED = 20  # the round from which that much may wait


@dataclass(frozen=True)
class Link:
    """The server's copy of a node's state. Nodes with the same history share its vectors."""

    serial: int  # of the order that brought the node there
    coder: Coder
    outline: Outline  # of the last model that it got whole
    model: Vector
    version: int  # of the strategy's model that `model` follows
    round: int  # in which it got that
    estimate: Vector


@dataclass(frozen=True)
class Order:
    """A message under way, and the `link` that holds once the node has answered it."""

    original: Message
    sent: Message
    model: Floats
    link: Link
    round: int
    compressor: str | None  # for its reply, if the node is to train


@dataclass
class Version:
    """A model that the strategy has sent, and the steps that lead to it."""

    number: int
    record: ArrayRecord
    floats: Floats
    steps: dict[int, tuple[Link, Link, dict[str, Any]]] = field(default_factory=dict)


def share(held_back: float, round_: int, every: float) -> str:
    """`lowrank`, for a node that takes part once in `every` rounds.

    What it is not sent, or does not send, stays missing for that long, and its steps are longer.
    The run may end in any round, and the shorter it is, the more does a delay cost.
    """
    held_back *= min(1, round_ / _SETTLED) / every**2
    return f"{LOWRANK}:{100 - 100 * max(_LEAST_HELD_BACK, held_back):.1f}%"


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
        self, message: Message, original: Message, round_: int, every: float | None
    ) -> Order | None:
        """None if the message has no model to compress.

        `every` says once in how many rounds a node trains. It is None for an evaluation.
        """
        records = message.content.array_records
        key = max(records, key=lambda key: records[key].count_bytes(), default=None)
        if key is None or not (version := self._version_of(records[key])).floats.arrays:
            return None
        model, link = version.floats, self.nodes.get(message.metadata.dst_node_id)
        content = RecordDict(dict(message.content))
        head = content[ORDER] = coding.make_head(serial=(serial := next(self._serials)), key=key)
        if link and self._gets_updates and link.coder.layout == model.layout:
            head["after"], content[key] = link.serial, model.rest
            if model.outline != link.outline:
                head["outline"] = model.outline
            if link.version != version.number:
                link, step = self._step(link, version, round_)
                head.update(step)
        else:
            head["integers"] = sorted(self._integers)
            whole = model.outline, model.vector, version.number, round_
            link = Link(0, Coder(model.layout), *whole, np.zeros_like(model.vector))
        compressor = None
        if every:
            head["compressor"] = compressor = self._compressor or share(
                _HELD_BACK_UP, round_, every
            )
        sent = copy.copy(message)  # with the same metadata, to which the Grid adds an id
        sent.content = content
        return Order(original, sent, model, replace(link, serial=serial), round_, compressor)

    def settle(self, order: Order, head: Any, content: RecordDict) -> bool:
        """Puts the node's model back into its reply. Returns whether that was compressed."""
        link, compressed = order.link, "update" in head
        if compressed and order.compressor:
            payload, scale, key, outline = map(head.get, ("update", "scale", "key", "outline"))
            news = link.coder.decode(payload, order.compressor)
            moves = link.coder.layout.views(np.float32(scale) * (link.estimate + news))
            link = replace(link, estimate=link.estimate + coding.BETA * news)
            arrays = {name: array + moves[name] for name, array in order.model.arrays.items()}
            content[key] = coding.joined(
                outline or link.outline, arrays, content.array_records[key]
            )
            self._updated_in = order.round
        if order.compressor:
            self._gets_updates = self._updated_in >= order.round
        self.nodes.pop(node := order.sent.metadata.dst_node_id, None)
        self.nodes[node] = link
        # A node that is forgotten gets the whole model again.
        if 2 * link.model.nbytes * len(self.nodes) > psutil.virtual_memory().total / 2:
            del self.nodes[next(iter(self.nodes))]
        return compressed

    def _version_of(self, record: ArrayRecord) -> Version:
        last = self._version
        if not last or [*last.record.items()] != [*record.items()]:
            own = ArrayRecord({name: copy.copy(array) for name, array in record.items()})
            last = self._version = Version(next(self._serials), own, Floats.of(own, self._is_float))
        return last

    def _is_float(self, name: str, array: Array) -> bool:
        """FedAvg turns integers into floats, which must still travel as they are."""
        if array.dtype.kind != "f":
            self._integers.add(name)
        return name not in self._integers

    def _step(self, link: Link, version: Version, round_: int) -> tuple[Link, dict[str, Any]]:
        """One step from whatever the node holds, however many models it has missed."""
        if id(link.model) not in version.steps:
            chosen = self._compressor
            compressor = share(_HELD_BACK_DOWN, round_, max(1, round_ - link.round))
            if chosen and chosen.startswith(LOWRANK):
                compressor = max(compressor, chosen, key=lambda name: float(name[8:-1]))
            coder = copy.deepcopy(link.coder)
            payload = coder.encode(version.floats.vector - link.model, compressor)
            moved = replace(link, coder=coder, model=link.model + coder.decode(payload, compressor))
            # The old link is kept too, so that its model's id stays its own.
            step = {"step": payload, "step-compressor": compressor}
            version.steps[id(link.model)] = link, moved, step
        _, moved, step = version.steps[id(link.model)]
        own = replace(moved, outline=link.outline, estimate=link.estimate)
        return replace(own, version=version.number, round=round_), step
