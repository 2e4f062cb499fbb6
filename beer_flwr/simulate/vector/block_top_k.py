"""The compression of the `sparseloco` baseline: the largest values of each block, in 2 bits each.

A block is 64 by 64 values of a matrix, or 4,096 of a vector. A tensor's chosen values fall into
four bins, by their sign and by whether they are above the mean magnitude, and each becomes the mean
of its bin. A payload is their count as uint32, each tensor's four means as float32, and then bits:
the bins, and the places. Zeros are never sent.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from beer_flwr.core.compressors import Codec, Payload, bits
from beer_flwr.core.layout import Array, Layout, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.simulate.vector.places import decode_places, encode_places, remainder_width

_SIDE, _BINS = 64, 4


class BlockTopK(Codec):
    def __init__(self, layout: Layout, share: float) -> None:
        self._layout, self.alpha, self._width = layout, share, remainder_width(share)
        sizes = [view.size for view in layout.views(np.empty(layout.size(), np.float32)).values()]
        self._starts = np.cumsum([0, *sizes[:-1]])
        self._head = 4 + 4 * _BINS * len(sizes)
        self.size = self._head + bits.packed_size(layout.size() * (self._width + 3))

    def compress(
        self,
        z: Vector,
        seed: Seeds,
        hints: dict[str, Array],
        *,
        exact: Collection[str] = (),
        flush: bool = False,
    ) -> Payload:
        tensors = zip(self._starts, self._layout.views(z).values(), strict=True)
        chosen = [start + _largest(tensor, self.alpha) for start, tensor in tensors]
        bins, means = zip(*(_binned(z[places]) for places in chosen), strict=True)
        codes = np.concatenate(bins)
        places = encode_places(np.concatenate(chosen), self._width)
        flags = bits.pack_flags(np.concatenate([codes & 1, codes >> 1, places]))
        head = bits.to_bytes(np.array(codes.size), "<u4"), bits.to_bytes(np.ravel(means), "<f4")
        return np.concatenate([*head, flags])

    def add_all(self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float]) -> None:
        for payload, weight in zip(payloads, weights, strict=True):
            count = int(bits.from_bytes(payload[:4], "<u4")[0])
            means = bits.from_bytes(payload[4 : self._head], "<f4").reshape(-1, _BINS)
            flags = bits.unpack_flags(payload[self._head :], 8 * (payload.size - self._head))
            low, high, rest = np.split(flags, [count, 2 * count])
            places = decode_places(rest, count, self._width)
            tensors = np.searchsorted(self._starts, places, "right") - 1
            total[places] += np.float32(weight) * means[tensors, low + 2 * high]


def _largest(tensor: Array, share: float) -> Array:
    """The flat places of that share of each block, in rising order."""
    is_matrix = tensor.ndim > 1 and tensor.size > 0
    shape = (len(tensor), -1) if is_matrix else (1, tensor.size)
    magnitudes = np.abs(tensor).reshape(shape)
    height, width = (_SIDE, _SIDE) if is_matrix else (1, _SIDE**2)
    chosen = np.zeros(magnitudes.shape, bool)
    for top in range(0, len(chosen), height):
        for left in range(0, chosen.shape[1], width):
            where = np.s_[top : top + height, left : left + width]
            count = math.ceil(share * magnitudes[where].size)
            chosen[where].flat[np.argpartition(magnitudes[where], -count, None)[-count:]] = True
    return np.flatnonzero(chosen & (magnitudes > 0))


def _binned(values: Array) -> tuple[Array, Array]:
    """Each value's bin, and each bin's mean."""
    mean_magnitude = np.abs(values).sum(dtype=np.float64) / max(1, values.size)
    bins = (values < 0) + 2 * (np.abs(values) > mean_magnitude)
    counts = np.bincount(bins, minlength=_BINS)
    return bins, np.bincount(bins, values, _BINS) / np.maximum(1, counts)
