"""Rising places in a vector, as the gaps between them in Golomb-Rice code.

The bits are all remainders first, and then all quotients in unary.
"""

import math

import numpy as np

from beer_flwr.core.layout import Array

_LOG_OF_GOLDEN_RATIO = math.log((1 + 5**0.5) / 2)


def remainder_width(share: float) -> int:
    """The best one, if that share of the places were taken at random."""
    return max(0, 1 + math.floor(math.log2(_LOG_OF_GOLDEN_RATIO / share)))


def encode_places(places: Array, width: int) -> Array:
    gaps = np.diff(places, prepend=-1) - 1
    remainders = gaps[:, None] >> np.arange(width) & 1
    unary = np.bincount(np.cumsum((gaps >> width) + 1) - 1)
    return np.concatenate([remainders.ravel(), unary])


def decode_places(flags: Array, count: int, width: int) -> Array:
    remainders, unary = np.split(flags, [count * width])
    gaps = (np.diff(np.flatnonzero(unary), prepend=-1) - 1) << width
    gaps += remainders.reshape(count, width) @ (1 << np.arange(width))
    return np.asarray(np.cumsum(gaps + 1) - 1)
