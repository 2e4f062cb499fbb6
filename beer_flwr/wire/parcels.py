"""What neighbours send each other: parcels, cut into chunks and put together again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import contains

import numpy as np

from beer_flwr.core.compressors import Compressor, Payload
from beer_flwr.core.layout import Layout, Role
from beer_flwr.core.recipe import Recipe
from beer_flwr.core.step import Compressors, Delta
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, decode_vector, encode_vector
from beer_flwr.wire.packing import pack, unpack

# Small enough that a slow link shows a sign of life many times in a silence period.
CHUNK_BYTES = 32 << 10


@dataclass(frozen=True)
class Parcel:
    header: pb.Header
    parts: Sequence[Payload]

    @classmethod
    def of(cls, header: pb.Header, *parts: Payload) -> "Parcel":
        header.sizes[:] = [part.size for part in parts]
        return cls(header, parts)

    def chunks(self, serial: int) -> Iterator[pb.Chunk]:
        """At least one chunk. The caller addresses each."""
        for offset in range(0, max(1, sum(self.header.sizes)), CHUNK_BYTES):
            data = b"".join(piece.data for piece in _window(self.parts, offset, CHUNK_BYTES))
            header = None if offset else self.header
            yield pb.Chunk(serial=serial, offset=offset, header=header, data=data)


def _window(parts: Sequence[Payload], offset: int, length: int) -> Iterator[Payload]:
    """Views of the bytes `offset .. offset + length` of the parts laid end to end."""
    for part in parts:
        yield part[max(0, offset) : max(0, offset + length)]
        offset -= part.size


def encode_delta(
    delta: Delta, checksum: int | None = None, *, pack_as: Compressor | None = None
) -> Parcel:
    payloads = (
        NOTHING if payload is None else pack(payload, pack_as) if pack_as else payload
        for payload in (delta.q_h, delta.q_g)
    )
    header = pb.Header(delta=pb.Delta(round=delta.round, checksum=checksum))
    return Parcel.of(header, *payloads, encode_vector(delta.buffers))


def decode_delta(parcel: Parcel, compressor: Compressor) -> Delta:
    q_h, q_g, buffers = parcel.parts
    return Delta(
        parcel.header.delta.round,
        unpack(q_h, compressor.size),
        unpack(q_g, compressor.size) if q_g.size else None,
        decode_vector(buffers),
    )


class Sizes:
    """The sizes that each part of a parcel may have in a run."""

    def __init__(self, layout: Layout, recipe: Recipe) -> None:
        self._rounds = recipe.rounds
        trained, buffers, frozen = (4 * layout.size(role) for role in Role)
        compressors = Compressors(recipe, layout)
        training, closing = compressors.training.size, compressors.closing.size
        self._allowed: dict[str | None, Sequence[Sequence[int]]] = {
            "sync": [],
            "model": [(0, trained), (buffers,), (0, frozen)],
            "snapshot": [(0, trained), (0, trained * recipe.tracking), (buffers,)],
            "delta": [range(1, training + 1), range(training * recipe.tracking + 1), (buffers,)],
        }
        self._closing = [range(1, closing + 1), (0,), (buffers,)]

    def check(self, header: pb.Header) -> None:
        kind, sizes = header.WhichOneof("kind"), header.sizes
        allowed = self._closing if header.delta.round > self._rounds else self._allowed.get(kind)
        if allowed is None:
            raise PayloadError("a parcel of a kind that does not travel along links")
        if len(sizes) != len(allowed) or not all(map(contains, allowed, sizes)):
            raise PayloadError(
                f"a {kind} with parts of {sizes[:4]} bytes, "
                f"where the model allows {[choices[-1] for choices in allowed]}"
            )


class Assembly:
    """A parcel on its way in. Check the header's sizes first: this allocates them."""

    def __init__(self, first: pb.Chunk) -> None:
        self.serial = first.serial
        header = pb.Header()
        header.CopyFrom(first.header)  # a reference would keep the whole frame alive
        self.parcel = Parcel(header, [np.empty(size, np.uint8) for size in header.sizes])
        self._size = sum(header.sizes)
        self._filled = 0

    def add(self, chunk: pb.Chunk) -> bool:
        """Whether the parcel is now whole. A chunk that is not the next one is ignored."""
        if (chunk.serial, chunk.offset) != (self.serial, self._filled):
            return False
        data = np.frombuffer(chunk.data, np.uint8)
        if self._filled + data.size > self._size:
            raise PayloadError("a parcel longer than its header says")
        for piece in _window(self.parcel.parts, self._filled, data.size):
            piece[:], data = data[: piece.size], data[piece.size :]
            self._filled += piece.size
        return self._filled == self._size
