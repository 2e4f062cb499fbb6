"""Compressors that refresh every coordinate in every message."""

import math

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.compressors import bits
from beer_flwr.core.compressors.base import Compressor, Payload
from beer_flwr.core.layout import BLOCK, Array, Layout, Vector
from beer_flwr.core.random import Seeds

_FLOAT32 = np.finfo(np.float32)
_PIECE = 2**14  # values, whose temporaries stay in the cache


class Uncompressed(Compressor):
    """Float32, as it is."""

    temporaries = 2

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.size = 4 * self.dimension
        self.alpha = 1.0

    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        return bits.to_bytes(z, "<f4")

    def _expand(self, payload: Payload) -> Vector:
        return bits.from_bytes(payload, "<f4")

    def gamma(self, lmax: float) -> float:
        return 0.8


class Sign(Compressor):
    """For each block the power of two nearest its mean magnitude, then a sign bit per value.

    The scale byte is a float32 exponent field, so decoding only moves bits.
    """

    temporaries = 3

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.scale_bytes = layout.block_count
        self._kernel_width = 1
        self.size = self.scale_bytes + bits.packed_size(self.dimension)
        self.alpha = 0.75 / BLOCK

    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        scales = nearest_exponents(block_means(z, self.layout))
        return np.concatenate([scales, bits.pack_flags(z < 0)], axis=-1)

    def _expand(self, payload: Payload) -> Vector:
        scales = payload[..., : self.scale_bytes].astype(np.uint32) << 23
        values = bits.unpack_flags(payload[..., self.scale_bytes :], self.dimension).astype(
            np.uint32
        )
        values <<= 31
        values |= np.repeat(scales, self.layout.block_lengths, axis=-1)
        return values.view(np.float32)

    def gamma(self, lmax: float) -> float:
        return min(0.7, 0.95 / lmax)


def block_means(z: Vector, layout: Layout) -> Vector:
    sums = np.add.reduceat(np.abs(z), layout.block_starts, axis=-1, dtype=np.float64)
    means: Vector = (sums / layout.block_lengths).astype(np.float32)
    return means


def nearest_exponents(means: Vector) -> Payload:
    exponents: Array = np.minimum((means.view(np.uint32) + 0x400000) >> 23, 254)
    return exponents.astype(np.uint8)


def _exact_step(step: Array, significant_bits: int, top_level: int) -> Vector:
    """`step` rounded up to so few bits that its product with any level is an exact float32."""
    clipped = np.clip(step, _FLOAT32.tiny, float(_FLOAT32.max) / top_level).astype(np.float32)
    spare = np.uint32((1 << (24 - significant_bits)) - 1)
    largest = (_FLOAT32.max / np.float32(top_level)).view(np.uint32) & ~spare
    rounded: Array = np.minimum((clipped.view(np.uint32) + spare) & ~spare, largest)
    return rounded.view(np.float32)


class Quantize(Compressor):
    """For each block a bfloat16 step, then each value's nearest multiple of it, in `width` bits.

    Two's complement reaches one level further below zero than above, so the step takes the sign
    that puts the block's largest value there.
    """

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__(layout)
        self._width = self._kernel_width = width
        self._top = 1 << (width - 1)
        self.scale_bytes = 2 * layout.block_count
        self.size = self.scale_bytes + bits.packed_size(self.dimension, width)
        self.alpha = max(0.75 / BLOCK, 1 - 1.02 * BLOCK / self._top**2)

    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        highest = np.maximum.reduceat(z, self.layout.block_starts, axis=-1)
        lowest = np.minimum.reduceat(z, self.layout.block_starts, axis=-1)
        steps = _exact_step(np.maximum(highest, -lowest) / self._top, 8, self._top)
        steps = np.where(highest > -lowest, -steps, steps)
        levels = z / np.repeat(steps, self.layout.block_lengths, axis=-1)
        np.clip(np.rint(levels, out=levels), -self._top, self._top - 1, out=levels)
        header = bits.to_bytes(steps.view(np.uint32) >> 16, "<u2")
        body = bits.pack_integers(levels.astype(np.min_scalar_type(-self._top)), self._width)
        return np.concatenate([header, body], axis=-1)

    def _expand(self, payload: Payload) -> Vector:
        steps = bits.from_bytes(payload[..., : self.scale_bytes], "<u2").astype(np.uint32) << 16
        values = np.repeat(steps.view(np.float32), self.layout.block_lengths, axis=-1)
        body = payload[..., self.scale_bytes :]
        values *= bits.unpack_integers(body, self.dimension, self._width, signed=True)
        return values

    def gamma(self, lmax: float) -> float:
        return 0.8 if self._width > 3 else min(0.7, 0.95 / lmax)


class Gsgd(Compressor):
    """Random dithering (QSGD), shrunk by `tau` to be contractive: one step, then the levels.

    From 3 bits on, at most one value can reach the top level, and the step's sign makes that one
    negative. So the `2^width + 1` levels fit in `width` bits.
    """

    temporaries = 11
    draws = True

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__(layout)
        self._top = 1 << (width - 1)
        self._width = width if width >= 3 else width + 1
        ratio = math.sqrt(self.dimension) / self._top
        self._tau = 1 + min(ratio**2, ratio)
        self.size = 4 + bits.packed_size(self.dimension, self._width)
        self.alpha = 1 / self._tau

    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        norm = np.sqrt(np.einsum("...i,...i->...", z, z, dtype=np.float64))[..., None]
        step = _exact_step(norm / (self._top * self._tau), 24 - self._width, self._top)
        highest = z.max(axis=-1, keepdims=True, initial=0)
        step = np.where(highest > -z.min(axis=-1, keepdims=True, initial=0), -step, step)
        levels = np.empty(z.shape, np.min_scalar_type(-(1 << self._width)))
        for start in range(0, self.dimension, _PIECE):
            ratios = z[..., start : start + _PIECE] / (step.astype(np.float64) * self._tau)
            sizes = np.abs(ratios) + random.uniform(seeds, ratios.shape[-1], start)
            levels[..., start : start + _PIECE] = np.copysign(sizes, ratios)  # rounds towards 0
        levels.clip(-self._top, min(self._top, (1 << (self._width - 1)) - 1), out=levels)
        body = bits.pack_integers(levels, self._width)
        return np.concatenate([bits.to_bytes(step, "<f4"), body], axis=-1)

    def _expand(self, payload: Payload) -> Vector:
        levels = bits.unpack_integers(payload[..., 4:], self.dimension, self._width, signed=True)
        values: Vector = levels.astype(np.float32)
        values *= bits.from_bytes(payload[..., :4], "<f4")
        return values

    def gamma(self, lmax: float) -> float:
        return min(0.8, 1 / self._tau)
