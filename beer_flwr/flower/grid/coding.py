"""What both ends of a BeerGrid compute, equal to the bit.

The strategy sends the model `x`. A node holds `h`, a backlog `e`, and an estimate `g` of its own
updates. The server has a copy of each node's `h` and `g`.

    down:   h -= C(h - x)
    train:  u = (h - ahead * e) - train(h - ahead * e)
    up:     q = C(e + u - g);  v = g + q;  e += u - v;  g += beta * q

The strategy is handed `x - v` as the node's model, with `v` scaled down if it is longer than `u`.
So a bound that the node has put on its update, as for privacy, still holds.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from beer_flwr.core.compressors import LOWRANK, make_codec
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Tensor, Vector, rows_are_cheap
from beer_flwr.errors import PayloadError
from beer_flwr.flower.arrays import Arrays, from_record, to_record

FORMAT = 3
ORDER, ANSWER = "beer.order", "beer.answer"  # the records that we add to a message and its reply

AHEAD, BETA = 0.7, 0.1

Outline = list[str]
"""For each array of a record, "TYPE:NAME". The type is empty for one that travels as it is."""

_TYPES = {np.dtype(kind).name: kind for kind in (np.float16, np.float32, np.float64)}
codec_of = lru_cache(64)(make_codec)


def head_of(content: RecordDict, key: str) -> Any:
    """Takes our record out of a message's content."""
    head = content.config_records.pop(key)
    if head.get("format") != FORMAT:
        raise PayloadError(
            "a message in another format. Install one version of beer-flwr on every machine"
        )
    return head


def make_head(**fields: Any) -> ConfigRecord:
    """Our record for a message's content."""
    return ConfigRecord({"format": FORMAT, **fields})


@dataclass(frozen=True)
class SplitRecord:
    """A record, split into the `arrays` that can be compressed and the `rest`."""

    arrays: Arrays
    rest: ArrayRecord
    outline: Outline

    @classmethod
    def of(cls, record: ArrayRecord, wanted: Callable[[str, Array], bool]) -> "SplitRecord":
        arrays = {
            name: array
            for name, array in from_record(record, strict=False).items()
            if wanted(name, array) and array.dtype.name in _TYPES and _fits_float32(array)
        }
        rest = ArrayRecord({name: array for name, array in record.items() if name not in arrays})
        outline = [f"{arrays[name].dtype.name if name in arrays else ''}:{name}" for name in record]
        return cls(arrays, rest, outline)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(
            Tensor(name, array.shape, by_row=rows_are_cheap(array.shape))
            for name, array in self.arrays.items()
        )

    @cached_property
    def vector(self) -> Vector:
        return self.layout.flatten(self.arrays)


@np.errstate(over="ignore")
def _fits_float32(array: Array) -> bool:
    return is_finite(array.astype(np.float32, copy=False))


@np.errstate(over="ignore")
def joined(outline: Outline, arrays: Arrays, rest: ArrayRecord) -> ArrayRecord:
    """The record that `SplitRecord.of` has split, in its order and types."""
    entries = [entry.split(":", 1) for entry in outline]
    floats = to_record({name: arrays[name].astype(_TYPES[t]) for t, name in entries if t})
    return ArrayRecord({name: (floats if dtype else rest)[name] for dtype, name in entries})


@dataclass
class VectorCodec:
    """Codes the vectors of one direction between server and node. `hints` is its memory."""

    layout: Layout
    hints: Arrays = field(default_factory=dict)
    encoded: int = 0  # how many vectors

    def observe(self, model: Vector, update: Vector) -> None:
        """Shows the encoder the receiver's model and what is new, without any backlog."""
        codec_of(f"{LOWRANK}:100%", self.layout).observe(model, update, self.hints)

    def encode(self, vector: Vector, compressor: str, exact: Collection[str]) -> bytes:
        self.encoded += 1
        codec, seed = codec_of(compressor, self.layout), np.array(self.encoded, np.uint64)
        return codec.compress(vector, seed, self.hints, exact=exact).tobytes()

    def decode(self, payload: bytes, compressor: str) -> Vector:
        vector = np.empty(self.layout.size(), np.float32)
        codec_of(compressor, self.layout).sum_all(vector, [np.frombuffer(payload, np.uint8)], [1])
        return vector


@dataclass
class SharedState:
    """What a node and the server both hold once the message numbered `serial` is answered."""

    codec: VectorCodec  # for what the holder sends
    outline: Outline  # of the last model that travelled whole
    model: Vector  # h
    estimate: Vector  # g
    serial: int
