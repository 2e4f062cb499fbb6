"""What a relay keeps about each stream, and what it needs from whoever carries the stream."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from beer_flwr.protocol.identity import Identity, violation
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES, Collector
from beer_flwr.wire.signatures import PublicKey


class Stream(Protocol):
    """The sending side of a stream, which gRPC or the fault simulator provides."""

    queued_bytes: int
    on_room: Callable[[], None]
    """Is called whenever some of the queue has been written."""

    def send(self, frame: pb.RelayFrame | pb.PeerFrame) -> None:
        """Queues the frame as it is now. Never blocks."""

    def close(self, refusal: pb.Refusal) -> None:
        """Drops what is queued, sends the refusal and ends the stream."""


@dataclass(eq=False)
class NodeConnection:
    """A node's stream to this relay, and what the relay has heard and said on it."""

    stream: Stream
    identity: Identity
    name: str
    hello: pb.Hello
    credentials: pb.Credentials  # Only what its neighbours need.
    signer: PublicKey
    report: pb.Report = field(default_factory=pb.Report)  # It is empty until the first comes.
    view: pb.View | None = None  # On the mesh: the last that it was sent, less its version.
    pulls: dict[int, Stream] = field(default_factory=dict)
    introduced: set[tuple[str, int]] = field(default_factory=set)  # A new plan clears this.
    size: int = 0  # The parcel that it is sending has this size.
    links: list[int] = field(default_factory=list)  # Its last chunk was for these.
    stranded_at: float = math.inf  # Since then it could not train at this relay.
    entry: Collector = field(default_factory=Collector)  # It is sending this one to the log.
    _serial: int = 0
    _offset: int = 0

    @cached_property
    def session(self) -> int:
        return self.hello.session

    @cached_property
    def small_frames(self) -> bool:
        return self.hello.small_frames

    @property
    def arrival(self) -> pb.Arrival:
        return pb.Arrival(
            name=self.name,
            session=self.session,
            layout=self.hello.layout,
            preferences=self.hello.preferences,
            credentials=self.credentials,
            never_aggregates=self.hello.never_aggregates,
        )

    def send_log(self, frame: pb.LogFrame) -> None:
        self.stream.send(pb.RelayFrame(log=frame))

    def follow(self, chunk: pb.Chunk) -> None:
        """Fills in the serial, notes the links, and holds the node to one parcel at a time."""
        self.links = chunk.links[:] or self.links
        length, offset, is_grant = len(chunk.data), chunk.offset, chunk.HasField("grant")
        if length + (chunk.grant.ByteSize() if is_grant else 0) > CHUNK_BYTES:
            raise violation(f"a chunk of more than {CHUNK_BYTES} bytes")
        if is_grant:
            return
        chunk.serial = serial = chunk.serial or self._serial + (not offset)
        if not offset:
            self._serial, self._offset, self.size = serial, 0, chunk.size or length
        if serial != self._serial or offset != self._offset or not length:
            raise violation("a chunk that does not continue its parcel")
        self._offset += length
        if self._offset > self.size:
            raise violation("a parcel longer than its first chunk says")


@dataclass(eq=False)
class PeerConnection:
    """The stream to another relay."""

    stream: Stream
    identity: Identity
    name: str
    revision: int  # It has, or has been sent, the plan of this revision.
    nodes: dict[str, int] = field(default_factory=dict)  # These sessions are connected there.
    entry: Collector = field(default_factory=Collector)  # It is sending this one to the log.
    tip: pb.Tip = field(default_factory=pb.Tip)  # It has last said this of its log.
    told_tip: pb.Tip | None = None  # This relay has last said this of its own.

    def send_log(self, frame: pb.LogFrame) -> None:
        self.stream.send(pb.PeerFrame(log=frame))
