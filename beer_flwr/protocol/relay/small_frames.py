"""What a relay does for a node that reads its frames into a buffer of a few kilobytes."""

from collections.abc import Iterator

from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import cut_small

_GRANT_BYTES, _BYTES_A_LINK = 4 << 10, 128
_WORDS = 256


def frames_of(chunk: pb.Chunk, links: int) -> Iterator[pb.RelayFrame]:
    """Cuts a chunk into small frames, for a node with so many links.

    A grant cannot be cut, so one that is longer than any honest grant is dropped.
    """
    if not chunk.HasField("grant"):
        yield from (pb.RelayFrame(chunk=piece) for piece in cut_small(chunk))
    elif chunk.ByteSize() <= _GRANT_BYTES + _BYTES_A_LINK * links:
        yield pb.RelayFrame(chunk=chunk)


def shorten(view: pb.View) -> None:
    view.paused, view.notice = view.paused[:_WORDS], view.notice[:_WORDS]
