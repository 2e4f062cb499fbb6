"""Chooses one tensor's part of a payload. No tensor's choice depends on another's."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from beer_flwr.core.compressors.lowrank import directions, patches, units
from beer_flwr.core.compressors.lowrank.bands import Bands
from beer_flwr.core.compressors.lowrank.candidates import Plain, Rotated, rest_after
from beer_flwr.core.compressors.lowrank.parts import GAINS_PER_OCTAVE, Hints, Part
from beer_flwr.core.compressors.lowrank.quantize import measure
from beer_flwr.core.layout import Tensor, Vector
from beer_flwr.core.random import Seeds

_CODED_PEAKS = (2.0**-80, 2.0**60)  # beyond these, a decoder's float32 could run out of range
_SAFE_PEAKS = (2.0**-20, 2.0**20)  # and beyond these, the power steps' could
_MAX_ROTATED_SHARE = 0.995
_MARGIN = 3e-3  # in log odds. The energy that products keep is known better than this
_MIN_ROTATED_SIDE = 4
_TOLERANCE = 0.1  # in log odds or log bits. So much more may be sent
# A small tensor may send more, by this over the root of its size. That saves tries for a few bits.
_SMALL_TOLERANCE, _MOST_TOLERANCE = 12, 0.5
_PLAIN_SLACK = math.log(2)  # without units, half the odds are enough to keep training stable
_MAX_TRIES = 40
_ROUNDING_COST = 1.25  # rounding values one by one takes so many times Shannon's bits
_BITS_A_SIDE = 70  # for each unit of the root of a tensor's size. They buy a few dozen products


def bits_for(share: float) -> float:
    """About how many bits a value it takes to keep that share of white noise."""
    return -_ROUNDING_COST / 2 * math.log2(1 - share)


def share_for(bits: float) -> float:
    """The inverse of `bits_for`."""
    return 1 - math.exp2(-2 * bits / _ROUNDING_COST)


class Shares(NamedTuple):
    """Of its energy, a tensor keeps `least` at any price, and up to `most` within a budget.

    The budget is the bits that `least` of white noise would take. So a payload is no longer
    when the backlog has filled with noise than when its structure first used up the budget.
    A small tensor gets more, since it has less structure, and its precision costs little.
    """

    least: float
    most: float


class Zeros(IntEnum):
    """Where a tensor has weights that are zero and get no update, as pruning leaves them."""

    NONE = 0
    LINES = 1  # in whole rows and columns, which only the transform of patches would smear
    SCATTERED = 2  # any outer product would fill these in

    @classmethod
    def of(cls, weights: Vector, update: Vector) -> "Zeros":
        is_pruned = weights == 0
        if not is_pruned.any():
            return cls.NONE
        is_pruned &= update == 0
        if is_pruned[np.ix_(~is_pruned.all(axis=1), ~is_pruned.all(axis=0))].any():
            return cls.SCATTERED
        return cls(bool(is_pruned.any()))


def choose_part(tensor: Tensor, values: Vector, shares: Shares, seed: Seeds, hints: Hints) -> Part:
    """A part that keeps those shares of the tensor's energy, measured in its lines' units."""
    energy, peak = measure(values)
    if peak < _CODED_PEAKS[0]:
        return Part()
    if peak > _CODED_PEAKS[1]:
        return Part(exact=values)
    plain_energy, exponents = energy, units.balance(tensor.name, values, peak, hints)
    matrix = Bands(values, lambda at, band: exponents.scaled(band, -1, at))
    if not exponents.are_zero:
        energies, peaks = zip(*matrix.map(lambda _, band: measure(band)), strict=True)
        energy, peak = sum(energies), max(peaks)
    octaves = 0 if _SAFE_PEAKS[0] < peak < _SAFE_PEAKS[1] else math.frexp(peak)[1]
    if octaves:
        matrix = Bands(values, lambda at, band: np.ldexp(exponents.scaled(band, -1, at), -octaves))
        energy, peak = math.ldexp(energy, -2 * octaves), math.ldexp(peak, -octaves)

    candidate = Plain(matrix, peak)
    zeros = Zeros(int(hints.get(f"zeros/{tensor.name}", 0)))
    rotates = shares.most <= _MAX_ROTATED_SHARE and min(matrix.shape) >= _MIN_ROTATED_SIDE
    if (
        rotates
        and zeros is not Zeros.SCATTERED
        and (leading := directions.find(tensor.name, matrix, shares.most, seed, hints))
    ):
        patch = 1 if zeros else patches.choose_side(tensor, leading.coefficients, hints)
        candidate = Rotated(matrix, energy, peak, leading, patch)

    def plain_share(part: Part) -> float:
        """What the part keeps of `values` as they are. Left to chance, errors could grow."""
        if exponents.are_zero:
            return 1
        rest_of = rest_after(part, matrix.shape.is_tall)
        lost = matrix.map(lambda at, band: measure(exponents.scaled(rest_of(at, band), 1, at))[0])
        return 1 - math.ldexp(sum(lost), 2 * octaves) / plain_energy

    part = _search(tensor.name, candidate, energy, shares, plain_share, hints)
    if part is None:
        return Part(exact=values)
    rank = len(part.factors.gains) if part.factors else 0
    directions.note_rank(tensor.name, min(rank, candidate.useful_rank), hints)
    return units.attach(_amplified(part, octaves), exponents, matrix.shape)


def _search(
    name: str,
    candidate: Plain,
    energy: float,
    shares: Shares,
    plain_share: Callable[[Part], float],
    hints: Hints,
) -> Part | None:
    """The part of the largest step that keeps the shares, or None if no step will do.

    It takes secant steps, since bits and the odds of the kept share follow a power of the step.
    """
    matrix, norm, share = candidate.matrix, math.sqrt(energy), shares.least
    size = count = matrix.shape.size
    if shares.most > share:  # else the budget has no say
        count = sum(matrix.map(lambda _, band: int(np.count_nonzero(band != 0))))
    budget = max(bits_for(share) * count, _BITS_A_SIDE * math.sqrt(count))
    least, most = (_log_odds(each) + _MARGIN for each in shares)
    position = float(hints.get(f"step/{name}", 0.5 * math.log(12 * (1 - share) / (share * size))))
    fine, coarse = -math.inf, math.inf  # logarithms of steps that keep enough, and too little
    resolution = min(0.1, 3 / math.sqrt(size))  # between closer steps, few levels differ
    tolerance = min(max(_TOLERANCE, _SMALL_TOLERANCE / math.sqrt(size)), _MOST_TOLERANCE)
    best, last = None, None
    for tries in range(_MAX_TRIES):
        part, kept, bits = candidate.at(norm * math.exp(position))
        odds = _log_odds(kept / energy)
        excess = min(odds - least, max(odds - most, math.log((bits + 1) / budget)))
        if excess >= 0:
            excess = min(excess, max(-1, _log_odds(plain_share(part)) - least + _PLAIN_SLACK))
        if excess >= 0:
            fine, best = position, part
        else:
            coarse = position
        is_close = 0 <= excess <= tolerance
        excess -= tolerance / 2
        slope = (last[1] - excess) / (position - last[0]) if last else 3.0
        last = position, excess
        position += min(max(excess / min(max(slope, 1), 12), -0.5), 0.5)
        if is_close or (best is not None and coarse - fine < resolution):
            hints[f"step/{name}"] = np.array(position if is_close else fine)
            break
        if not fine < position < coarse or (tries >= 3 and coarse - fine < math.inf):
            position = (fine + coarse) / 2
    return best


def _log_odds(share: float) -> float:
    return math.log(max(share, 1e-300) / max(1 - share, 1e-15))


def _amplified(part: Part, octaves: int) -> Part:
    factors, direct, gain = part.factors, part.direct, GAINS_PER_OCTAVE * octaves
    return Part(
        factors._replace(gains=factors.gains + gain) if factors else None,
        direct._replace(gain=direct.gain + gain) if direct else None,
    )
