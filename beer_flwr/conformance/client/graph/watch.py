"""The rules for a client's parcels on a graph, checked in every case."""

import numpy as np

from beer_flwr.conformance.client.checks import require_bits, require_close, require_size
from beer_flwr.conformance.client.graph.mirror import GraphMirror
from beer_flwr.conformance.client.graph.neighbour import GraphNeighbour
from beer_flwr.conformance.client.steps.parcels import ParcelSteps
from beer_flwr.conformance.client.watch import require_unchanged
from beer_flwr.conformance.script import require, require_equal
from beer_flwr.core.step import links
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import digest
from beer_flwr.wire.frozen import encode_frozen, marks
from beer_flwr.wire.parcels import Parcel, decode_mean, decode_size, decode_snapshot

PARENT, CHILD = pb.Neighbour.KIN_PARENT, pb.Neighbour.KIN_CHILD


class GraphWatch(ParcelSteps[GraphNeighbour]):
    mirror: GraphMirror
    mirror_type = GraphMirror

    def kin(self, kin: int) -> list[GraphNeighbour]:
        return [n for n in self.neighbours.values() if n.entry.kin == kin]

    def _on_parcel(self, parcel: Parcel, receivers: list[GraphNeighbour]) -> None:
        if parcel.header.HasField("delta"):
            self._on_delta(parcel, receivers)
        else:
            for neighbour in receivers:
                getattr(self, f"_on_{parcel.header.WhichOneof('kind')}")(neighbour, parcel)

    def _on_sync(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        mirror, sync = self.mirror, parcel.header.sync
        if neighbour.subject_offer is not None:
            require_equal(sync.offer, neighbour.subject_offer, "L2", "its offer")
        elif sync.HasField("offer"):
            require(mirror.publics, "J1", "no offer from a node without a round", sync)
            neighbour.subject_offer = sync.offer
            require_equal(sync.offer.round, mirror.round, "L1", "an offer of round")
            if mirror.known or not mirror.is_fresh:
                rule = "L1" if mirror.is_fresh else "A2"
                require_equal(sync.offer.digest, digest([mirror.own.h]), rule, "as h's digest")
        if sync.HasField("model") and mirror.known and not mirror.publics:
            require_equal(sync.model.trained, digest([mirror.model.x]), "J1", "as x's digest")
            due = marks(self.layout, mirror.model.frozen)
            require_equal(parcel.parts[0].tobytes(), due, "J1", "the marks")

    def _on_snapshot(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        mirror, round_ = self.mirror, parcel.header.snapshot.round
        due = round_ == neighbour.start and round_ in mirror.publics
        require(due, "L6", f"a snapshot at the link's start, {neighbour.start}", f"round {round_}")
        has_h, same = parcel.parts[0].size, neighbour.offer == neighbour.subject_offer
        require(has_h or same, "L7", "a snapshot with h, since the offers differ", "no h")
        seen = decode_snapshot(parcel, mirror.publics[round_])
        if has_h and not mirror.known and mirror.is_fresh:
            # It has seeded with a model that the mirror knows only to within rounding.
            require_close(seen.h, mirror.model.x, "N3", "the h that it seeds with")
            mirror.model.x, mirror.known = seen.h, True
            mirror.take_up()
        own = mirror.publics[round_]
        require_bits(seen.h, own.h, "A2", "the h of the snapshot")
        require_bits(seen.buffers, own.buffers, "A2", "the buffers of the snapshot")
        if parcel.parts[1].size or (own.g.any() and round_ < self.recipe.rounds):
            require_bits(seen.g, own.g, "A2", "the g of the snapshot")
        require_equal(seen.weight, own.weight, "A10", "a snapshot with the weight")
        if self.recipe.guard:
            require_equal(seen.size, own.size, "G1", "a snapshot with the size")

    def _on_probe(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        require(self.recipe.guard, "G3", "no Probe without a guard", parcel.header)
        size = decode_size(parcel.header.probe.size)
        require_size(size, self.mirror.first_gradient, "G3", "the size in its Probe")
        neighbour.probed = True

    def _on_model(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        round_, offer = parcel.header.model.round, neighbour.subject_offer
        require(offer and offer.round == round_, "J2", "a Model of its offer's round", round_)
        own, (h, buffers, frozen) = self.mirror.publics[round_], parcel.parts[:3]
        require_bits(buffers.view("<f4"), own.buffers, "J2", "the buffers of the Model")
        if h.size or "x" not in neighbour.holds:
            require_bits(h.view("<f4"), own.h, "J2", "the trained values of the Model")
        if frozen.size or "frozen" not in neighbour.holds:
            ours = marks(self.layout, self.mirror.model.frozen)
            others = np.zeros(len(ours), np.uint8)
            due = encode_frozen(self.layout, self.mirror.model.frozen, ours, others)
            require_bits(frozen, due, "P8", "the frozen values of the Model")

    def _on_delta(self, parcel: Parcel, receivers: list[GraphNeighbour]) -> None:
        mirror, round_ = self.mirror, parcel.header.delta.round
        counting, seen = self._counting(round_), f"delta {round_} for {[n.name for n in receivers]}"
        require(mirror.publics, "N2", "no delta from a node without a round", seen)
        _require_unpacked(parcel, [codec.size for codec in mirror.compressors], receivers)
        if round_ in mirror.deltas:
            require_unchanged(mirror.deltas[round_], parcel, "L11")
            require(set(receivers) <= set(counting), "L11", "only links that count in it", seen)
            return
        require(round_ == mirror.round + 1, None, f"delta {mirror.round + 1} next", seen)
        heard = self._heard(seen)
        for n in counting if self.recipe.guard and mirror.is_fresh else ():
            require(n.probed, "G3", f"a Probe for {n.name} before its first delta", seen)
            require(n.told_size, "G4", f"no delta before it knows the size of {n.name}", seen)
        require(receivers == counting, "L10", f"one parcel for {[n.name for n in counting]}", seen)
        mirror.follow(parcel, heard)

    def _on_mean(self, neighbour: GraphNeighbour, parcel: Parcel) -> None:
        mirror, era, kin = self.mirror, parcel.header.mean.era, neighbour.entry.kin
        _require_unpacked(parcel, [mirror.closing.size], [neighbour])
        if (era, kin) in mirror.means:
            require_unchanged(mirror.means[era, kin], parcel, "L11")
            return
        mean, seen = decode_mean(parcel), f"a Mean of era {era} for {neighbour.name}"
        require(era == self.view.era and kin, "F2", "Means along this era's tree alone", seen)
        require(mirror.round == self.recipe.rounds, "F2", "no Mean before the last delta", seen)
        going_up = kin == PARENT or not self.kin(PARENT)
        senders = self.kin(CHILD if going_up else PARENT)
        for n in senders:
            require(era in n.means, "F4", f"no Mean before that of {n.name} in this era", seen)
        heard, mirror.means[era, kin] = self._heard(seen), parcel
        if not going_up:
            mirror.check_final(mean)
            return
        mirror.follow_mean(
            mean, heard, [(n.means[era], n.publics[mirror.round].h) for n in senders]
        )
        if kin == CHILD:
            mirror.adopt(mean, mirror.own.h)

    def _counting(self, round_: int) -> list[GraphNeighbour]:
        """The neighbours whose links count in this round."""
        return [n for n in self.neighbours.values() if n.start is not None and n.start < round_]

    def _heard(self, seen: str) -> list[links.Neighbour]:
        """The subject has gone on from its round. Checks that it may, and returns its links."""
        round_ = self.mirror.round
        require(not self.view.paused, "N4", "no delta during a pause", seen)
        for n in self.neighbours.values():
            require(not n.broken_rule, n.broken_rule, f"a complaint of {n.name}, no delta", seen)
            require(n.start is not None, "L5", f"no step before the offer of {n.name}", seen)
        for n in self._counting(round_ + 1):
            require(n.supplied >= round_, "L8", f"no step before round {round_} of {n.name}", seen)
        return [n.as_heard(round_) for n in self._counting(round_ + 1)]


def _require_unpacked(parcel: Parcel, sizes: list[int], receivers: list[GraphNeighbour]) -> None:
    """Requires the payloads for a receiver that cannot unpack to be empty or of full size."""
    if any(n.plain for n in receivers):
        for part, size in zip(parcel.parts, sizes, strict=False):
            require(part.size in (0, size), "P9", f"a payload of {size} bytes", part.size)
