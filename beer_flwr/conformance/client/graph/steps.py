"""The steps of the cases on a graph."""

import zlib
from dataclasses import replace
from itertools import cycle
from typing import Literal

import numpy as np

from beer_flwr.conformance.client.graph.neighbour import GraphNeighbour
from beer_flwr.conformance.client.graph.watch import CHILD, PARENT, GraphWatch
from beer_flwr.conformance.client.neighbour import SIZE, golden
from beer_flwr.conformance.client.steps.stream import SILENCE
from beer_flwr.conformance.script import fill, show
from beer_flwr.core.compressors.packing import deflate_start, unpack
from beer_flwr.core.layout import Model, Role, Vector
from beer_flwr.core.step.closing import Mean
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, digest, encode_vector
from beer_flwr.wire.frozen import encode_frozen, marks
from beer_flwr.wire.parcels import Parcel, encode_mean, encode_size, encode_snapshot

_DROPPED_BITS = np.array([0, 16, 9], np.uint8)  # for the task's three trained tensors
_STRATEGIES = {
    "huffman": zlib.Z_HUFFMAN_ONLY,
    "fixed": zlib.Z_FIXED,
    "whole": zlib.Z_DEFAULT_STRATEGY,
}


class GraphScript(GraphWatch):
    # Whole passages

    async def do_start(self, *names: str, silence: float = SILENCE) -> None:
        """The subject seeds a fleet with these neighbours, and publishes round 1."""
        await self.do_accept(silence)
        self.do_admit(*names, seed=True)
        await self.do_open(*self.neighbours.values())
        await self.do_train(1)

    async def do_open(self, *neighbours: GraphNeighbour) -> None:
        """Exchanges offers and snapshots on new links, at the subject's round."""
        for neighbour in neighbours:
            if neighbour.subject_offer is None:
                await self.do_expect(neighbour, "sync", offer=self.mirror.round)
            (self.do_offer if neighbour.offer is None else self.do_sync)(neighbour, need="snapshot")
            await self.do_expect(neighbour, "snapshot")
            self.do_snapshot(neighbour)
            if self.recipe.guard and not neighbour.told_size:
                self.do_tell_size(neighbour)

    async def do_train(self, to: int) -> None:
        """Goes on until the subject has published round `to`."""
        while (round_ := self.mirror.round) < to:
            self._supply(round_)
            await self.until(
                lambda: round_ + 1 in self.mirror.deltas,
                f"delta {round_ + 1}",
                lambda: f"no delta. Its last report: {show(self.call.report)}",
            )

    async def do_train_all(self) -> None:
        """Goes on until the subject has sent, and been sent, every delta."""
        await self.do_train(self.recipe.rounds)
        self._supply(self.recipe.rounds)

    async def do_finish(self) -> None:
        """Plays what is left of training, and closing along the present tree."""
        await self.do_train_all()
        for child in self.kin(CHILD):
            if self.view.era not in child.means:
                self.do_mean(child)
        for parent in self.kin(PARENT):
            await self.do_expect_mean(parent)
            self.do_mean(parent)
        for child in self.kin(CHILD):
            await self.do_expect_mean(child)
        await self.do_expect_report(activity="FINISHED", round=self.mirror.recipe.last_round)

    # Views

    def do_admit(self, *names: str, seed: bool = False, rounds: int = 0) -> None:
        """Starts a new incarnation. With `rounds`, a run that has closed goes on to so many."""
        self.view.reopens, self.recipe.rounds = bool(rounds), rounds or self.recipe.rounds
        self.mirror.recipe = replace(self.mirror.recipe, rounds=self.recipe.rounds)
        super().do_admit(*names, seed=seed)
        if seed:
            self.mirror.take_up()

    def do_links(self, *names: str) -> None:
        self.view.era = self._draw()
        super().do_links(*names)

    async def do_expect_restored(self, round: int) -> None:
        """The subject holds the model of its checkpoint of this round."""
        await self.do_expect_report(has_round=False, round=round, checkpoint=round)
        self.mirror.hold(round, self.mirror.models[round], known=self.mirror.exact)

    # Opening links

    def do_sync(
        self, neighbour: GraphNeighbour, ask: bool = False, need: str = "", holds: str = ""
    ) -> None:
        """Sends a Sync whose `need` is `model`, `snapshot` or a round.

        With `holds`, it says that the neighbour has the subject's `x` or `frozen` values already.
        """
        sync, parts = neighbour.sync(ask=ask), []
        if need == "model":
            neighbour.holds = holds.split(",")
            sync.model.trained = digest([self._donated() + np.float32("x" not in holds)])
            own = np.frombuffer(marks(self.layout, self.mirror.model.frozen), np.uint8)
            parts = [own if "frozen" in holds else ~own]
        elif need:
            fill(sync, {"snapshot": True} if need == "snapshot" else {"delta": need})
        neighbour.inbox.clear()
        self._post(neighbour, Parcel.of(pb.Header(sync=sync), *parts))

    def do_offer(
        self, neighbour: GraphNeighbour, round: int = -1, same: bool = False, need: str = ""
    ) -> None:
        """Makes an offer, by default of the subject's round, and with `same` of its h too."""
        if same:
            neighbour.first.h = self._donated().copy()
        round = self.mirror.round if round < 0 else round
        neighbour.offer = pb.Offer(round=round, digest=digest([neighbour.first.h]))
        neighbour.broken_rule = "L16" if round > self.recipe.rounds else None
        self.do_sync(neighbour, need=need)

    def do_model(
        self,
        neighbour: GraphNeighbour,
        fault: Literal["", "unasked", "digest"] = "",
        frozen: bool = True,
    ) -> None:
        """Sends a Model without what the subject holds. With `frozen`, those values differ."""
        layout, held = self.layout, self.mirror.model
        assert neighbour.offer
        values = layout.views(neighbour.noise.vector(layout.size(Role.FROZEN)), Role.FROZEN)
        model = Model(neighbour.first.h, neighbour.first.buffers, values if frozen else held.frozen)
        h = model.x + np.float32(1) if fault == "digest" else model.x
        held_marks = np.frombuffer(marks(layout, held.frozen), np.uint8)
        parcel = Parcel.of(
            pb.Header(model=pb.Model(round=neighbour.offer.round)),
            NOTHING if np.array_equal(h, held.x) else encode_vector(h),
            encode_vector(model.buffers),
            encode_frozen(layout, model.frozen, marks(layout, model.frozen), held_marks),
        )
        self._post(neighbour, parcel)
        neighbour.broken_rule = "J5" if fault == "digest" else None
        if not fault:
            self.mirror.hold(neighbour.offer.round, model)
            self.mirror.take_up()

    def do_snapshot(
        self, neighbour: GraphNeighbour, bare: bool = False, fault: Literal["", "no-h", "nan"] = ""
    ) -> None:
        """Sends the snapshot at the link's start. A `bare` one leaves out h and g."""
        assert neighbour.start is not None
        own = replace(neighbour.first, round=neighbour.start)
        own.g = np.zeros_like(own.g) if bare else own.g * np.float32("nan" if fault == "nan" else 1)
        if self.recipe.guard and own.round:
            own.size, neighbour.told_size = SIZE, True
        self._post(neighbour, encode_snapshot(own, with_h=not bare and fault != "no-h"))
        neighbour.publics[own.round], neighbour.supplied = own, own.round
        neighbour.broken_rule = "L16" if fault else None

    def do_stray_snapshot(self, neighbour: GraphNeighbour, round: int) -> None:
        """Sends a snapshot with other values, which the subject has to drop."""
        other = replace(neighbour.first, round=round, h=neighbour.first.h + 1)
        self._post(neighbour, encode_snapshot(other))

    def do_tell_size(self, neighbour: GraphNeighbour) -> None:
        neighbour.told_size = True
        self._post(neighbour, Parcel.of(pb.Header(probe=pb.Probe(size=encode_size(SIZE)))))

    # Deltas

    def do_golden(self, neighbour: GraphNeighbour) -> None:
        """Makes the neighbour send the golden vectors of the recipe's compressor from now on."""
        neighbour.noise.golden = cycle(golden(self.recipe.compressor, valid=True).values())

    def do_delta(
        self,
        neighbour: GraphNeighbour,
        tracker: bool = True,
        packed: Literal["", "huffman", "fixed", "whole"] = "",
        breaks: str | None = None,
        q: Literal["", "short", "long", "damaged"] = "",
        buffers: float = 1,
        **head: str,
    ) -> None:
        """Sends the next delta, with these fields in its header and its buffers scaled.

        If it `breaks` a rule, the subject has to complain. `q` says what is wrong with the packed
        payload of such a delta.
        """
        neighbour.supplied += 1
        neighbour.broken_rule = breaks
        parcel = neighbour.parcel(neighbour.supplied, tracker=tracker)
        codec, payloads = self.mirror.compressors.model, list(parcel.parts[:2])
        if q in ("short", "long"):
            payloads[0] = np.resize(payloads[0], codec.size + (1 if q == "long" else -1))
        elif q == "damaged":  # It begins with a block of the type that RFC 1951 reserves.
            payloads[0] = np.full(codec.size - 1, 0xFF, np.uint8)
        if packed and (q or not self.plain):
            length = codec.size if packed == "whole" else codec.scale_bytes
            payloads = [
                deflate_start(p, length, _STRATEGIES[packed]) if p.size else p for p in payloads
            ]
        if q or not tracker:
            parcel.header.delta.ClearField("checksum")
        fill(parcel.header.delta, head)
        scaled = encode_vector(parcel.parts[2].view("<f4") * np.float32(buffers))
        self._post(neighbour, Parcel.of(parcel.header, *payloads, scaled))

    # Closing

    def do_tree(self, parent: str = "", aside: str = "") -> None:
        """Starts a new era. `aside` is not in its tree, and the other neighbours are children."""
        kin = {parent: PARENT, aside: pb.Neighbour.KIN_UNSPECIFIED}
        for name, neighbour in self.neighbours.items():
            neighbour.entry.kin = kin.get(name, CHILD)
        self.do_links(*self.neighbours)

    def do_mean(
        self,
        neighbour: GraphNeighbour,
        era: Literal["present", "past", "next"] = "present",
        weight: float = 2.5,
        fault: Literal["", "k", "infinity"] = "",
    ) -> None:
        """Sends a mean of noise. The next era is the one that `tree` would start."""
        number = {"present": self.view.era, "past": 1, "next": self.view.version + 1}[era]
        own, closing = neighbour.publics[self.recipe.rounds], self.mirror.closing
        x = neighbour.noise.vector(own.h.size)
        if fault == "infinity":
            x[-1] = np.inf
        packed = closing.encode(x, own.h, _DROPPED_BITS + np.uint8(fault == "k"))
        payload = unpack(packed, closing.size) if self.plain else packed
        mean = neighbour.means[number] = Mean(
            payload, neighbour.noise.vector(own.buffers.size), weight
        )
        neighbour.broken_rule = "F1" if fault else None
        self._post(neighbour, encode_mean(mean, number))
        if neighbour.entry.kin == PARENT and era == "present" and not fault:
            self.mirror.adopt(mean, own.h)

    async def do_expect_mean(self, neighbour: GraphNeighbour) -> None:
        await self.do_expect(neighbour, "mean", era=self.view.era)

    def _supply(self, round_: int) -> None:
        """Each neighbour whose link is open sends its next delta, unless it has sent this round."""
        for neighbour in self.neighbours.values():
            if 0 <= neighbour.supplied < round_:
                self.do_next(neighbour)

    def _donated(self) -> Vector:
        """The trained values that the subject would give a joiner."""
        return self.mirror.own.h if self.mirror.publics else self.mirror.model.x

    def _new_neighbour(self, name: str, link: int) -> GraphNeighbour:
        return GraphNeighbour(self.processes[name], link, self.mirror)

    def _end_incarnation(self) -> None:
        super()._end_incarnation()
        self.mirror.deltas.clear()
        self.mirror.publics.clear()
