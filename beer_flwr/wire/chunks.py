"""Bytes cut into chunks, and put together again."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from beer_flwr.core.compressors import Payload
from beer_flwr.errors import PayloadError
from beer_flwr.progress import log_transfer
from beer_flwr.wire import beer_pb2 as pb

# Small enough that a slow link shows a sign of life many times in a silence period.
CHUNK_BYTES = 32 << 10
SMALL_CHUNK_BYTES = 4 << 10  # A node may ask for small frames.


def pieces(parts: Sequence[Payload], spare: int = 0) -> Iterator[tuple[int, int, bytes]]:
    """Cuts the parts, end to end, into each chunk's offset, size and data.

    The caller adds `spare` bytes to the last.
    """
    length, step = sum(part.size for part in parts), CHUNK_BYTES - spare
    for offset in range(0, max(1, length), step):
        size = length + spare if not offset and length > step else 0
        yield offset, size, b"".join(piece.data for piece in _window(parts, offset, step))


def _window(parts: Sequence[Payload], offset: int, length: int) -> Iterator[Payload]:
    for part in parts:
        if -length < offset < part.size:
            yield part[max(0, offset) : offset + length]
        offset -= part.size


def chunks_of(blocks: Iterable[bytes], size: int, step: int = 0) -> Iterator[pb.Chunk]:
    """Cuts blocks of `size` bytes in all into chunks, as they come. No chunk spans two blocks."""
    offset, step = 0, step or CHUNK_BYTES
    for block in blocks:
        for start in range(0, len(block), step):
            data = block[start : start + step]
            yield pb.Chunk(offset=offset, size=size * (not offset and len(data) < size), data=data)
            offset += len(data)


def cut_small(chunk: pb.Chunk) -> Iterator[pb.Chunk]:
    """Cuts a chunk into smaller ones. The seal covers the whole parcel, so anyone may do that."""
    data = chunk.data
    if len(data) <= SMALL_CHUNK_BYTES:
        yield chunk
        return
    for start in range(0, len(data), SMALL_CHUNK_BYTES):
        piece = pb.Chunk(links=chunk.links, serial=chunk.serial, offset=chunk.offset + start)
        piece.data = data[start : start + SMALL_CHUNK_BYTES]
        if not piece.offset:
            piece.size, piece.key = whole_size(chunk), chunk.key
        yield piece


def whole_size(first: pb.Chunk) -> int:
    """The size of the message that begins with this chunk."""
    return first.size or len(first.data)


class Collector:
    """Puts together one message after another. A first chunk drops one that is unfinished.

    With `doing`, it logs the progress of a long message under those words.
    """

    def __init__(self, doing: str = "") -> None:
        self.unfinished: Payload | None = None
        self._doing = doing
        self._expected = 0, 0  # The next chunk has this serial and offset.

    def add(self, chunk: pb.Chunk, most_bytes: int) -> Payload | None:
        """Adds the chunk if it is the next one, and returns the message once that is whole."""
        if not chunk.offset:
            if (size := whole_size(chunk)) > most_bytes:
                raise PayloadError(f"a parcel of {size} bytes, where the model allows {most_bytes}")
            self.unfinished, self._expected = np.empty(size, np.uint8), (chunk.serial, 0)
        body = self.unfinished
        if body is None or (chunk.serial, chunk.offset) != self._expected:
            return None
        data = np.frombuffer(chunk.data, np.uint8)
        if (end := chunk.offset + data.size) > body.size:
            raise PayloadError("a parcel longer than its first chunk says")
        body[chunk.offset : end], self._expected = data, (chunk.serial, end)
        if self._doing:
            log_transfer(self._doing, chunk.offset, end, body.size)
        if end < body.size:
            return None
        self.unfinished = None
        return body
