"""The cosine transform of square patches, which gathers a smooth line's energy in a few values.

The longer side of a weight matrix often runs over pixels, or over the taps of square filters.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from beer_flwr.core.compressors.lowrank.parts import MAX_PATCH, Hints, Levels
from beer_flwr.core.layout import Array, Tensor, Vector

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
    """The lines' spectra: the lowest frequency of all patches first, then the next, and so on."""
    count, area = len(lines), side * side
    if side == 1:
        return lines
    if side <= 8:  # one product for a line is quicker than two for each small patch
        columns = lines.reshape(count, -1, area).swapaxes(1, 2)
        return (_whole_basis(side) @ columns).reshape(lines.shape)
    cosines = basis(side).astype(np.float32)
    across = (lines.reshape(-1, side) @ cosines.T).reshape(-1, side, side)
    spectra = (cosines @ across).reshape(count, -1, area)
    return spectra.swapaxes(1, 2).take(_order(side), axis=1).reshape(lines.shape)


def restore(levels: Levels, side: int) -> Array:
    """Undoes `transform`. No sum is rounded, so their order does not matter."""
    if side == 1:
        return levels
    spectra = np.empty((len(levels), levels.shape[1] // side**2, side**2))
    spectra[..., _order(side)] = levels.reshape(len(levels), side**2, -1).swapaxes(1, 2)
    return (basis(side).T @ spectra.reshape(-1, side, side) @ basis(side)).reshape(levels.shape)


def choose_side(tensor: Tensor, lines: Vector, hints: Hints) -> int:
    """The side at which values most resemble those one row of a patch away, or else 1."""
    sides = _possible_sides(lines.shape[1])
    runs_over_rows = lines.shape[1] == tensor.shape[0]
    # The transform would smear values into an embedding's unused rows.
    if not sides or (runs_over_rows and (tensor.by_row or not lines[0].all())):
        return 1
    flat = lines.ravel()
    products = [flat[side:] @ flat[:-side] * (1 - 1 / side) for side in sides]
    scores = np.array(products) / (flat @ flat)
    # Averaged, since a round's input lacks the smooth part that the last round has sent.
    name = f"likeness/{tensor.name}"
    scores = hints[name] = 0.9 * hints.get(name, scores) + 0.1 * scores
    return sides[int(scores.argmax())] if scores.max() > _MIN_LIKENESS else 1


@cache
def _possible_sides(length: int) -> list[int]:
    return [side for side in range(2, MAX_PATCH + 1) if length % side**2 == 0]
