"""The guard at the receivers: how much of each member's delta the mesh takes.

It needs no trust in the sender. All members read the same headers, and so decide alike.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high

import numpy as np

from beer_flwr.core.compressors import Codec
from beer_flwr.core.layout import Vector
from beer_flwr.core.step.guard import size_of
from beer_flwr.core.step.state import Delta
from beer_flwr.errors import PayloadError, payload_number

_FEWEST_TO_JUDGE = 3  # of two, neither is the odd one out
_ROUNDING = 1.15  # a size is rounded up by an eighth at most
_LARGEST = 2.0**127
_STRIKE_BELOW = 0.5  # of a delta kept. A sender that guards itself may be just over the limit
_MOST_BUFFER_RATIO = 100  # statistics of skewed data differ by much


@dataclass(frozen=True)
class Typical:
    """The medians of a round's deltas. All are 0 if too few members took part in it."""

    size: float = 0
    length: float = 0
    weight: float = 0

    @classmethod
    def of(cls, deltas: Sequence[Delta]) -> "Typical":
        given = [
            (float(d.size), float(d.length), float(d.weight)) for d in deltas if d.size and d.weight
        ]
        return cls(*map(median_high, zip(*given, strict=True))) if _can_judge(given) else cls()

    def aged(self) -> "Typical":
        """For a round with too few deltas. It loosens, so that it cannot hold a fleet for good."""
        size, length = (min(2 * each, _LARGEST) for each in (self.size, self.length))
        return Typical(size, length, self.weight)

    def allowance(self, weight: float) -> float:
        """More examples make for more local steps."""
        return math.sqrt(max(1, weight / self.weight)) if self.weight else 1

    def kept(self, delta: Delta, guard: float, factor: float) -> float:
        """The further a delta is beyond the limit, the less is left of it."""
        limit = guard * max(self.size * factor, self.length) * self.allowance(float(delta.weight))
        length = float(delta.length)
        share = limit / length if 0 < limit < length else 1.0
        return share * share


def after_strikes(strikes: Sequence[int], kept: Sequence[float], most: int) -> list[int]:
    """From `most` strikes up a member counts for nothing, and it takes as many rounds to return.

    Clipping alone would let a member's estimate grow, by a little in each round.
    """
    before = strikes if len(strikes) == len(kept) else [0] * len(kept)
    return [
        max(0, count - 1) if part >= _STRIKE_BELOW else count + 1 if count + 1 < most else 2 * most
        for count, part in zip(before, kept, strict=True)
    ]


def audit(codec: Codec, delta: Delta, scratch: Vector) -> None:
    """Decodes one delta alone, which costs nearly as much as decoding all together."""
    if delta.is_pass:
        return
    codec.sum_all(scratch, [delta.q], [1.0])
    if size_of(scratch) > _ROUNDING * float(delta.length):
        raise PayloadError("a delta that is longer than its header says")


def require_honest_sum(
    codec: Codec, total: Vector, deltas: Sequence[Delta], weights: Sequence[float]
) -> None:
    """No sum is longer than its terms together. If `total` is, the error names the liar."""
    most = sum(weight * float(delta.length) for delta, weight in zip(deltas, weights, strict=True))
    if size_of(total) <= _ROUNDING**2 * most:
        return
    scratch = np.empty_like(total)
    for index, delta in enumerate(deltas):
        with payload_number(index):
            audit(codec, delta, scratch)


def plausible_buffers(deltas: Sequence[Delta]) -> list[bool]:
    peaks = [float(np.abs(delta.buffers).max(initial=0)) for delta in deltas]
    given = [peak for peak, delta in zip(peaks, deltas, strict=True) if not delta.is_pass]
    most = _MOST_BUFFER_RATIO * median_high(given) if _can_judge(given) else 0
    return [not 0 < most < peak for peak in peaks]


def _can_judge(given: Sequence[object]) -> bool:
    return len(given) >= _FEWEST_TO_JUDGE
