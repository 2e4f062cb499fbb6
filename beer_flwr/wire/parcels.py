"""What neighbours send each other: parcels, cut into chunks and put together again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from beer_flwr.core.compressors import Payload
from beer_flwr.core.layout import Layout, Role
from beer_flwr.core.recipe import Recipe
from beer_flwr.core.step import Compressors, Delta
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, decode_vector, encode_vector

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


def encode_delta(delta: Delta, checksum: int | None = None) -> Parcel:
    return Parcel.of(
        pb.Header(delta=pb.Delta(round=delta.round, checksum=checksum)),
        delta.q_h,
        NOTHING if delta.q_g is None else delta.q_g,
        encode_vector(delta.buffers),
    )


def decode_delta(parcel: Parcel) -> Delta:
    q_h, q_g, buffers = parcel.parts
    return Delta(parcel.header.delta.round, q_h, q_g if q_g.size else None, decode_vector(buffers))


class Sizes:
    """The sizes that each part of a parcel may have in a run."""

    def __init__(self, layout: Layout, recipe: Recipe) -> None:
        self._recipe = recipe
        self._compressors = Compressors(recipe, layout)
        self._trained, self._buffers, self._frozen = (4 * layout.size(role) for role in Role)
        self._passed: set[tuple[object, ...]] = set()  # a relay checks every chunk

    def check(self, header: pb.Header) -> None:
        kind = header.WhichOneof("kind")
        shape = (kind, header.delta.round <= self._recipe.rounds, *header.sizes)
        if shape in self._passed:
            return
        tracking = self._recipe.tracking
        allowed: list[tuple[int, ...]]
        match kind:
            case "sync":
                allowed = []
            case "model":
                allowed = [(0, self._trained), (self._buffers,), (0, self._frozen)]
            case "snapshot":
                allowed = [(0, self._trained), (0, self._trained * tracking), (self._buffers,)]
            case "delta":
                size = self._compressors[header.delta.round].size
                tracking &= header.delta.round <= self._recipe.rounds
                allowed = [(size,), (0, size * tracking), (self._buffers,)]
            case _:
                raise PayloadError("a parcel of a kind that does not travel along links")
        if len(header.sizes) != len(allowed) or any(
            size not in choices for size, choices in zip(header.sizes, allowed, strict=True)
        ):
            raise PayloadError(
                f"a {kind} with parts of {header.sizes[:4]} bytes, "
                f"where the model allows {[max(choices) for choices in allowed]}"
            )
        self._passed.add(shape)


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
