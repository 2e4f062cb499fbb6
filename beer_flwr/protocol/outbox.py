"""A node's parcels on their way out, one chunk at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set

from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel


class Outbox:
    """One thread may `put` while another takes frames: they share only a deque."""

    def __init__(self) -> None:
        self.bytes_sent = 0
        self.closing_bytes_sent = 0
        self.routes: Set[int] | None = None  # the addresses that our relay knows; None if offline
        self._serial = 0
        self._queue: deque[tuple[Iterator[pb.Chunk], Sequence[int], int, bool]] = deque()

    def put(self, parcel: Parcel, links: Iterable[int] = (), *, pull: int = 0) -> None:
        """What has no route now is asked for once it has one."""
        routed = [link for link in links if link in (self.routes or ())]
        if routed or pull:
            self._serial += 1
            closing = parcel.header.HasField("mean")
            self._queue.append((parcel.chunks(self._serial), routed, pull, closing))

    @property
    def has_frames(self) -> bool:
        return bool(self._queue)

    def disconnect(self) -> None:
        self.routes = None
        self._queue.clear()

    def next_frame(self) -> bytes | None:
        """An encoded NodeFrame. The rest of a parcel is skipped once all its links have closed."""
        while self._queue:
            chunks, links, pull, closing = self._queue[0]
            links = [link for link in links if link in (self.routes or ())]
            chunk = next(chunks, None) if links or pull else None
            if chunk is None:
                self._queue.popleft()
                continue
            chunk.links[:] = links
            chunk.pull = pull
            frame = pb.NodeFrame(chunk=chunk).SerializeToString()
            if not pull:
                self.bytes_sent += len(frame)
                self.closing_bytes_sent += len(frame) * closing
            return frame
        return None
