"""The best way to send one tensor at a given step."""

import math
from typing import NamedTuple

import numpy as np

from beer_flwr.core.compressors.lowrank import patches
from beer_flwr.core.compressors.lowrank.directions import Leading
from beer_flwr.core.compressors.lowrank.expand import add_factors
from beer_flwr.core.compressors.lowrank.parts import Direct, Factors, Levels, Part
from beer_flwr.core.compressors.lowrank.quantize import BUSY, PRICE, Doubles, quantize
from beer_flwr.core.layout import Vector

_NO_EXTRA_BITS = np.zeros(1)
_DIRECTION_STEP = 1.0
_STALE = 1.3  # the factor by which the step may move before directions are rounded again
_NOISE_STEPS = 3.0
_STANDS_OUT = 1.5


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


class _Projection(NamedTuple):
    """A matrix's products with its rounded directions."""

    directions: Levels
    bits: Doubles
    gram: Doubles
    lines: Vector


class Rotated(Plain):
    """A matrix that is sent as outer products and what they leave, if that is better."""

    def __init__(
        self, matrix: Vector, energy: float, peak: float, leading: Leading, patch: int
    ) -> None:
        super().__init__(matrix, peak)
        self._leading, self._patch = leading, patch
        rest = max(0, energy - float(leading.strengths @ leading.strengths))
        # Below this, bits are better spent on the values that the products leave.
        self._finest_step = _NOISE_STEPS * math.sqrt(rest / matrix.size)
        self._rounded_at = math.inf
        self._projection: _Projection | None = None

    def at(self, step: float) -> Choice:
        products = self._products(max(step, self._finest_step))
        factors = products.part.factors
        if factors is None:
            return super().at(step)
        if self._peak < _STANDS_OUT * step:
            return products
        rest = self.matrix.copy()
        add_factors(rest, factors, -1)
        part, kept, bits = _direct(rest, step)
        both = Choice(Part(factors, part.direct), products.kept + kept, products.bits + bits)
        return max(both, super().at(step), key=lambda choice: choice.worth(step))

    def _products(self, step: float) -> Choice:
        if not 1 / _STALE < step / self._rounded_at < _STALE:
            self._rounded_at, self._projection = step, self._project(step)
        if self._projection is None:
            return _NOTHING
        directions, direction_bits, gram, lines = self._projection
        levels, gains, kept, bits = quantize(lines, step, direction_bits, gram)
        sent = kept.nonzero()[0]
        if not sent.size:
            return _NOTHING
        factors = Factors(gains[sent], directions[sent], levels[sent], self._patch)
        return Choice(Part(factors), float(kept.sum()), float(bits.sum()))

    def _project(self, step: float) -> _Projection | None:
        """A stronger direction is rounded more finely, since its errors lose more."""
        directions, strengths, _ = self._leading
        rounded = quantize(directions * strengths[:, None], _DIRECTION_STEP * step)
        useful = (rounded.kept > PRICE * step * step * rounded.bits).nonzero()[0]
        if not useful.size:
            return None
        levels = rounded.levels[useful]
        wide = self.matrix.T if self.matrix.shape[0] > self.matrix.shape[1] else self.matrix
        lines = patches.transform(levels.astype(np.float32) @ wide, self._patch)
        exact = levels.astype(np.float64)
        return _Projection(levels, rounded.bits[useful], exact @ exact.T, lines)


def _direct(matrix: Vector, step: float) -> Choice:
    levels, gains, kept, bits = quantize(matrix.reshape(1, -1), step, _NO_EXTRA_BITS)
    if not kept[0]:
        return _NOTHING
    return Choice(Part(direct=Direct(int(gains[0]), levels[0])), float(kept[0]), float(bits[0]))
