"""The steps of the cases on a graph."""

from dataclasses import replace
from typing import Literal

import numpy as np

from beer_flwr.conformance.client.graph.mirror import Mean
from beer_flwr.conformance.client.graph.neighbour import GraphNeighbour
from beer_flwr.conformance.client.graph.watch import CHILD, PARENT, GraphWatch
from beer_flwr.conformance.client.mirror import unless_one
from beer_flwr.conformance.client.steps.seals import SealSteps
from beer_flwr.conformance.client.steps.stream import SILENCE
from beer_flwr.core.compressors.packing import pack_whole
from beer_flwr.core.layout import Vector
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, digest, encode_vector
from beer_flwr.wire.parcels import Parcel

_DROPPED_BITS = np.array([0, 16, 9], np.uint8)  # for the task's three trained tensors


class GraphScript(GraphWatch, SealSteps[GraphNeighbour]):
    # Whole passages

    async def do_start(self, *names: str, silence: float = SILENCE) -> None:
        """The subject seeds a fleet with these neighbours, and publishes round 1."""
        await self.do_accept(silence)
        self.do_admit(*names, seed=True)
        await self.do_open(*names)
        await self.do_train(1)

    async def do_open(self, *names: str) -> None:
        """Offers and snapshots, at the subject's round."""
        for name in names:
            neighbour = self.neighbours[name]
            if neighbour.subject_offer is None:
                await self.do_expect(name, "sync", offer=str(self.mirror.round))
            if neighbour.offer is None:
                self.do_offer(name, need="snapshot")
            else:
                self.do_sync(name, need="snapshot")
            await self.do_expect(name, "snapshot")
            self.do_snapshot(name)
            if self.recipe.guard and not neighbour.told_size:
                self.do_tell_size(name)

    async def do_train(self, to: int) -> None:
        """Until the subject has published round `to`. It then waits for its neighbours'."""
        while (round_ := self.mirror.round) < to:
            self._supply(round_)
            await self._await_delta(round_ + 1)

    async def do_train_all(self) -> None:
        """Until the subject has sent, and been sent, every delta."""
        await self.do_train(self.recipe.rounds)
        self._supply(self.recipe.rounds)

    async def do_finish(self) -> None:
        """What is left of training, and closing along the present tree."""
        await self.do_train_all()
        for child in self.kin(CHILD):
            if self.view.era not in child.means:
                self.do_mean(child.name)
        for parent in self.kin(PARENT):
            await self.do_expect_mean(parent.name)
            self.do_mean(parent.name)
        for child in self.kin(CHILD):
            await self.do_expect_mean(child.name)
        last = self.recipe.rounds + self.recipe.closes
        await self.do_expect_report(activity="FINISHED", round=str(last))

    # Opening links

    def do_offer(
        self, name: str, round: int | None = None, same: bool = False, need: str = "none"
    ) -> None:
        """By default of the subject's round. With `same`, of the subject's h too."""
        neighbour = self.neighbours[name]
        if same:
            neighbour.first = replace(neighbour.first, h=self._donated())
        round_ = self.mirror.round if round is None else round
        neighbour.offer = pb.Offer(round=round_, digest=digest([neighbour.first.h]))
        if round_ > self.recipe.rounds:
            neighbour.broken_rule = "L14"
        self.do_sync(name, need)

    def do_model(
        self, name: str, fault: Literal["", "unasked", "digest"] = "", frozen: bool = True
    ) -> None:
        """With `frozen`, its frozen values differ from the subject's."""
        neighbour, mirror = self.neighbours[name], self.mirror
        assert neighbour.offer
        own, round_ = neighbour.first, neighbour.offer.round
        values = neighbour.noise(mirror.frozen.size) if frozen else mirror.frozen
        h = own.h + np.float32(1) if fault == "digest" else own.h
        self._post(neighbour, self._model_parcel(round_, h, own.b, values))
        if fault == "digest":
            neighbour.broken_rule = "J5"
        elif not fault:
            mirror.hold(round_, own.h, own.b)
            mirror.frozen = values
            mirror.take_up()

    def do_snapshot(
        self, name: str, bare: bool = False, fault: Literal["", "no-h", "nan"] = ""
    ) -> None:
        """A `bare` one leaves out h and g. With a guard, one after round 0 has a size."""
        neighbour = self.neighbours[name]
        assert neighbour.start is not None
        own = neighbour.first
        if bare:
            own = replace(own, g=np.zeros_like(own.g))
        h = NOTHING if bare or fault == "no-h" else encode_vector(own.h)
        g = NOTHING if bare else encode_vector(own.g * np.float32("nan" if fault == "nan" else 1))
        header = pb.Header(snapshot=pb.Snapshot(round=neighbour.start, weight=unless_one(own.n)))
        if self.recipe.guard and neighbour.start:
            header.snapshot.size, neighbour.told_size = neighbour.size, True
        self._post(neighbour, Parcel.of(header, h, g, encode_vector(own.b)))
        neighbour.publics[neighbour.start], neighbour.supplied = own, neighbour.start
        neighbour.broken_rule = "L14" if fault else None

    def do_tell_size(self, name: str) -> None:
        neighbour = self.neighbours[name]
        neighbour.told_size = True
        self._post(neighbour, Parcel.of(pb.Header(probe=pb.Probe(size=neighbour.size))))

    def _donated(self) -> Vector:
        return self.mirror.own.h if self.mirror.has_round else self.mirror.x

    # Closing

    def do_tree(self, parent: str | None = None, aside: str | None = None) -> None:
        """A new era. `aside` is not in its tree, and the other neighbours are children."""
        kin = {parent: PARENT, aside: pb.Neighbour.KIN_UNSPECIFIED}
        for name, neighbour in self.neighbours.items():
            neighbour.entry.kin = kin.get(name, CHILD)
        self._new_era()

    def do_mean(
        self,
        name: str,
        era: Literal["present", "past", "next"] = "present",
        weight: float = 2.5,
        fault: Literal["", "k", "infinity"] = "",
    ) -> None:
        """Of noise. The next era is the one that `tree` would start."""
        neighbour, mirror = self.neighbours[name], self.mirror
        number = {"present": self.view.era, "past": 1, "next": self.view.version + 1}[era]
        h, x = neighbour.publics[self.recipe.rounds].h, neighbour.noise(mirror.x.size)
        if fault == "infinity":
            x[-1] = np.inf
        payload = mirror.code.encode(x, h, _DROPPED_BITS + np.uint8(fault == "k"))
        mean = Mean(mirror.code.decode(payload, h), neighbour.noise(mirror.b.size), weight)
        header = pb.Header(mean=pb.Mean(era=number, weight=weight))
        part = payload if self.plain else pack_whole(payload)
        self._post(neighbour, Parcel.of(header, part, encode_vector(mean.b)))
        neighbour.means[number], neighbour.broken_rule = mean, "F1" if fault else None
        if neighbour.entry.kin == PARENT and era == "present" and not fault:
            mirror.adopt(mean)

    async def do_expect_mean(self, name: str) -> None:
        await self.do_expect(name, "mean", era=str(self.view.era))
