"""A node's step inside Flower, taken up from its memory for one message and then put back."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import astuple, fields
from typing import Any, TypeVar

import numpy as np
from flwr import app as flower

from beer_flwr.core.layout import Model, Vector
from beer_flwr.core.random import node_seed
from beer_flwr.core.step.clipping import Typical
from beer_flwr.core.step.closing import Closing
from beer_flwr.core.step.guard import ASIDE_ADVICE, CLIPPED_NEWS, Guard, Standing, Watch
from beer_flwr.core.step.links import Learner, Links, Neighbour
from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import sgd
from beer_flwr.core.step.state import Delta, PublicCopy
from beer_flwr.flower import messages
from beer_flwr.flower.arrays import Arrays
from beer_flwr.flower.memory import Memory, join_groups, split_groups
from beer_flwr.flower.messages import Step
from beer_flwr.flower.server_step import ServerOptimizer
from beer_flwr.wire.parcels import (
    Parcel,
    Sizes,
    decode_delta,
    decode_snapshot,
    encode_delta,
    encode_mean,
    follow_delta,
)

log = logging.getLogger(__name__)

Parcels = Mapping[str, flower.Array]
Record = TypeVar("Record", Delta, PublicCopy)
_GUARD = "the guard"  # no node has such a name


class Stepping(ABC):
    """It updates `memory.model` in place. Before its first Step a node has learned nothing."""

    def __init__(self, memory: Memory, recipe: Recipe) -> None:
        self._model, self._recipe = memory.model, recipe
        self._layout = memory.standing.join.schema.layout
        self._seed = node_seed(recipe.seed, memory.standing.join.seat)
        self._sizes = Sizes(self._layout, recipe)

    @staticmethod
    def of(memory: Memory, recipe: Recipe, round_: int = 0) -> "Stepping":
        """A node that has just joined holds the model of `round_`."""
        return (OnMesh if recipe.mesh else OnGraph)(memory, recipe, round_)

    @abstractmethod
    def mix(self, senders: Sequence[str], parcels: Parcels) -> None: ...

    @abstractmethod
    def begin(self, order: Step, parcels: Parcels) -> Model:
        """What the app is to train on."""

    @abstractmethod
    def publish(self, gradient: Vector, buffers: Vector, weight: float) -> Parcel: ...

    @abstractmethod
    def state(self) -> Arrays: ...

    def hand_in(self) -> Parcel | None:
        """The node's model, unless the strategy has it already."""
        return None

    def _tell_of(self, guard: Guard) -> None:
        if standing := guard.standings.get(0):
            aside = f"is set aside for now. {ASIDE_ADVICE}"
            log.warning("this node %s", aside if standing is Standing.ASIDE else CLIPPED_NEWS)

    def _delta(self, array: flower.Array) -> Parcel:
        return messages.unpack(array, self._sizes, "delta")


class OnGraph(Stepping):
    def __init__(self, memory: Memory, recipe: Recipe, round_: int) -> None:
        super().__init__(memory, recipe)
        weight = float(np.float32(recipe.weight("", memory.standing.examples)))
        learner = self._learner = Learner(
            recipe, self._layout, self._model, seeds=self._seed, round_=round_, weight=weight
        )
        self._neighbours: dict[str, Neighbour] = {}
        if groups := split_groups(memory.learned):
            own = groups.pop("own")
            learner.public, learner.average.m = _read(PublicCopy, own), own.get("m")
            learner.first_round = int(own["first_round"])
            _restore_guard(learner.guard, groups.pop(_GUARD))
        for name, saved in groups.items():
            self._neighbours[name] = Neighbour(float(saved["w"]), _read(PublicCopy, saved))
            self._neighbours[name].flow = saved["flow"]

    def mix(self, senders: Sequence[str], parcels: Parcels) -> None:
        """A link without a delta is closed, and its flow dropped."""
        self._neighbours = {name: self._neighbours[name] for name in senders}
        for name, neighbour in self._neighbours.items():
            follow_delta(neighbour.public, self._delta(parcels[name]), self._learner.compressors)
        self._learner.mix(self._links())

    def begin(self, order: Step, parcels: Parcels) -> Model:
        own, known, self._neighbours = self._learner.public, self._neighbours, {}
        for name, weight in order.links.items():
            if name not in known and name in parcels:
                snapshot = messages.unpack(parcels[name], self._sizes, "snapshot")
                known[name] = Neighbour(weight, decode_snapshot(snapshot, own))
            self._neighbours[name] = known.get(name) or Neighbour(weight, own.snapshot())
            self._neighbours[name].weight = weight
        return self._model

    def publish(self, gradient: Vector, buffers: Vector, weight: float) -> Parcel:
        learner, self._model.buffers = self._learner, buffers
        delta = learner.train(self._links(), gradient, weight, sgd(self._recipe.lr))
        self._tell_of(learner.guard)
        return encode_delta(delta, learner.public.checksum(), pack_as=learner.compressors)

    def hand_in(self) -> Parcel:
        own = self._learner.public
        return encode_mean(
            Closing(self._layout).gather(self._model, float(own.weight), own.h, []), 0
        )

    def state(self) -> Arrays:
        learner = self._learner
        groups = {
            "own": _write(learner.public, m=learner.average.m, first_round=learner.first_round)
        }
        for name, each in self._neighbours.items():
            groups[name] = _write(each.public, w=each.weight, flow=each.flow)
        return join_groups(groups | {_GUARD: _guard_state(learner.guard)})

    def _links(self) -> Links:
        return Links.of(self._learner.public, list(self._neighbours.values()))


