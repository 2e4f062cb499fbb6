"""Finds the rows and columns that are in other units than the rest of their tensor."""

import math

import numpy as np

from beer_flwr.core.compressors.lowrank.parts import MAX_EXPONENT, Exponents, Hints, Levels, Part
from beer_flwr.core.layout import Array, Vector

_SWEEPS = 4  # at most. Rows are measured in the columns' units, and columns in the rows'
_BAND = 1.1  # in powers of 4
_ENOUGH_VALUES = 16  # to tell a line's size. A shorter line is averaged over several rounds


def note_idle_lines(name: str, update: Vector, hints: Hints) -> None:
    """What is left of an idle line shrinks as it is sent, so it says nothing of the line's unit."""
    for axis in (0, 1):
        hints[f"idle/{axis}/{name}"] = np.logical_not(update.any(axis=1 - axis))


def balance(name: str, matrix: Vector, peak: float, hints: Hints) -> Exponents:
    """The powers of 4 that bring each line within about a factor 4 of the median line.

    A line keeps the last round's exponent while that will do, so its backlog gains weight as it
    grows. With a fresh exponent in each round, a line that waits would never look more urgent.
    """
    squares = matrix * np.float32(2.0 ** -math.frexp(peak)[1])
    squares *= squares
    rounds = hints[f"rounds/{name}"] = np.array(hints.get(f"rounds/{name}", 0) + 1)
    exponents = [
        hints.setdefault(f"exponents/{axis}/{name}", np.zeros(count, np.int16))
        for axis, count in enumerate(matrix.shape)
    ]
    for turn in range(2 * _SWEEPS):
        axis = 1 - turn % 2
        lines, own = squares.T if axis else squares, exponents[axis]
        count, length = lines.shape
        energies = lines @ np.ldexp(np.float32(1), -4 * exponents[1 - axis])
        energies[hints.get(f"idle/{axis}/{name}", [])] = 0
        known, has_changed = energies.nonzero()[0], False
        if count > 1 and known.size:
            sizes = np.ldexp(energies[known].astype(np.float64), -4 * own[known])
            sizes, values = _over_median(sizes), min(int(rounds) * length, _ENOUGH_VALUES)
            usual = hints.setdefault(f"sizes/{axis}/{name}", np.ones(count, np.float32))
            if length < values:
                sizes = _over_median(usual[known] + length / values * (sizes - usual[known]))
            offsets = np.log2(sizes) / 4
            # A loud line stays as loud as it may, since it has most of the plain energy.
            changes = np.ceil(offsets - _BAND).clip(min=0)
            is_quiet = offsets < -_BAND - 3 / values**2  # a few values are often tiny by chance
            changes[is_quiet] = np.rint(offsets[is_quiet])
            usual[known] = sizes * np.exp2(-4 * changes)
            if has_changed := bool(changes.any()):
                own[known] = (own[known] + changes).clip(-MAX_EXPONENT, MAX_EXPONENT)
        if turn and not has_changed:
            break
    return Exponents(*map(_unless_zero, exponents))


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
                touched |= part.direct.levels.reshape(shape).any(axis=1 - axis)
            if factors := part.factors:
                is_long = (shape[0] > shape[1]) == (axis == 0)
                touched |= (factors.coefficients if is_long else factors.directions).any(axis=0)
                touched |= is_long and factors.patch > 1
            own = _unless_zero(own * touched)
        needed.append(own)
    return part._replace(exponents=Exponents(*needed))


def _unless_zero(exponents: Levels | None) -> Levels | None:
    return exponents if exponents is not None and exponents.any() else None
