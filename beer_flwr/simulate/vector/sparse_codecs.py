"""The compressors of the `stc` and `sparseloco` baselines, which send a few large values.

Both code the values' places as the gaps between them, in Golomb-Rice code: all remainders first,
and then all quotients in unary.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from beer_flwr.core.compressors import Codec, Payload, bits
from beer_flwr.core.layout import Array, Layout, Vector

_LOG_OF_GOLDEN_RATIO = math.log((1 + 5**0.5) / 2)
_SIDE, _BINS = 64, 4


class SparseCodec(Codec):
    """A payload is a head of whole bytes and then bits: some for each value, and the places."""

    def __init__(self, share: float) -> None:
        self.alpha = share
        # This width of the remainders is the best one for places that are taken at random.
        self._width = max(0, 1 + math.floor(math.log2(_LOG_OF_GOLDEN_RATIO / share)))

    @abstractmethod
    def _decode(self, payload: Payload) -> tuple[Array, Array]:
        """The places and the values."""

    def add_all(self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float]) -> None:
        for payload, weight in zip(payloads, weights, strict=True):
            places, values = self._decode(payload)
            total[places] += np.float32(weight) * values

    def _pack(self, planes: list[Array], places: Array) -> Payload:
        """`planes` have one bit for each value, and `places` rise."""
        gaps = np.diff(places, prepend=-1) - 1
        remainders = gaps[:, None] >> np.arange(self._width) & 1
        unary = np.bincount(np.cumsum((gaps >> self._width) + 1) - 1)
        return bits.pack_flags(np.concatenate([*planes, remainders.ravel(), unary]))

    def _unpack(self, body: Payload, planes: int, count: int) -> tuple[Array, Array]:
        """The bit planes and the places of `count` values."""
        flags, width = bits.unpack_flags(body, 8 * body.size), self._width
        codes, remainders, unary = np.split(flags, [count * planes, count * (planes + width)])
        gaps = (np.diff(np.flatnonzero(unary), prepend=-1) - 1) << width
        gaps += remainders.reshape(count, width) @ (1 << np.arange(width))
        return codes.reshape(planes, count), np.cumsum(gaps + 1) - 1


class SparseTernary(SparseCodec):
    """The largest values become plus or minus their mean magnitude (Sattler et al., 2019).

    The head is that magnitude as float32, and a value's one bit is its sign.
    """

    def __init__(self, dimension: int, share: float) -> None:
        self._count = count = math.ceil(share * dimension)
        super().__init__(count / dimension)
        self.size = 4 + bits.packed_size(count * (self._width + 2) + (dimension >> self._width))

    def compress(self, z: Vector, *_: object, **__: object) -> Payload:
        places = np.sort(np.argpartition(np.abs(z), -self._count)[-self._count :])
        head = bits.to_bytes(np.abs(z[places]).mean(dtype=np.float64), "<f4")
        return np.concatenate([head, self._pack([z[places] < 0], places)])

    def _decode(self, payload: Payload) -> tuple[Array, Array]:
        magnitude = bits.from_bytes(payload[:4], "<f4")[0]
        [negative], places = self._unpack(payload[4:], 1, self._count)
        return places, np.where(negative, -magnitude, magnitude)


class BlockTopK(SparseCodec):
    """The largest values of each block of 64 by 64, or of 4,096 in a vector, in 2 bits each.

    A tensor's chosen values fall into four bins, by their sign and by whether they are above the
    mean magnitude, and each becomes the mean of its bin. The head is their count as uint32, and
    each tensor's four means as float32. Zeros are never sent.
    """

    def __init__(self, layout: Layout, share: float) -> None:
        super().__init__(share)
        sizes = [view.size for view in layout.views(np.empty(layout.size(), np.float32)).values()]
        self._layout, self._starts = layout, np.cumsum([0, *sizes[:-1]])
        self._head = 4 + 4 * _BINS * len(sizes)
        self.size = self._head + bits.packed_size(layout.size() * (self._width + 3))

    def compress(self, z: Vector, *_: object, **__: object) -> Payload:
        tensors = zip(self._starts, self._layout.views(z).values(), strict=True)
        chosen = [start + _largest(tensor, self.alpha) for start, tensor in tensors]
        bins, means = zip(*(_binned(z[places]) for places in chosen), strict=True)
        codes = np.concatenate(bins)
        head = bits.to_bytes(np.array(codes.size), "<u4"), bits.to_bytes(np.ravel(means), "<f4")
        return np.concatenate([*head, self._pack([codes & 1, codes >> 1], np.concatenate(chosen))])

    def _decode(self, payload: Payload) -> tuple[Array, Array]:
        count = int(bits.from_bytes(payload[:4], "<u4")[0])
        means = bits.from_bytes(payload[4 : self._head], "<f4").reshape(-1, _BINS)
        (low, high), places = self._unpack(payload[self._head :], 2, count)
        return places, means[np.searchsorted(self._starts, places, "right") - 1, low + 2 * high]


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
