"""Compressors that send `count` coordinates or blocks, and leave the rest at zero."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.compressors import bits
from beer_flwr.core.compressors.base import Compressor, Payload
from beer_flwr.core.compressors.dense import Sign, block_means, nearest_exponents
from beer_flwr.core.layout import BLOCK, Array, Layout, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.errors import PayloadError


def _largest(magnitudes: Vector, count: int) -> Array:
    """Marks the `count` largest values of each row. Among equals, the lowest index wins."""
    cut = np.partition(magnitudes, -count, axis=-1)[..., -count, None]
    marks: Array = magnitudes >= cut
    if np.count_nonzero(marks) > count * cut.size:
        ties = magnitudes == cut
        later = ties[..., ::-1].cumsum(axis=-1, dtype=np.int32)[..., ::-1]
        marks &= ~ties | (later > marks.sum(axis=-1, keepdims=True) - count)
    return marks


class _Sparse(Compressor):
    """The payload is the chosen values as float32, then whatever tells their places."""

    def __init__(self, layout: Layout, count: int) -> None:
        super().__init__(layout)
        self._count = count
        self.alpha = count / self.dimension

    def _gather(self, z: Vector, indices: Array, *places: Payload) -> Payload:
        values = z.take(self._flat(indices))
        return np.concatenate([bits.to_bytes(values, "<f4"), *places], axis=-1)

    def _expand(self, payload: Payload) -> Vector:
        z = np.zeros((*payload.shape[:-1], self.dimension), np.float32)
        values = bits.from_bytes(payload[..., : 4 * self._count], "<f4")
        z.ravel()[self._flat(self._indices(payload[..., 4 * self._count :]))] = values
        return z

    def _flat(self, indices: Array) -> Array:
        """The indices into all rows laid end to end, which is far quicker than along an axis."""
        rows = np.arange(indices.size // self._count).reshape(*indices.shape[:-1], 1)
        flat: Array = indices + rows * self.dimension
        return flat

    @abstractmethod
    def _indices(self, places: Payload) -> Array: ...


class TopK(_Sparse):
    """The largest values by magnitude.

    Indices are in Elias-Fano code: the low bits of each, then the high bits in unary. That is
    within a bit per index of their entropy, at a fixed size.
    """

    def __init__(self, layout: Layout, count: int) -> None:
        super().__init__(layout, count)
        self._low_width = (self.dimension // count).bit_length() - 1
        self._high_flags = count + ((self.dimension - 1) >> self._low_width)
        self._low_size = bits.packed_size(count, self._low_width)
        self.size = 4 * count + self._low_size + bits.packed_size(self._high_flags)

    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        indices = self._positions(_largest(np.abs(z), self._count))
        high = np.zeros((*z.shape[:-1], self._high_flags), np.bool_)
        np.put_along_axis(high, (indices >> self._low_width) + np.arange(self._count), True, -1)
        low = bits.pack_integers(indices, self._low_width)
        return self._gather(z, indices, low, bits.pack_flags(high))

    def _indices(self, places: Payload) -> Array:
        high = bits.unpack_flags(places[..., self._low_size :], self._high_flags)
        indices = (self._positions(high) - np.arange(self._count)) << self._low_width
        indices |= bits.unpack_integers(places, self._count, self._low_width)
        if (indices[..., 1:] <= indices[..., :-1]).any() or indices[
            ..., -1
        ].max() >= self.dimension:
            raise PayloadError("a top-k payload with indices out of order or out of range")
        return indices

    def _positions(self, flags: Array) -> Array:
        """The positions of the `count` flags that are set in each row."""
        found, starts = np.flatnonzero(flags), np.arange(0, flags.size + 1, flags.shape[-1])
        if (np.diff(found.searchsorted(starts)) != self._count).any():
            raise PayloadError(f"a top-k payload that does not hold {self._count} indices")
        return (found.reshape(-1, self._count) - starts[:-1, None]).reshape(*flags.shape[:-1], -1)

    def gamma(self, lmax: float) -> float:
        return min(0.8, 2 * self.alpha)


class RandomK(_Sparse):
    """Unscaled values at places drawn from a seed, which follows them.

    The vector is cut into `count` even strata, turned by a random offset, and one place is drawn
    in each. Every coordinate is equally likely, and the draw needs no memory and no rejection.
    """

    draws = True

    def __init__(self, layout: Layout, count: int) -> None:
        super().__init__(layout, count)
        self.size = 4 * count + 8

    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        places = bits.to_bytes(seeds[..., None], "<u8")
        return self._gather(z, self._indices(places), places)

    def _indices(self, places: Payload) -> Array:
        draws = random.outputs(bits.from_bytes(places, "<u8")[..., 0], self._count + 1)
        bounds = np.arange(self._count + 1, dtype=np.uint64) * self.dimension // self._count
        drawn = bounds[:-1] + draws[..., 1:] % np.diff(bounds)
        return ((drawn + draws[..., :1] % self.dimension) % self.dimension).astype(np.intp)

    def gamma(self, lmax: float) -> float:
        return self.alpha / 2


class TopSign(Compressor):
    """`sign` for the blocks of the largest mean magnitude. The others get a scale of zero.

    All the scales are followed by `count` words, with the signs of the blocks that have a scale.
    They are ranked before rounding: with ties between equal scales broken blindly, runs diverge.
    """

    def __init__(self, layout: Layout, count: int) -> None:
        super().__init__(layout)
        self._count, self._sign = count, Sign(layout)
        self._share = count / layout.block_count
        self.scale_bytes = layout.block_count
        self.size = self.scale_bytes + count * BLOCK // 8
        self.alpha = self._share * 0.75 / BLOCK**2  # a block of one may displace a full one

    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        means = block_means(z, self.layout)
        scales = nearest_exponents(means) * _largest(means, self._count)
        flags = np.zeros((*scales.shape, BLOCK), np.bool_)
        flags[self._in_use(scales)] = (z < 0).ravel()
        words = bits.from_bytes(bits.pack_flags(flags.reshape(*z.shape[:-1], -1)), "<u4")
        sent = np.take_along_axis(words * (scales > 0), self._senders(scales), axis=-1)
        return np.concatenate([scales, bits.to_bytes(sent, "<u4")], axis=-1)

    def add(self, copy: Vector, payload: Payload) -> None:
        self._require_size(payload)
        self._sign.add(copy, self._as_sign(payload))

    def _expand(self, payload: Payload) -> Vector:
        return self._sign.decode(self._as_sign(payload))

    def _as_sign(self, payload: Payload) -> Payload:
        scales = payload[..., : self.scale_bytes]
        if (np.count_nonzero(scales, axis=-1) > self._count).any():
            raise PayloadError(f"a topsign payload with more than {self._count} scales")
        words = np.zeros(scales.shape, np.uint32)
        sent = bits.from_bytes(payload[..., self.scale_bytes :], "<u4")
        np.put_along_axis(words, self._senders(scales), sent, axis=-1)
        flags = bits.unpack_flags(
            bits.to_bytes(words * (scales > 0), "<u4"), self.scale_bytes * BLOCK
        )
        flags = flags.reshape(*scales.shape, BLOCK)[self._in_use(scales)]
        signs = bits.pack_flags(flags.reshape(*scales.shape[:-1], self.dimension))
        return np.concatenate([scales, signs], axis=-1)

    def _senders(self, scales: Payload) -> Array:
        """The block of each word. Spare words fall to blocks without a scale."""
        return np.argsort(scales == 0, axis=-1, kind="stable")[..., : self._count]

    def _in_use(self, scales: Payload) -> Array:
        """Which bits of each block's word stand for a value."""
        return np.broadcast_to(self._places, (*scales.shape, BLOCK))

    @cached_property
    def _places(self) -> Array:
        return np.arange(BLOCK) < self.layout.block_lengths[:, None]

    def gamma(self, lmax: float) -> float:
        return self._sign.gamma(lmax) * min(1, 2 * self._share)
