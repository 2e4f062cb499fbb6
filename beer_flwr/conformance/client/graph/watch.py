"""The rules for a client's parcels on a graph, checked in every case."""

from pathlib import Path

import numpy as np

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.graph.mirror import GraphMirror, Pull
from beer_flwr.conformance.client.graph.neighbour import GraphNeighbour
from beer_flwr.conformance.client.mirror import Delta, require_bits, require_close, weight_of
from beer_flwr.conformance.client.watch import ClientWatch
from beer_flwr.conformance.script import Settings, require, show
from beer_flwr.core.step.closing import Closing
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import digest
from beer_flwr.wire.parcels import Parcel

PARENT, CHILD = pb.Neighbour.KIN_PARENT, pb.Neighbour.KIN_CHILD


class GraphWatch(ClientWatch[GraphNeighbour]):
    mirror: GraphMirror
    mirror_type = GraphMirror
    neighbour_type = GraphNeighbour

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.means: dict[tuple[int, int], Parcel] = {}  # the subject's, by era and receivers' kin

    def kin(self, kin: int) -> list[GraphNeighbour]:
        return [n for _, n in sorted(self.neighbours.items()) if n.entry.kin == kin]

    def _judge(self, parcel: Parcel, receivers: list[GraphNeighbour]) -> None:
        kind = parcel.header.WhichOneof("kind")
        if kind == "delta":
            self._delta(parcel, receivers)
            return
        judges = {
            "sync": self._sync,
            "snapshot": self._snapshot,
            "model": self._model,
            "probe": self._probe,
        }
        for neighbour in receivers:
            judges.get(kind or "", self._mean)(neighbour, parcel)

    def _sync(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        mirror, sync = self.mirror, parcel.header.sync
        if neighbour.subject_offer is not None:
            same = sync.HasField("offer") and sync.offer == neighbour.subject_offer
            require(same, "L2", f"its offer {show(neighbour.subject_offer)}", sync)
        elif sync.HasField("offer"):
            require(mirror.has_round, "J1", "no offer from a node without a round", sync)
            offer = neighbour.subject_offer = sync.offer
            expected = f"an offer of round {mirror.round}"
            require(offer.round == mirror.round, "L1", expected, offer.round)
            if mirror.known or len(mirror.publics) > 1:
                due = digest([mirror.own.h])
                rule = "A2" if len(mirror.publics) > 1 else "L1"  # its payloads have moved h
                expected = f"the digest of its h, {show(due)}"
                require(offer.digest == due, rule, expected, offer.digest)
        if sync.HasField("model") and mirror.known and not mirror.has_round:
            self._require_holdings(parcel, "J1")

    def _snapshot(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        mirror, round_ = self.mirror, parcel.header.snapshot.round
        due = round_ == neighbour.start and round_ in mirror.publics
        require(due, "L6", f"a snapshot at the link's start, {neighbour.start}", f"round {round_}")
        h, g, buffers = (part.view("<f4") for part in parcel.parts)
        same = neighbour.offer == neighbour.subject_offer
        require(h.size or same, "L7", "a snapshot with h, since the offers differ", "no h")
        if h.size and not mirror.known and len(mirror.publics) == 1:
            # It has seeded with a model that the mirror knows only to within rounding.
            require_close(h, mirror.x, "N3", "the h that it seeds with")
            mirror.hold(round_, h, mirror.b)
            mirror.take_up()
        own = mirror.publics[round_]
        useless = not own.g.any() or round_ == self.recipe.rounds
        require(g.size or useless, "L7", "a snapshot with g, which is not zero", "no g")
        for name, seen, expected in (("h", h, own.h), ("g", g, own.g), ("buffers", buffers, own.b)):
            if seen.size:
                require_bits(seen, expected, "A2", f"the {name} of the snapshot")
        weight = weight_of(parcel.header.snapshot)
        require(weight == own.n, "A10", f"the weight {own.n:g} in the snapshot", f"{weight:g}")
        if self.recipe.guard:
            head = parcel.header.snapshot
            size = head.size if head.HasField("size") else None
            require(size == own.size, "G1", f"the size {own.size} in the snapshot", size)

    def _probe(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        require(self.recipe.guard, "G3", "no Probe without a guard", parcel.header)
        self.mirror.check_probe(parcel.header.probe)
        neighbour.probed = True

    def _model(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        round_, offer = parcel.header.model.round, neighbour.subject_offer
        require(offer and offer.round == round_, "J2", "a Model of its offer's round", round_)
        own = self.mirror.publics[round_]
        self._require_model(neighbour, parcel, own.h, own.b, "J2")

    def _delta(self, parcel: Parcel, receivers: list[GraphNeighbour]) -> None:
        mirror, round_ = self.mirror, parcel.header.delta.round
        counting = self._counting(round_)
        seen = f"delta {round_} for {sorted(n.name for n in receivers)}"
        require(mirror.has_round, "N2", "no delta from a node without a round", seen)
        self._require_unpacked(parcel, (mirror.codec.size, mirror.tracker_codec.size), receivers)
        if self._is_repeat(parcel, "L11"):
            require(set(receivers) <= set(counting), "L11", "only links that count in it", seen)
            return
        require(round_ == mirror.round + 1, None, f"delta {mirror.round + 1} next", seen)
        pulls = self._heard("delta", seen)
        for n in counting if self.recipe.guard and len(mirror.publics) == 1 else ():
            require(n.probed, "G3", f"a Probe for {n.name} before its first delta", seen)
            require(n.told_size, "G4", f"no delta before it knows the size of {n.name}", seen)
        expected = f"one parcel for {[n.name for n in counting]}"
        require(set(receivers) == set(counting), "L10", expected, seen)
        mirror.follow(Delta.of(parcel), pulls)
        self.published[round_] = parcel

    def _mean(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        mirror, era, kin = self.mirror, parcel.header.mean.era, neighbour.entry.kin
        seen = f"a Mean of era {era} for {neighbour.name}"
        self._require_unpacked(parcel, [Closing(self.task.layout).size], [neighbour])
        if earlier := self.means.get((era, kin)):
            same = all(map(np.array_equal, earlier.parts, parcel.parts))
            require(same, "L11", "the same Mean again", "other bytes")
            return
        require(era == self.view.era, "F2", f"a Mean of era {self.view.era}", seen)
        require(kin, "F2", "Means along the tree alone", seen)
        require(mirror.round == self.recipe.rounds, "F2", "no Mean before the last delta", seen)
        going_up = kin == PARENT or not self.kin(PARENT)
        senders = self.kin(CHILD if going_up else PARENT)
        for n in senders:
            require(era in n.means, "F4", f"no Mean before that of {n.name} in this era", seen)
        pulls = self._heard("Mean", seen)
        if going_up:
            children = [(n.means[era], n.publics[mirror.round].h) for n in senders]
            mean = mirror.follow_mean(parcel, pulls, children)
            if kin == CHILD:
                mirror.adopt(mean)
        else:
            mirror.check_final(parcel)
        self.means[era, kin] = parcel

    def _counting(self, round_: int) -> list[GraphNeighbour]:
        return [n for _, n in sorted(self.neighbours.items()) if n.counts_in(round_)]

    def _heard(self, what: str, seen: str) -> list[Pull]:
        """The subject has gone on from its round, which it may only with all of these."""
        round_ = self.mirror.round
        self._require_free_to_step(seen)
        for n in self.neighbours.values():
            require(n.start is not None, "L5", f"no {what} before the offer of {n.name}", seen)
        counting = self._counting(round_ + 1)
        for n in counting:
            heard = n.supplied is not None and n.supplied >= round_
            require(heard, "L8", f"no {what} before round {round_} of {n.name}", seen)
        return [Pull(n.link, n.entry.weight, n.publics[round_]) for n in counting]
