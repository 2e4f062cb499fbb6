"""A node's parcels on their way out, sealed one chunk at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set
from copy import deepcopy

from beer_flwr.core.compressors import Payload
from beer_flwr.progress import log_transfer
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import pieces
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.seal import Key, seal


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
        self._queue: deque[Iterator[bytes]] = deque()  # Each makes its frames as they are taken.
        # What this stream has carried last, and the relay remembers.
        self._last_links: Sequence[int] = ()
        self._last_serial = 0

    def put(self, parcel: Parcel, links: Iterable[int]) -> None:
        """Queues a parcel for the links that have a route. The others will ask for it again."""
        if not (routed := self._routed(links)):
            return
        header = parcel.header
        if not header.HasField("delta"):
            header = deepcopy(header)
            header.links[:] = routed
        self._serial += 1
        chunks = seal(Parcel(header, parcel.parts), self.key, self._serial)
        self._queue.append(self._link_frames(chunks, routed, is_closing=header.HasField("mean")))

    def put_grant(self, grant: pb.Grant, link: int) -> None:
        self._queue.append(self._link_frames(iter([pb.Chunk(grant=grant)]), [link]))

    def put_log(self, frames: Iterable[pb.LogFrame]) -> None:
        """Queues frames for the relay's log. They are dropped while there is no stream."""
        if self.routes is not None:
            self._queue.append(map(self._log_frame, frames))

    def put_export(self, parts: Sequence[Payload], pull: int) -> None:
        """Queues an export for the relay's request of that number."""
        self._serial += 1
        self._queue.append(self._export_frames(parts, self._serial, pull))

    @property
    def has_frames(self) -> bool:
        return bool(self._queue)

    def disconnect(self) -> None:
        self.routes = None
        self._queue.clear()
        self._last_links, self._last_serial = (), 0

    def next_frame(self) -> bytes | None:
        """The next NodeFrame to send, encoded."""
        while self._queue:
            if frame := next(self._queue[0], None):
                return frame
            self._queue.popleft()
        return None

    def _link_frames(
        self, chunks: Iterator[pb.Chunk], links: Sequence[int], *, is_closing: bool = False
    ) -> Iterator[bytes]:
        """The rest of a parcel is skipped once all its links have closed."""
        while (routed := self._routed(links)) and (chunk := next(chunks, None)):
            if routed != self._last_links:
                chunk.links[:] = self._last_links = routed
            frame = self._chunk_frame(chunk)
            self.bytes_sent += len(frame)
            self.closing_bytes_sent += len(frame) if is_closing else 0
            yield frame

    def _export_frames(self, parts: Sequence[Payload], serial: int, pull: int) -> Iterator[bytes]:
        total = sum(part.size for part in parts)
        for offset, size, data in pieces(parts):
            log_transfer("uploading the model", offset, offset + len(data), total)
            chunk = pb.Chunk(pull=pull, serial=serial, offset=offset, size=size, data=data)
            frame = self._chunk_frame(chunk)
            self.export_bytes_sent += len(frame)
            yield frame

    def _log_frame(self, message: pb.LogFrame) -> bytes:
        frame = pb.NodeFrame(log=message).SerializeToString()
        self.bytes_sent += len(frame)
        return frame

    def _chunk_frame(self, chunk: pb.Chunk) -> bytes:
        """Encodes a chunk, without its serial if the relay can fill that in."""
        if serial := chunk.serial:
            chunk.serial = 0 if serial == self._last_serial + (not chunk.offset) else serial
            self._last_serial = serial
        return pb.NodeFrame(chunk=chunk).SerializeToString()

    def _routed(self, links: Iterable[int]) -> list[int]:
        return [link for link in links if link in (self.routes or ())]
