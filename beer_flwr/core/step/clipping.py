"""The guard at an aggregator: how much of each member's delta goes into the sum.

It needs no trust in the sender. Lengths are measured on the decoded deltas, and what a member
declares is only one voice in a median.
"""

import math
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

import numpy as np

from beer_flwr.core.layout import Vector
from beer_flwr.core.step.guard import rounded_size

FEWEST_TO_JUDGE = 3  # of two, neither is the odd one out
_MOST_WEIGHT_RATIO = 1000
_MOST_ALLOWANCE = 10
_STRIKE_BELOW = 0.5  # of a delta kept. A sender that guards itself may be just over the limit
_MOST_BUFFER_RATIO = 100  # statistics of skewed data differ by much


class Typical(NamedTuple):
    """The medians of a round's deltas. All are 0 if too few members took part in it."""

    size: float = 0  # of a gradient
    length: float = 0  # of a decoded delta, for each unit of its sender's weight
    weight: float = 0

    @classmethod
    def of(cls, voices: Sequence["Typical"]) -> "Typical":
        if len(voices) < FEWEST_TO_JUDGE:
            return cls()
        size, length, weight = map(median_high, zip(*voices, strict=True))
        return cls(size, rounded_size(length), weight)

    def aged(self) -> "Typical":
        """The medians for a round with too few deltas. They loosen, so that no fleet is stuck."""
        return Typical(rounded_size(2 * self.size), rounded_size(2 * self.length), self.weight)

    def capped(self, weight: float) -> float:
        """What a member that declares this weight counts for."""
        return min(weight, _MOST_WEIGHT_RATIO * self.weight or math.inf)

    def allowance(self, weight: float) -> float:
        """More examples make for more local steps, and so for a longer update."""
        ratio = weight / self.weight if self.weight else 1
        return min(_MOST_ALLOWANCE, math.sqrt(max(1, ratio)))

    def kept(self, own: "Typical", guard: float, factor: float) -> float:
        """The share to keep of one member's delta. The further beyond the limit, the less."""
        limit = guard * max(self.size * factor, self.length) * self.allowance(own.weight)
        share = limit / own.length if 0 < limit < own.length else 1.0
        return share * share


def after_strike(strikes: int, kept: float, most: int) -> int:
    """A member's strikes after a round in which that share of its delta was kept.

    From `most` strikes up a member counts for nothing, and it takes as many rounds to return.
    Clipping alone would let a member's estimate grow, by a little in each round.
    """
    if kept >= _STRIKE_BELOW:
        return max(0, strikes - 1)
    return strikes + 1 if strikes + 1 < most else 2 * most


def peak_of(buffers: Vector) -> float:
    return float(np.abs(buffers).max(initial=0))


def most_plausible_peak(peaks: Sequence[float]) -> float:
    """Buffers with a value beyond this stay out of the mean."""
    typical = median_high(peaks) if len(peaks) >= FEWEST_TO_JUDGE else 0
    return _MOST_BUFFER_RATIO * typical or math.inf
