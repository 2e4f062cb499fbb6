"""The best way to send one tensor at a given step."""

import math
from typing import NamedTuple

import numpy as np

from beer_flwr.core.compressors.lowrank.directions import Leading
from beer_flwr.core.compressors.lowrank.expand import add_factors
from beer_flwr.core.compressors.lowrank.parts import Direct, Factors, Part, nearest_gain
from beer_flwr.core.compressors.lowrank.products import Products
from beer_flwr.core.compressors.lowrank.quantize import BUSY, PRICE, quantize
from beer_flwr.core.layout import Vector

_DIRECT_PRICE = 0.05  # low enough that noise comes in by degrees as the step falls
_NOISE_STEPS = 3.0
_NOISE_MARGIN = 1.25  # noise is tried while little of it gets a level, or it would come all at once
_STANDS_OUT = 2.5  # in steps. Without such a value, what the products leave is not worth a look


class Choice(NamedTuple):
    part: Part
    kept: float  # energy
    bits: float  # an estimate

    def worth(self, step: float) -> float:
        return self.kept - PRICE * step * step * self.bits


_NOTHING = Choice(Part(), 0, 0)


class Plain:
    """A tensor that is sent value by value."""

    def __init__(self, matrix: Vector, peak: float) -> None:
        self.matrix, self._peak = matrix, peak

    def at(self, step: float) -> Choice:
        return _direct(self.matrix, step) if self._peak > BUSY * step else _NOTHING


class Rotated(Plain):
    """A matrix that is sent as outer products and what they leave, if that is better."""

    def __init__(
        self, matrix: Vector, energy: float, peak: float, leading: Leading, patch: int, refits: int
    ) -> None:
        super().__init__(matrix, peak)
        directions, strengths, _ = leading
        wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        self._products = Products(wide, directions * strengths[:, None], patch, refits)
        self._patch = patch
        rest = max(0, energy - float(strengths @ strengths))
        # Below this, bits are better spent on the values that the products leave.
        self._finest_step = _NOISE_STEPS * math.sqrt(rest / matrix.size)

    def at(self, step: float) -> Choice:
        products = self._as_products(max(step, self._finest_step))
        factors = products.part.factors
        if self._peak < _STANDS_OUT * step and step > _NOISE_MARGIN * self._finest_step:
            return products
        if factors is None:
            return super().at(step)
        rest = self.matrix.copy()
        add_factors(rest, products.part, -1)
        part, kept, bits = _direct(rest, step)
        both = Choice(Part(factors, part.direct), products.kept + kept, products.bits + bits)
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
        factors = Factors(gains, directions[sent], levels[sent], self._patch)
        return Choice(Part(factors), sum(kept.tolist()), sum(bits.tolist()))


def _direct(matrix: Vector, step: float) -> Choice:
    levels, scales, kept, bits = quantize(matrix.reshape(1, -1), step, _DIRECT_PRICE)
    if not kept[0]:
        return _NOTHING
    direct = Direct(nearest_gain(scales[0]), levels[0])
    return Choice(Part(direct=direct), float(kept[0]), float(bits[0]))
