"""Adds the values that a stream stands for to its tensors. The compiled twin is expand.c."""

import math
from collections.abc import Sequence

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors.lowrank import patches, stream
from beer_flwr.core.compressors.lowrank.parts import Factors, Shape, scale_of
from beer_flwr.core.layout import Payload, Vector
from beer_flwr.errors import PayloadError


def add(total: Vector, shapes: Sequence[Shape], content: Payload, weight: float) -> None:
    """Adds a stream, times the weight, to its tensors, which `total` begins with."""
    for part, shape in zip(stream.read(shapes, content), shapes, strict=True):
        matrix, total = total[: shape.size].reshape(shape), total[shape.size :]
        if part.exact is not None:
            add_scaled(matrix, part.exact.reshape(shape), weight)
        if part.factors:
            product, unit = _product(part.factors, is_tall=shape.is_tall)
            add_scaled(matrix, part.exponents.scaled(product), weight * unit)
        if part.direct:
            levels = part.exponents.scaled(part.direct.levels.astype(np.float32))
            add_scaled(matrix, levels, weight * scale_of(part.direct.gain))


def _product(factors: Factors, *, is_tall: bool) -> tuple[Vector, float]:
    """The sum of the outer products in integers, and what 1 stands for."""
    lines = patches.restore(factors.coefficients, factors.patch) * factors.scales[:, None]
    tops = np.abs(factors.directions).max(axis=1, initial=1)
    bound = np.cumsum(tops * np.abs(lines).max(axis=1))[-1]
    # In this unit every partial sum is an integer below 2^24, so any BLAS gives the same bits.
    unit = math.ldexp(1, math.frexp(bound)[1] - 24)
    left, right = factors.directions.astype(np.float32), np.trunc(lines / unit).astype(np.float32)
    product = right.T @ left if is_tall else left.T @ right
    product += 0  # a BLAS may give -0.0
    return product, unit


def add_scaled(total: Vector, values: Vector, scale: float) -> None:
    with np.errstate(all="ignore"):
        kernels.chosen.descend(total, values, -scale)
    if not kernels.is_finite(total):
        raise PayloadError("a payload that is non-finite or overflows")
