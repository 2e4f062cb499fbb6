"""Adds the values that a part stands for to a tensor. The compiled twin is expand.c."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors.lowrank import patches, stream
from beer_flwr.core.compressors.lowrank.parts import Factors, Part, Shape, scale_of
from beer_flwr.core.layout import Array, Payload, Vector
from beer_flwr.errors import PayloadError


def add(
    total: Vector, shapes: Array, terms: Sequence[tuple[Payload, float]], *, from_zero: bool
) -> int:
    """Adds streams times their weights. Returns the index of an invalid one, or their count."""
    if from_zero:
        total.fill(0)
    own = [Shape(*shape) for shape in shapes.tolist()]
    stretches = np.split(total, list(accumulate(shape.size for shape in own)))
    for index, (content, weight) in enumerate(terms):
        try:
            for part, stretch, shape in zip(
                stream.read(own, content), stretches, own, strict=False
            ):
                _add_part(stretch.reshape(shape), part, weight)
        except PayloadError:
            return index
    return len(terms)


def _add_part(matrix: Vector, part: Part, weight: float) -> None:
    if part.exact is not None:
        add_scaled(matrix, part.exact.reshape(matrix.shape), weight)
    if part.factors:
        product, unit = _product(part.factors, is_tall=matrix.shape[0] > matrix.shape[1])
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
