"""The best way to send one tensor at a given step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from beer_flwr.core.compressors.lowrank import patches
from beer_flwr.core.compressors.lowrank.bands import Bands
from beer_flwr.core.compressors.lowrank.directions import LeadingDirections
from beer_flwr.core.compressors.lowrank.parts import (
    MAX_RANK,
    Direct,
    Factors,
    Part,
    Place,
    nearest_gain,
    scale_of,
)
from beer_flwr.core.compressors.lowrank.products import Products
from beer_flwr.core.compressors.lowrank.quantize import BUSY, PRICE, fit, round_line
from beer_flwr.core.layout import Array, Vector

_DIRECT_PRICE = 0.05  # low enough that noise comes in by degrees as the step falls
_NOISE_STEPS = 3.0
_NOISE_MARGIN = 1.25  # noise is tried while little of it gets a level, or it would come all at once
_STANDS_OUT = 2.5  # in steps. Without such a value, what the products leave is not worth a look
# In a large matrix, directions with less than twice the noise's energy are many, and gain little.
_STRONG, _LEAST_USEFUL_RANK = 2, 24


class Choice(NamedTuple):
    """A part, with the energy that it keeps and the bits that it takes."""

    part: Part
    kept: float  # energy
    bits: float  # an estimate

    def worth(self, step: float) -> float:
        return self.kept - PRICE * step * step * self.bits


_NOTHING = Choice(Part(), 0, 0)


class Plain:
    """A tensor that is sent value by value."""

    useful_rank = MAX_RANK  # further products are not worth the time to find them

    def __init__(self, matrix: Bands, peak: float) -> None:
        self.matrix, self._peak = matrix, peak

    def at(self, step: float) -> Choice:
        return self._with_levels(_NOTHING, step) if self._peak > BUSY * step else _NOTHING

    def _with_levels(self, choice: Choice, step: float) -> Choice:
        """Adds a level for each value that the choice leaves, if they pay for their bits."""
        levels = np.empty(self.matrix.shape, np.int16)
        rest_of = rest_after(choice.part, self.matrix.shape.is_tall)

        def round_band(at: Place, band: Vector) -> Array:
            levels[at], sums = round_line(rest_of(at, band), step)
            return sums

        scale, kept, bits = fit(sum(self.matrix.map(round_band), np.zeros(3)), step, _DIRECT_PRICE)
        if not kept:
            return choice
        part = Part(choice.part.factors, Direct(nearest_gain(scale), levels))
        return Choice(part, choice.kept + kept, choice.bits + bits)


class Rotated(Plain):
    """A matrix that is sent as outer products and what they leave, if that is better."""

    def __init__(
        self, matrix: Bands, energy: float, peak: float, leading: LeadingDirections, patch: int
    ) -> None:
        super().__init__(matrix, peak)
        directions, strengths, _ = leading
        self._products = Products(matrix, directions * strengths[:, None], patch)
        self._patch = patch
        rest = max(0, energy - float(strengths @ strengths))
        # Below this, bits are better spent on the values that the products leave.
        self._finest_step = _NOISE_STEPS * math.sqrt(rest / matrix.shape.size)
        if matrix.whole is None:
            strong = np.count_nonzero(strengths**2 > _STRONG * rest / min(matrix.shape))
            self.useful_rank = max(_LEAST_USEFUL_RANK, int(strong))

    def at(self, step: float) -> Choice:
        products = self._as_products(max(step, self._finest_step))
        if self._peak < _STANDS_OUT * step and step > _NOISE_MARGIN * self._finest_step:
            return products
        if products is _NOTHING:
            return super().at(step)
        both = self._with_levels(products, step)
        if self.matrix.whole is None:  # levels alone are seldom better, and would take a pass
            return both
        return max(both, super().at(step), key=lambda choice: choice.worth(step))

    def _as_products(self, step: float) -> Choice:
        found = self._products.at(step)
        if found is None:
            return _NOTHING
        directions, (levels, scales, kept, bits) = found
        sent = kept.nonzero()[0]
        if not sent.size:
            return _NOTHING
        gains = np.array([nearest_gain(scale) for scale in scales[sent].tolist()], np.int32)
        factors = Factors(gains, directions.take(sent, 0), levels.take(sent, 0), self._patch)
        return Choice(Part(factors), sum(kept.tolist()), sum(bits.tolist()))


def rest_after(part: Part, is_tall: bool) -> Callable[[Place, Vector], Vector]:
    """A function that gives what the part leaves of a band, but for a decoder's rounding."""
    if factors := part.factors:
        short = factors.directions * factors.scales.astype(np.float32)[:, None]
        long = patches.restore(factors.coefficients, factors.patch)
        left, right = (long, short) if is_tall else (short, long)

    def rest_of(at: Place, band: Vector) -> Vector:
        if factors:
            product = np.matmul(left[:, at[0]].T, right[:, at[1]], dtype=np.float32)
            band = np.subtract(band, product, out=product)
        if part.direct:
            band = band - np.float32(scale_of(part.direct.gain)) * part.direct.levels[at]
        return band

    return rest_of
