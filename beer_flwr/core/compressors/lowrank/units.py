"""Finds the rows and columns that are in other units than the rest of their tensor."""

import math

import numpy as np

from beer_flwr.core.compressors.lowrank.bands import Bands
from beer_flwr.core.compressors.lowrank.parts import MAX_EXPONENT, Exponents, Hints, Levels, Part
from beer_flwr.core.layout import Array, Vector

_SWEEPS = 4  # at most. Rows are measured in the columns' units, and columns in the rows'
_BAND = 1.1  # in powers of 4
_ENOUGH_VALUES = 16  # to tell a line's size. A shorter line is averaged over several rounds


def note_idle_lines(name: str, update: Vector, hints: Hints) -> None:
    """Notes the lines without an update. Their shrinking backlog says nothing of their unit."""
    is_zero = update == 0
    for axis in (0, 1):
        hints[f"idle/{axis}/{name}"] = is_zero.all(axis=1 - axis)


def balance(name: str, matrix: Vector, peak: float, hints: Hints) -> Exponents:
    """The powers of 4 that bring each line within about a factor 4 of the median line.

    A line keeps the last round's exponent while that will do, so its backlog gains weight as it
    grows. With a fresh exponent in each round, a line that waits would never look more urgent.
    """
    shrink = np.float32(2.0 ** -math.frexp(peak)[1])
    squares = Bands(matrix, lambda _, band: np.square(small := band * shrink, out=small))
    rounds = int(hints.get(f"rounds/{name}", 0)) + 1
    hints[f"rounds/{name}"] = np.array(rounds)
    exponents = [
        hints.setdefault(f"exponents/{axis}/{name}", np.zeros(count, np.int16))
        for axis, count in enumerate(matrix.shape)
    ]
    for turn in range(2 * _SWEEPS):
        axis, has_changed = 1 - turn % 2, False
        if matrix.shape[axis] > 1:
            weights = np.ldexp(np.float32(1), -4 * exponents[1 - axis])
            energies = squares.times(weights[None], 1 - axis)[0]
            energies[hints.get(f"idle/{axis}/{name}", False)] = 0
            usual = hints.setdefault(f"sizes/{axis}/{name}", np.ones(len(energies), np.float32))
            has_changed = _adjust(exponents[axis], usual, energies, len(weights), rounds)
        if turn and not has_changed:
            break
    return Exponents(*map(_unless_zero, exponents))


def _adjust(exponents: Levels, usual: Vector, energies: Vector, length: int, rounds: int) -> bool:
    """Updates `exponents` and the `usual` sizes, and returns whether an exponent has changed."""
    known = energies.nonzero()[0]
    if not known.size:
        return False
    sizes = _over_median(np.ldexp(energies[known], -4 * exponents[known], dtype=np.float64))
    values = min(rounds * length, _ENOUGH_VALUES)
    if length < values:
        last = usual[known]
        sizes = _over_median(last + length / values * (sizes - last))
    quiet = -_BAND - 3 / values**2  # a few values are often tiny by chance
    odd = ((sizes > 16**_BAND) | (sizes < 16**quiet)).nonzero()[0]
    if odd.size:
        offsets = np.log2(sizes[odd]) / 4
        # A loud line stays as loud as it may, since it has most of the plain energy.
        changes = np.where(offsets > 0, np.ceil(offsets - _BAND), np.rint(offsets))
        sizes[odd] *= np.exp2(-4 * changes)
        exponents[known[odd]] = (exponents[known[odd]] + changes).clip(-MAX_EXPONENT, MAX_EXPONENT)
    usual[known] = sizes
    return bool(odd.size)


def _over_median(sizes: Array) -> Array:
    middle = len(sizes) // 2
    ratios: Array = sizes / np.partition(sizes, middle)[middle]
    return ratios


def attach(part: Part, exponents: Exponents, shape: tuple[int, ...]) -> Part:
    """The part with the exponents of the lines that it touches. The others' would waste bytes."""
    needed = []
    for axis, own in enumerate(exponents):
        if own is not None:
            touched = np.zeros(len(own), bool)
            if part.direct:
                touched |= part.direct.levels.any(axis=1 - axis)
            if factors := part.factors:
                is_long = (shape[0] > shape[1]) == (axis == 0)
                touched |= (factors.coefficients if is_long else factors.directions).any(axis=0)
                touched |= is_long and factors.patch > 1
            own = _unless_zero(own * touched)
        needed.append(own)
    return part._replace(exponents=Exponents(*needed))


def _unless_zero(exponents: Levels | None) -> Levels | None:
    return exponents if exponents is not None and np.count_nonzero(exponents) else None