class OnMesh(Stepping):
    def __init__(self, memory: Memory, recipe: Recipe, round_: int) -> None:
        super().__init__(memory, recipe)
        common = self._common = Common(recipe, self._layout, self._model, round_)
        member = self._member = Member(common, self._seed)
        self._memory = memory
        if groups := split_groups(memory.learned):
            own = groups["own"]
            common.round, common.G, common.shares = int(own["round"]), own["G"], own["p"].tolist()
            member.g, member.e, member.average.m = own["g"], own["e"], own.get("m")
            member.hints, common.typical = groups["hints"], Typical(*own["typical"].tolist())
            common.strikes = own["strikes"].tolist()
            _restore_guard(member.guard, groups[_GUARD])
            member.published = _read(Delta, groups["delta"]) if groups["delta"] else None

    def mix(self, senders: Sequence[str], parcels: Parcels) -> None:
        own = self._member.published
        assert own
        deltas = [
            own if n == messages.OWN else decode_delta(self._delta(parcels[n])) for n in senders
        ]
        descend, optimizer = sgd(self._recipe.lr), None
        if step := self._memory.standing.join.step:
            optimizer = ServerOptimizer(step, self._layout.size(), self._recipe.lr)
            optimizer.restore(self._memory.optimizer)
            descend = optimizer.descend
        self._member.settle(self._common.apply(deltas, descend)[senders.index(messages.OWN)])
        if optimizer:
            self._memory.optimizer = dict(optimizer.private_state())

    def begin(self, order: Step, parcels: Parcels) -> Model:
        if order.restart:
            self._common.restart()
            self._member.restart()
        return self._member.start()

    def publish(self, gradient: Vector, buffers: Vector, weight: float) -> Parcel:
        delta = self._member.publish(gradient, buffers, weight)
        self._tell_of(self._member.guard)
        return encode_delta(delta, self._common.checksum())

    def state(self) -> Arrays:
        common, member = self._common, self._member
        own = _write(None, round=common.round, G=common.G, p=common.shares, strikes=common.strikes)
        own |= _write(
            None, g=member.g, e=member.e, m=member.average.m, typical=astuple(common.typical)
        )
        groups = {"own": own, "hints": member.hints, "delta": _write(member.published)}
        return join_groups(groups | {_GUARD: _guard_state(member.guard)})


def _guard_state(guard: Guard) -> Arrays:
    return _write(guard.watches.get(0), sizes=guard.sizes)


def _restore_guard(guard: Guard, saved: Arrays) -> None:
    guard.sizes = saved["sizes"]
    if "strikes" in saved:
        counts = float(saved["strikes"]), int(saved["aside_until"]), int(saved["times_aside"])
        guard.watches[0] = Watch(saved.get("passed"), saved.get("raw"), *counts)


def _write(record: Delta | PublicCopy | Watch | None, **more: Any) -> Arrays:
    values = (vars(record) if record else {}) | more
    return {name: np.asarray(value) for name, value in values.items() if value is not None}


def _read(kind: type[Record], saved: Arrays) -> Record:
    values: dict[str, Any] = {field.name: saved.get(field.name) for field in fields(kind)}
    values.update(round=int(saved["round"]), weight=float(saved["weight"]))
    values |= {name: float(saved[name]) for name in ("size", "length") if name in saved}
    return kind(**values)
