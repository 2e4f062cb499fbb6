"""A node's parcels on their way out, one chunk at a time."""

from collections import deque
from collections.abc import Container, Iterator, Sequence

from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel


class Outbox:
    """One thread may `put` while another takes frames: they share only a deque."""

    def __init__(self) -> None:
        self.bytes_sent = 0
        self.closing_bytes_sent = 0
        self._serial = 0
        self._queue: deque[tuple[Iterator[pb.Chunk], Sequence[int], int, bool]] = deque()

    def put(
        self, parcel: Parcel, links: Sequence[int] = (), *, pull: int = 0, closing: bool = False
    ) -> None:
        self._serial += 1
        self._queue.append((parcel.chunks(self._serial), links, pull, closing))

    def clear(self) -> None:
        self._queue.clear()

    def next_frame(self, open_links: Container[int]) -> bytes | None:
        """An encoded NodeFrame. The rest of a parcel is skipped once all its links have closed."""
        while self._queue:
            chunks, links, pull, closing = self._queue[0]
            links = [link for link in links if link in open_links]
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
