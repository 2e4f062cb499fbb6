"""Sparse ternary compression (Sattler, Wiedemann, Müller and Samek, 2019), for the `stc` baseline.

The largest values by magnitude all become plus or minus their mean magnitude. A payload is that
magnitude as float32, and then bits: the signs, and the gaps between the places in Golomb-Rice code,
with all remainders first and then all quotients in unary.
"""

import math
from collections.abc import Sequence

import numpy as np

from beer_flwr.core.compressors import Codec, Payload, bits
from beer_flwr.core.layout import Array, Vector
from beer_flwr.core.random import Seeds

_LOG_OF_GOLDEN_RATIO = math.log((1 + 5**0.5) / 2)


class SparseTernary(Codec):
    def __init__(self, dimension: int, share: float) -> None:
        self._count = count = math.ceil(share * dimension)
        self.alpha = count / dimension
        # The best width of a remainder, if the places were random.
        self._width = max(0, 1 + math.floor(math.log2(_LOG_OF_GOLDEN_RATIO / self.alpha)))
        self.size = 4 + bits.packed_size(count * (self._width + 2) + (dimension >> self._width))

    def compress(self, z: Vector, seed: Seeds, hints: dict[str, Array]) -> Payload:
        places = np.sort(np.argpartition(np.abs(z), -self._count)[-self._count :])
        gaps = np.diff(places, prepend=-1) - 1
        remainders = gaps[:, None] >> np.arange(self._width) & 1
        stops = np.cumsum((gaps >> self._width) + 1) - 1
        unary = np.bincount(stops)
        flags = np.concatenate([z[places] < 0, remainders.ravel(), unary])
        magnitude = np.abs(z[places]).mean(dtype=np.float64)
        return np.concatenate([bits.to_bytes(magnitude, "<f4"), bits.pack_flags(flags)])

    def add_all(self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float]) -> None:
        count, width = self._count, self._width
        for payload, weight in zip(payloads, weights, strict=True):
            value = np.float32(weight) * bits.from_bytes(payload[:4], "<f4")[0]
            flags = bits.unpack_flags(payload[4:], 8 * (payload.size - 4))
            signs, remainders, unary = np.split(flags, [count, count * (1 + width)])
            gaps = (np.diff(np.flatnonzero(unary), prepend=-1) - 1) << width
            gaps += remainders.reshape(count, width) @ (1 << np.arange(width))
            total[np.cumsum(gaps + 1) - 1] += np.where(signs, -value, value)
