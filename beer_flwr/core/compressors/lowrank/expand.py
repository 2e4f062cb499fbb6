"""Adds the values that a part stands for to a tensor. The compiled twin is expand.c."""

import math

import numpy as np

from beer_flwr.core.compressors.lowrank import native, patches
from beer_flwr.core.compressors.lowrank.parts import Direct, Factors, scale_of
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Vector


def add_factors(matrix: Vector, factors: Factors, weight: float) -> bool:
    """Whether the sums are finite."""
    if native.is_built():
        return native.add_factors(matrix, factors, weight)
    scales = np.array([scale_of(gain) for gain in factors.gains.tolist()])
    lines = patches.restore(factors.coefficients, factors.patch) * scales[:, None]
    tops = np.abs(factors.directions).max(axis=1, initial=1)
    bound = np.cumsum(tops * np.abs(lines).max(axis=1))[-1]
    # In this unit every partial sum is an integer below 2^24, so any BLAS gives the same bits.
    unit = math.ldexp(1, math.frexp(bound)[1] - 24)
    left, right = factors.directions.astype(np.float32), np.trunc(lines / unit).astype(np.float32)
    product = right.T @ left if matrix.shape[0] > matrix.shape[1] else left.T @ right
    product += 0  # a BLAS may give -0.0
    return add_scaled(matrix, product, weight * unit)


def add_direct(matrix: Vector, direct: Direct, weight: float) -> bool:
    levels = direct.levels.reshape(matrix.shape).astype(np.float32)
    return add_scaled(matrix, levels, weight * scale_of(direct.gain))


def add_scaled(total: Vector, values: Vector, scale: float) -> bool:
    """Overwrites `values`."""
    with np.errstate(all="ignore"):
        values *= np.float32(scale)
        total += values
    return is_finite(total)
