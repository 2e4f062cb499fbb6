"""One end of a link. It expects the peer's offer, its snapshot, and then its deltas in order."""

from collections import deque

import numpy as np

from beer_flwr.core.links import Neighbour, checksum
from beer_flwr.core.step import Learner
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_vector
from beer_flwr.wire.parcels import Assembly, Parcel, Sizes, decode_delta

# An honest peer repeats itself a few times per reconnect. This many times in a row is a flood.
MAX_PARCELS_WITHOUT_PROGRESS = 200


class Link:
    def __init__(self, entry: pb.Neighbour) -> None:
        self.id = entry.link
        self.peer = entry.name
        self.weight = entry.weight
        self.offer: pb.Offer | None = None
        self.peer_offer: pb.Offer | None = None
        self.snapshot: Parcel | None = None  # ours, kept until the peer's next delta confirms it
        self.snapshot_wanted = False
        self.neighbour: Neighbour | None = None
        self.complaint: pb.Complaint | None = None
        self._deltas: deque[Parcel] = deque()
        self._assembly: Assembly | None = None
        self._serial = 0
        self._without_progress = 0

    @property
    def start(self) -> int | None:
        """The round that the snapshots stand in for. The link counts from the next one on."""
        if self.offer is None or self.peer_offer is None:
            return None
        return max(self.offer.round, self.peer_offer.round)

    @property
    def next_delta(self) -> int | None:
        return self.neighbour.round + len(self._deltas) + 1 if self.neighbour else None

    @property
    def same_h(self) -> bool:
        """Whether both ends start from one `h`, which then need not travel."""
        return self.offer == self.peer_offer

    def counts_in(self, round_: int) -> bool:
        return self.start is not None and self.start < round_

    def allows(self, round_: int) -> bool:
        """Whether all that `round_` needs from this link is here."""
        if self.complaint or self.start is None:
            return False
        return not self.counts_in(round_) or (self.next_delta or 0) >= round_

    def assemble(self, chunk: pb.Chunk, sizes: Sizes) -> Parcel | None:
        if chunk.HasField("header"):
            self._without_progress += 1
            if self._without_progress > MAX_PARCELS_WITHOUT_PROGRESS:
                raise PayloadError("a flood of parcels that were not due")
            if chunk.serial <= self._serial:
                return None  # overtaken, on the way through a relay that the peer has left
            sizes.check(chunk.header)
            self._serial = chunk.serial
            self._assembly = Assembly(chunk)
        if self._assembly is None or not self._assembly.add(chunk):
            return None
        parcel, self._assembly = self._assembly.parcel, None
        return parcel

    def accept_offer(self, offer: pb.Offer, last_round: int) -> None:
        if offer.round > last_round:
            raise PayloadError(f"an offer of round {offer.round}, which is past the run's end")
        self.peer_offer = pb.Offer(round=offer.round, digest=offer.digest)

    def accept_snapshot(self, parcel: Parcel, learner: Learner) -> None:
        if self.neighbour or parcel.header.snapshot.round != self.start:
            return
        h, g, buffers = map(decode_vector, parcel.parts)
        if not h.size and not self.same_h:
            raise PayloadError("a snapshot without h, although the offers differ")
        self.neighbour = Neighbour(
            self.weight,
            parcel.header.snapshot.round,
            h if h.size else learner.h.copy(),
            g if g.size else np.zeros_like(learner.g),
            buffers,
        )

    def accept_delta(self, parcel: Parcel, published: int) -> None:
        round_ = parcel.header.delta.round
        if round_ != self.next_delta:
            return
        if round_ > published + 1:
            raise PayloadError(f"round {round_} before it could have heard round {round_ - 1}")
        self._deltas.append(parcel)
        self.snapshot = None
        self._without_progress = 0

    def catch_up(self, learner: Learner) -> None:
        """Brings the copy of the neighbour to the learner's round, or raises PayloadError."""
        assert self.neighbour
        if self.neighbour.round < learner.round:
            parcel = self._deltas.popleft()
            compressor = learner.compressors[learner.round]
            self.neighbour.absorb(decode_delta(parcel, compressor), compressor)
            header = parcel.header.delta
            if header.HasField("checksum") and header.checksum != checksum(
                self.neighbour.h, self.neighbour.g
            ):
                reason = f"the checksum of round {header.round} does not match"
                self.complaint = pb.Complaint(link=self.id, reason=reason)
