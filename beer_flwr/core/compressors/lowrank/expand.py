"""Adds the values that a part stands for to a tensor. The compiled twin is expand.c."""

import math

import numpy as np

from beer_flwr.core.compressors.lowrank import native, patches
from beer_flwr.core.compressors.lowrank.parts import Part, scale_of
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Vector


def add_part(matrix: Vector, part: Part, weight: float) -> bool:
    """Each function here returns whether the sums are finite."""
    if part.exact is not None:
        return add_scaled(matrix, part.exact.reshape(matrix.shape), weight)
    are_finite = not part.factors or add_factors(matrix, part, weight)
    if part.direct:
        levels = part.exponents.scale(part.direct.levels.reshape(matrix.shape).astype(np.float32))
        are_finite &= add_scaled(matrix, levels, weight * scale_of(part.direct.gain))
    return are_finite


def add_factors(matrix: Vector, part: Part, weight: float) -> bool:
    if native.is_built():
        return native.add_factors(matrix, part, weight)
    factors = part.factors
    assert factors
    scales = np.array([scale_of(gain) for gain in factors.gains.tolist()])
    lines = patches.restore(factors.coefficients, factors.patch) * scales[:, None]
    tops = np.abs(factors.directions).max(axis=1, initial=1)
    bound = np.cumsum(tops * np.abs(lines).max(axis=1))[-1]
    # In this unit every partial sum is an integer below 2^24, so any BLAS gives the same bits.
    unit = math.ldexp(1, math.frexp(bound)[1] - 24)
    left, right = factors.directions.astype(np.float32), np.trunc(lines / unit).astype(np.float32)
    product = right.T @ left if matrix.shape[0] > matrix.shape[1] else left.T @ right
    product += 0  # a BLAS may give -0.0
    return add_scaled(matrix, part.exponents.scale(product), weight * unit)


def add_scaled(total: Vector, values: Vector, scale: float) -> bool:
    """Overwrites `values`."""
    with np.errstate(all="ignore"):
        values *= np.float32(scale)
        total += values
    return is_finite(total)
