"""The compressors of the `stc` and `sparseloco` baselines, which send a few large values.

Each returns what the receiver would decode, and the bytes of the message. A message has a head of
whole bytes, then some bits for each value, and then the gaps between the values' places in
Golomb-Rice code.
"""

import math

import numpy as np

from beer_flwr.core.compressors.bits import packed_size
from beer_flwr.core.layout import Array, Layout, Vector

_LOG_OF_GOLDEN_RATIO = math.log((1 + 5**0.5) / 2)
_SIDE, _BINS = 64, 4


def sparse_ternary(z: Vector, share: float) -> tuple[Vector, int]:
    """The largest values become plus or minus their mean magnitude (Sattler et al., 2019).

    The head is that magnitude as float32, and a value's one bit is its sign.
    """
    count, decoded = math.ceil(share * z.size), np.zeros_like(z)
    places = np.sort(np.argpartition(np.abs(z), -count)[-count:])
    magnitude = np.abs(z[places]).mean(dtype=np.float64)
    decoded[places] = np.where(z[places] < 0, -magnitude, magnitude)
    return decoded, 4 + packed_size(count + _bits_of_places(places, count / z.size))


def block_top_k(z: Vector, layout: Layout, share: float) -> tuple[Vector, int]:
    """The largest values of each block of 64 by 64, or of 4,096 in a vector, in 2 bits each.

    A tensor's chosen values fall into four bins, by their sign and by whether they are above the
    mean magnitude, and each becomes the mean of its bin. The head is their count as uint32, and
    each tensor's four means as float32. Zeros are never sent.
    """
    tensors = layout.views(z).values()
    places = np.flatnonzero(np.concatenate([_largest(each, share).ravel() for each in tensors]))
    decoded, ends = np.zeros_like(z), np.cumsum([each.size for each in tensors])
    for own in np.split(places, np.searchsorted(places, ends[:-1])):
        decoded[own] = _means_of_bins(z[own])
    head = 4 + 4 * _BINS * len(tensors)
    return decoded, head + packed_size(2 * places.size + _bits_of_places(places, share))


def _bits_of_places(places: Array, share: float) -> int:
    """The length of the code of these rising places. Each gap has a remainder of a fixed width,
    and a quotient in unary."""
    # This width is the best one for places that are taken at random.
    width = max(0, 1 + math.floor(math.log2(_LOG_OF_GOLDEN_RATIO / share)))
    gaps = np.diff(places, prepend=-1) - 1
    return int(np.sum(width + (gaps >> width) + 1))


def _largest(tensor: Array, share: float) -> Array:
    """A mask of that share of each block, without any zeros."""
    is_matrix = tensor.ndim > 1 and tensor.size > 0
    magnitudes = np.abs(tensor).reshape((len(tensor), -1) if is_matrix else (1, tensor.size))
    height, width = (_SIDE, _SIDE) if is_matrix else (1, _SIDE**2)
    chosen: Array = np.zeros(magnitudes.shape, bool)
    for top in range(0, len(chosen), height):
        for left in range(0, chosen.shape[1], width):
            where = np.s_[top : top + height, left : left + width]
            count = math.ceil(share * magnitudes[where].size)
            chosen[where].flat[np.argpartition(magnitudes[where], -count, None)[-count:]] = True
    return np.asarray(chosen & (magnitudes > 0))


def _means_of_bins(values: Array) -> Array:
    """For each value, the mean of its bin."""
    mean_magnitude = np.abs(values).sum(dtype=np.float64) / max(1, values.size)
    bins = (values < 0) + 2 * (np.abs(values) > mean_magnitude)
    return np.asarray(np.bincount(bins, values)[bins] / np.bincount(bins)[bins])
