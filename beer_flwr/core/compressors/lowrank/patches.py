"""The cosine transform of square patches, which gathers a smooth line's energy in a few values.

The longer side of a weight matrix often runs over pixels, or over the taps of square filters.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from beer_flwr.core.compressors.lowrank.parts import MAX_PATCH, Levels
from beer_flwr.core.layout import Array, Vector

_ONE = 2**15  # the integer that stands for 1 in the basis
_MIN_LIKENESS = 0.1


@cache
def basis(side: int) -> NDArray[np.float64]:
    """The orthonormal DCT-II in multiples of 2^-15, with a row for each frequency."""
    frequency, place = np.ogrid[:side, :side]
    cosines = np.cos(np.pi * frequency * (2 * place + 1) / (2 * side))
    rounded: Array = np.rint(_ONE * np.sqrt(np.where(frequency, 2, 1) / side) * cosines)
    return rounded / _ONE


@cache
def _order(side: int) -> NDArray[np.intp]:
    """The places of a patch's frequencies, from the lowest to the highest."""
    return np.argsort(np.add.outer(np.arange(side), np.arange(side)).ravel(), kind="stable")


@cache
def _whole_basis(side: int) -> Vector:
    return np.kron(basis(side), basis(side))[_order(side)].astype(np.float32)


def transform(lines: Vector, side: int) -> Vector:
    """Each line's lowest frequency for all of its patches, then the next, and so on."""
    count, area = len(lines), side * side
    if side == 1:
        return lines
    if side <= 8:  # one product for a line is quicker than two for each small patch
        return (_whole_basis(side) @ lines.reshape(count, -1, area).mT).reshape(lines.shape)
    cosines = basis(side).astype(np.float32)
    spectra = (cosines @ lines.reshape(-1, side, side) @ cosines.T).reshape(count, -1, area)
    return np.ascontiguousarray(spectra.mT[:, _order(side)]).reshape(lines.shape)


def restore(levels: Levels, side: int) -> NDArray[np.float64]:
    """Undoes `transform`. No sum is rounded, so their order does not matter."""
    spectra = np.empty((len(levels), levels.shape[1] // side**2, side**2))
    spectra[..., _order(side)] = levels.reshape(len(levels), side**2, -1).mT
    return (basis(side).T @ spectra.reshape(-1, side, side) @ basis(side)).reshape(levels.shape)


def possible_sides(length: int) -> list[int]:
    return [side for side in range(2, MAX_PATCH + 1) if length % side**2 == 0]


def likeness(lines: Vector, sides: list[int]) -> Vector:
    """For each side, how much a value resembles the one below it in a patch of that side."""
    flat = lines.ravel()
    products = [flat[side:] @ flat[:-side] * (1 - 1 / side) for side in sides]
    scores: Vector = np.array(products, np.float32) / (flat @ flat)
    return scores


def best_side(scores: Vector, sides: list[int]) -> int:
    best = int(scores.argmax())
    return sides[best] if scores[best] > _MIN_LIKENESS else 1
