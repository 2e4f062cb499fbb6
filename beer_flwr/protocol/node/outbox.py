"""A node's parcels on their way out, sealed one chunk at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set
from copy import copy
from dataclasses import dataclass

from beer_flwr.core.compressors import Payload
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import cut
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.seal import Key, seal


@dataclass(frozen=True)
class _Queued:
    chunks: Iterator[pb.Chunk] | Iterator[pb.LogFrame]
    links: Sequence[int] = ()
    pull: int = 0
    closing: bool = False
    is_log: bool = False


class Outbox:
    """A queue of parcels. One thread may `put` while another takes frames."""

    def __init__(self) -> None:
        self.bytes_sent = 0
        self.closing_bytes_sent = 0
        self.export_bytes_sent = 0  # These are no part of `bytes_sent`.
        # Our relay knows these links. It is None while offline.
        self.routes: Set[int] | None = None
        self.key = Key()  # Parcels are sealed with this.
        self._serial = 0
        self._queue: deque[_Queued] = deque()
        # What this stream has carried last, and the relay remembers.
        self._last_links: Sequence[int] = ()
        self._last_serial = 0

    def put(self, parcel: Parcel, links: Iterable[int]) -> None:
        """Queues a parcel for the links that have a route. The others will ask for it again."""
        if not (routed := self._routed(links)):
            return
        header = parcel.header
        if not header.HasField("delta"):
            header = copy(header)
            header.links[:] = routed
        self._serial += 1
        chunks = seal(Parcel(header, parcel.parts), self.key, self._serial)
        self._queue.append(_Queued(chunks, routed, closing=header.HasField("mean")))

    def put_grant(self, grant: pb.Grant, link: int) -> None:
        self._queue.append(_Queued(iter([pb.Chunk(grant=grant)]), [link]))

    def put_log(self, frames: Iterable[pb.LogFrame]) -> None:
        """Queues frames for the relay's log. They are dropped while there is no stream."""
        if self.routes is not None:
            self._queue.append(_Queued(iter(frames), is_log=True))

    def put_export(self, parts: Sequence[Payload], pull: int) -> None:
        self._serial += 1
        self._queue.append(_Queued(cut(parts, self._serial), pull=pull))

    @property
    def has_frames(self) -> bool:
        return bool(self._queue)

    def disconnect(self) -> None:
        self.routes = None
        self._queue.clear()
        self._last_links, self._last_serial = (), 0

    def next_frame(self) -> bytes | None:
        """An encoded NodeFrame. The rest of a parcel is skipped once all its links have closed."""
        while self._queue:
            queued = self._queue[0]
            links = self._routed(queued.links)
            chunk = next(queued.chunks, None) if links or queued.pull or queued.is_log else None
            if chunk is None:
                self._queue.popleft()
                continue
            if isinstance(chunk, pb.LogFrame):
                self.bytes_sent += len(frame := pb.NodeFrame(log=chunk).SerializeToString())
                return frame
            chunk.pull = queued.pull
            if links and links != self._last_links:
                chunk.links[:] = self._last_links = links
            if serial := chunk.serial:
                if serial == self._last_serial + (not chunk.offset):
                    chunk.serial = 0
                self._last_serial = serial
            frame = pb.NodeFrame(chunk=chunk).SerializeToString()
            if queued.pull:
                self.export_bytes_sent += len(frame)
            else:
                self.bytes_sent += len(frame)
                self.closing_bytes_sent += len(frame) * queued.closing
            return frame
        return None

    def _routed(self, links: Iterable[int]) -> list[int]:
        return [link for link in links if link in (self.routes or ())]
