"""The strategy follows every delta, so it catches a bad one before a node does, and has a model."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Array

from beer_flwr.core.layout import Layout, Model
from beer_flwr.core.step.closing import Closing
from beer_flwr.core.step.guard import CLIPPED_NEWS
from beer_flwr.core.step.mesh import Common
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import sgd
from beer_flwr.core.step.state import Compressors, Delta, PublicCopy
from beer_flwr.errors import PayloadError
from beer_flwr.flower import messages
from beer_flwr.flower.arrays import Arrays
from beer_flwr.flower.courier import Reply
from beer_flwr.flower.server_step import ServerOptimizer
from beer_flwr.report.averages import mean_model
from beer_flwr.wire.parcels import Parcel, decode_delta, decode_mean, encode_snapshot, follow_delta

log = logging.getLogger(__name__)


@dataclass
class Member:
    name: str  # a new one at each join, so that no link outlives a restart
    seat: int
    stamp: messages.Stamp
    joined: Reply | None  # until its first round
    delta: Array | None = None
    recipe: Recipe | None = None  # that it has been sent
    unmixed: bool = False  # as far as we know, it has not had the last round's deltas
    hears: set[str] = field(default_factory=set)


class Exchange(ABC):
    def __init__(self, layout: Layout, model: Model) -> None:
        self.model = model
        self._layout = layout

    @abstractmethod
    def admit(self, member: Member, recipe: Recipe, round_: int, weight: float) -> None:
        """It has joined with `model`, which is that of `round_`."""

    @abstractmethod
    def follow(self, member: Member, delta: Parcel) -> None:
        """Raises PayloadError."""

    @abstractmethod
    def complete(self, members: Sequence[Member]) -> None:
        """Makes `model` that of the round. A PayloadError has the `index` of a member to drop."""

    @abstractmethod
    def senders(self, listener: Member, members: Sequence[Member]) -> list[Member]:
        """Those whose deltas of the last round it takes."""

    def snapshots(self, listener: Member, peers: Sequence[Member]) -> dict[str, Array]:
        """What opens its new links."""
        return {}

    def for_joiners(self) -> Arrays:
        """What a node that joins after round 1 needs besides the model."""
        return {}


class OnGraph(Exchange):
    """`model` is the mean of the nodes' public copies, until they have handed in their own."""

    def __init__(self, layout: Layout, model: Model) -> None:
        super().__init__(layout, model)
        self._copies: dict[str, PublicCopy] = {}

    def admit(self, member: Member, recipe: Recipe, round_: int, weight: float) -> None:
        x, buffers = self.model.x.copy(), self.model.buffers
        g = np.zeros(x.size * recipe.tracking, np.float32)
        self._copies[member.name] = PublicCopy(round_, x, g, buffers, weight)
        self._compressors = Compressors.of(recipe, self._layout)

    def follow(self, member: Member, delta: Parcel) -> None:
        if not follow_delta(self._copies[member.name], delta, self._compressors):
            raise PayloadError("a delta whose checksum does not match")

    def hand_in(self, member: Member, parcel: Parcel) -> None:
        """The node's own model takes the place of its public copy."""
        copy = self._copies[member.name]
        model = Model(copy.h.copy(), copy.buffers.copy(), {})
        Closing(self._layout).adopt(model, decode_mean(parcel), copy.h, None)
        copy.h, copy.buffers = model.x, model.buffers

    def drifts(self) -> list[float]:
        """How far each node is from `model`, over the norm of that."""
        x = self.model.x.astype(np.float64)
        norm = np.linalg.norm(x) or 1
        return [float(np.linalg.norm(copy.h - x) / norm) for copy in self._copies.values()]

    def complete(self, members: Sequence[Member]) -> None:
        self._copies = {member.name: self._copies[member.name] for member in members}
        copies = self._copies.values()
        weights = [float(copy.weight) for copy in copies]
        mean, _ = mean_model(({"x": c.h, "buffers": c.buffers} for c in copies), weights)
        self.model = Model(mean["x"], mean["buffers"], self.model.frozen)

    def senders(self, listener: Member, members: Sequence[Member]) -> list[Member]:
        return [each for each in members if each.name in listener.hears]

    def snapshots(self, listener: Member, peers: Sequence[Member]) -> dict[str, Array]:
        return {
            peer.name: messages.pack(encode_snapshot(self._copies[peer.name]))
            for peer in peers
            if peer.name not in listener.hears and not (peer.joined and listener.joined)
        }


class OnMesh(Exchange):
    """`model` is the one that every member holds."""

    def __init__(self, layout: Layout, model: Model, optimizer: ServerOptimizer | None) -> None:
        super().__init__(layout, model)
        self._deltas: dict[str, Delta] = {}
        self._optimizer = optimizer

    def for_joiners(self) -> Arrays:
        return dict(self._optimizer.private_state()) if self._optimizer else {}

    def admit(self, member: Member, recipe: Recipe, round_: int, weight: float) -> None:
        self._common = Common(recipe, self._layout, self.model, round_)  # all restart with it

    def follow(self, member: Member, delta: Parcel) -> None:
        if delta.header.delta.checksum != self._common.checksum():
            raise PayloadError("a delta whose checksum does not match")
        self._deltas[member.name] = decode_delta(delta)

    def complete(self, members: Sequence[Member]) -> None:
        deltas = [self._deltas[member.name] for member in members]
        optimizer = self._optimizer
        descend = optimizer.descend if optimizer else sgd(self._common.recipe.lr)
        for member, kept in zip(members, self._common.apply(deltas, descend), strict=True):
            if kept < 1:
                log.warning("%s %s", member.name, CLIPPED_NEWS)
        self._deltas = {}

    def senders(self, listener: Member, members: Sequence[Member]) -> list[Member]:
        return list(members)
