"""What a relay keeps about each stream, and what it needs from whoever carries the stream."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from beer_flwr.protocol.identity import Identity, violation
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import CHUNK_BYTES

_MAX_HEADER_BYTES = 256


class Stream(Protocol):
    def send(self, frame: pb.RelayFrame | pb.PeerFrame) -> None:
        """Queues the frame as it is now. Never blocks."""

    def close(self, refusal: pb.Refusal) -> None:
        """Drops what is queued, sends the refusal and ends the stream."""


@dataclass(eq=False)
class NodeConnection:
    stream: Stream
    identity: Identity
    name: str
    hello: pb.Hello
    report: pb.Report | None = None
    pulls: dict[int, Stream] = field(default_factory=dict)
    header: pb.Header = field(default_factory=pb.Header)  # of the parcel that it is sending
    _serial: int = 0
    _offset: int = 0
    _size: int = 0

    @cached_property
    def session(self) -> int:
        return self.hello.session

    def follow(self, chunk: pb.Chunk) -> None:
        """Holds the node to one parcel at a time, no longer than its header says."""
        serial, first, length = chunk.serial, chunk.HasField("header"), len(chunk.data)
        if first:
            header = self.header = chunk.header
            if header.ByteSize() > _MAX_HEADER_BYTES:
                raise violation(f"a header of more than {_MAX_HEADER_BYTES} bytes")
            self._serial, self._offset, self._size = serial, 0, sum(header.sizes)
        if length > CHUNK_BYTES:
            raise violation(f"a chunk of more than {CHUNK_BYTES} bytes")
        if (serial, chunk.offset) != (self._serial, self._offset) or not (length or first):
            raise violation("a chunk that does not continue its parcel")
        self._offset += length
        if self._offset > self._size:
            raise violation("a parcel longer than its header says")


@dataclass(eq=False)
class PeerConnection:
    stream: Stream
    identity: Identity
    name: str
    nodes: dict[str, int] = field(default_factory=dict)  # the sessions connected there
