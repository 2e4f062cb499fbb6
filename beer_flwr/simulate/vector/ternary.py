"""Sparse ternary compression (Sattler, Wiedemann, Müller and Samek, 2019), for the `stc` baseline.

The largest values by magnitude all become plus or minus their mean magnitude. A payload is that
magnitude as float32, and then bits: the signs, and the places.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from beer_flwr.core.compressors import Codec, Payload, bits
from beer_flwr.core.layout import Array, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.simulate.vector.places import decode_places, encode_places, remainder_width


class SparseTernary(Codec):
    def __init__(self, dimension: int, share: float) -> None:
        self._count = count = math.ceil(share * dimension)
        self.alpha = count / dimension
        self._width = remainder_width(self.alpha)
        self.size = 4 + bits.packed_size(count * (self._width + 2) + (dimension >> self._width))

    def compress(
        self,
        z: Vector,
        seed: Seeds,
        hints: dict[str, Array],
        *,
        exact: Collection[str] = (),
        flush: bool = False,
    ) -> Payload:
        places = np.sort(np.argpartition(np.abs(z), -self._count)[-self._count :])
        flags = np.concatenate([z[places] < 0, encode_places(places, self._width)])
        magnitude = np.abs(z[places]).mean(dtype=np.float64)
        return np.concatenate([bits.to_bytes(magnitude, "<f4"), bits.pack_flags(flags)])

    def add_all(self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float]) -> None:
        for payload, weight in zip(payloads, weights, strict=True):
            value = np.float32(weight) * bits.from_bytes(payload[:4], "<f4")[0]
            flags = bits.unpack_flags(payload[4:], 8 * (payload.size - 4))
            signs, places = np.split(flags, [self._count])
            total[decode_places(places, self._count, self._width)] += np.where(signs, -value, value)
