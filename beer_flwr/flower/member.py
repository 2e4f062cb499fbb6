"""What the strategy knows of one node: the public copies that the node's neighbours hold too."""

from dataclasses import dataclass, field

from flwr.app import Array

from beer_flwr.core.compressors import Compressor
from beer_flwr.core.layout import Model
from beer_flwr.core.links import Neighbour, checksum
from beer_flwr.errors import PayloadError
from beer_flwr.flower import messages
from beer_flwr.flower.courier import Reply
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, encode_vector
from beer_flwr.wire.parcels import Parcel, Sizes, decode_delta


@dataclass
class Member:
    name: str  # a new one at each join, so that no link outlives a restart
    seat: int
    examples: float
    public: Neighbour
    stamp: messages.Stamp
    joined: tuple[Model, Reply] | None  # until its first round: what it got, and what it said
    delta: Array | None = None
    hears: set[str] = field(default_factory=set)

    def parcel_for(self, listener: "Member") -> Array | None:
        """What brings the listener's copy of this node up to date."""
        if self.name in listener.hears:
            return self.delta
        if self.joined and listener.joined and self.joined[0] is listener.joined[0]:
            return None
        public = self.public
        g = encode_vector(public.g) if public.g.any() else NOTHING
        header = pb.Header(snapshot=pb.Snapshot(round=public.round))
        parts = encode_vector(public.h), g, encode_vector(public.buffers)
        return messages.pack(Parcel.of(header, *parts))

    def follow(self, serial: int, reply: Reply, sizes: Sizes, compressor: Compressor) -> None:
        """Applies the node's delta, so that a bad one is caught before a neighbour gets it."""
        self.delta = reply.body.arrays.get(messages.OWN)
        parcel = messages.unpack(self.delta, sizes) if self.delta else None
        if parcel is None or parcel.header.delta.round != self.public.round + 1:
            raise PayloadError("no delta of this round")
        self.public.absorb(decode_delta(parcel, compressor), compressor)
        self.stamp = messages.Stamp(serial, checksum(self.public.h, self.public.g))
        if self.stamp.checksum != parcel.header.delta.checksum:
            raise PayloadError("a delta whose checksum does not match")
        self.joined = None
