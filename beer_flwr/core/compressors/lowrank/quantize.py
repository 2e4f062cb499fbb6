"""Rounds lines of values to levels, weighing the energy that each keeps against its bits.

One number, the step, sets the exchange rate for the whole model: a bit must keep
`PRICE * step**2` of energy. The compiled twin is quantize.c.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from beer_flwr.core.compressors.lowrank import native
from beer_flwr.core.compressors.lowrank.parts import (
    MAX_LEVEL,
    Levels,
    nearest_gain,
    scale_of,
)
from beer_flwr.core.layout import Vector

Doubles = NDArray[np.float64]

PRICE = 0.125
BUSY = 0.5  # in steps. No smaller value gets a level

_BLOCK = 32
_ROUNDING = 0.4  # below a half, since the smaller of two levels costs fewer bits
_LEVEL_BITS = 2.5  # for each doubling of a level
_LINE_BITS = 8.0  # for a gain and a flag
_COUNTS = range(_BLOCK + 1)
# The estimated bits of a block with so many levels other than zero: their number, places and signs.
_BLOCK_BITS = np.array([math.log2(math.comb(_BLOCK, n)) + n + 2 * (n > 0) for n in _COUNTS], "f4")
# The bits that a 1 costs more than a 0, by the number of busy values in its block. About every
# second busy value gets a level.
_PREMIUMS = np.array([max(0.5, 2 + math.log2((_BLOCK + 1) / max(n, 1) - 1)) for n in _COUNTS])
_THRESHOLDS = (0.5 + 0.045 * _PREMIUMS).astype(np.float32)  # the dead zone, in steps
_RULE = np.array([BUSY, _ROUNDING, _LEVEL_BITS, _LINE_BITS, *_THRESHOLDS, *_BLOCK_BITS], np.float32)


class Quantized(NamedTuple):
    """Rounded lines, with an entry or a row for each. One that keeps no energy is not sent."""

    levels: Levels
    scales: Doubles
    kept: Doubles
    bits: Doubles


def measure(values: Vector) -> tuple[float, float]:
    """The sum of the squares, and the largest magnitude."""
    if native.is_built():
        results = np.empty(2)
        native.call("measure", values, values.size, results)
        return results.item(0), results.item(1)
    sizes = _block_magnitudes(values)
    return _sum(np.square(sizes, dtype=np.float64)), float(sizes.max())


def quantize(
    lines: Vector,
    step: float,
    price: float,
    extra_bits: Doubles | None = None,
    gram: Doubles | None = None,
) -> Quantized:
    """Rounds each line, and drops it unless it pays `price` for its bits and its `extra_bits`.

    With `gram`, the lines are a matrix's products with directions that have this Gram matrix. Those
    need not be orthogonal: each line makes up for what the earlier ones have left.
    """
    count, length = lines.shape
    levels, results = np.empty(lines.shape, np.int16), np.zeros((3, count))
    quantized = Quantized(levels, results[0], results[1], results[2])
    if native.is_built():
        inputs = (lines, count, length, gram, extra_bits, step, price, _RULE)
        native.call("quantize", *inputs, levels, results)
        return quantized
    for k, line in enumerate(lines):
        weight = 1.0
        if gram is not None:
            weight = float(gram[k, k])
            for j in np.flatnonzero(quantized.kept[:k] * gram[k, :k]):
                line = line - np.float32(gram[k, j] * quantized.scales[j]) * levels[j]
        levels[k], sums = round_line(line, step, weight)
        results[:, k] = fit(sums, step, price, weight, 0 if extra_bits is None else extra_bits[k])
    return quantized


def fit(
    sums: Doubles, step: float, price: float, weight: float = 1, extra_bits: float = 0
) -> tuple[float, float, float]:
    """A line's best scale, the energy that it keeps and its bits, or zeros if it does not pay.

    `sums` are those of `round_line`.
    """
    dot, square, bits = sums.tolist()
    scale = scale_of(nearest_gain(dot / (square * weight))) if square else 0
    energy, bits = scale * (2 * dot - scale * weight * square), bits + _LINE_BITS + extra_bits
    return (scale, energy, bits) if energy > price * step * step * bits else (0, 0, 0)


def round_line(line: Vector, step: float, weight: float = 1) -> tuple[Levels, Doubles]:
    """The levels, and three sums: their products with the line and themselves, and their bits."""
    norm = math.sqrt(weight)
    step, inverse = step * norm, 1 / (scale_of(nearest_gain(step / norm)) * weight)
    if native.is_built():
        results = np.empty(line.shape, np.int16), np.empty(3)
        native.call("round_line", line, line.size, step, inverse, _RULE, *results)
        return results
    sizes = _block_magnitudes(line)
    candidates = (sizes > np.float32(BUSY) * np.float32(step)).sum(axis=1)
    is_sent = sizes > (_THRESHOLDS[candidates] * np.float32(step))[:, None]
    rounded = np.floor(np.clip(sizes * np.float32(inverse) + np.float32(_ROUNDING), 1, MAX_LEVEL))
    levels = rounded.astype(np.float64) * is_sent
    blocks = np.bincount(is_sent.sum(axis=1), minlength=_BLOCK + 1)
    octaves = int((np.frexp(rounded[is_sent])[1] - 1).sum())
    bits = float(np.cumsum(blocks * _BLOCK_BITS.astype(np.float64))[-1]) + octaves * _LEVEL_BITS
    signed = np.copysign(levels.ravel()[: line.size].reshape(line.shape), line).astype(np.int16)
    return signed, np.array([_sum(levels * sizes), _sum(levels * levels), bits])


def _block_magnitudes(values: Vector) -> Vector:
    sizes = np.zeros((-(-values.size // _BLOCK), _BLOCK), np.float32)
    np.abs(values.ravel(), out=sizes.ravel()[: values.size])
    return sizes


def _sum(blocks: Doubles) -> float:
    """Sums in the order of the compiled twin: down each lane, and then across the lanes."""
    return float(np.cumsum(blocks.sum(axis=0))[-1])
