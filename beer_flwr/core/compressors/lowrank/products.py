"""Turns a matrix's leading directions into outer products of small integers."""

import math
from typing import NamedTuple

import numpy as np

from beer_flwr.core.compressors.lowrank import patches
from beer_flwr.core.compressors.lowrank.bands import Bands
from beer_flwr.core.compressors.lowrank.parts import Levels
from beer_flwr.core.compressors.lowrank.quantize import Doubles, Quantized, quantize
from beer_flwr.core.layout import Array, Vector

_PRICE = 0.1  # less than a value's, since the bits of these lines are overestimated
_REFIT_PRICE = 0.07  # lower still, since a refit makes a product cheaper
_DIRECTION_STEP = 0.8  # of the coefficients' step
_DIRECTION_PRICE = 0.3  # a direction must leave room to pay for its coefficients too
_REFITS, _FEWEST_REFITTED = 3, 2**12  # in matrices of one band, from so many values on
_FIRST_REFITS = 2  # the others follow the search, one for each step that it tries
_STALE = 1.2  # the factor by which the step may move before directions are rounded again


class _Projection(NamedTuple):
    """A matrix's products with those of its directions that survive rounding."""

    rows: Array  # which those are
    directions: Levels
    bits: Doubles
    gram: Doubles
    lines: Vector  # as spectra of patches

    def quantize(self, step: float, price: float) -> Quantized:
        return quantize(self.lines, step, price, self.bits, self.gram)


class Products:
    """Rounds a matrix to outer products, at whichever step the search tries.

    Each of `directions` runs along the shorter side, and is as long as it is strong.
    """

    def __init__(self, matrix: Bands, directions: Vector, patch: int) -> None:
        self._matrix, self._directions, self._patch = matrix, directions, patch
        self._refits, self._spectra = 0, None
        if matrix.whole is not None and matrix.whole.size >= _FEWEST_REFITTED:
            # Refits use its spectra many times. Otherwise it is less work to transform lines.
            wide = matrix.whole.T if matrix.shape.is_tall else matrix.whole
            self._refits, self._spectra = _REFITS, patches.transform(wide, patch)
        self._rounded_at = math.inf
        self._projection: _Projection | None = None
        self._last: Quantized | None = None

    def at(self, step: float) -> tuple[Levels, Quantized] | None:
        """The rounded directions and their coefficients, or None if no direction survives."""
        if self._refits and self._last:
            self._refit(self._last, step)
        elif not 1 / _STALE < step / self._rounded_at < _STALE:
            self._project(step)
            for _ in range(min(self._refits, _FIRST_REFITS)):
                if self._projection:
                    self._refit(self._projection.quantize(step, _REFIT_PRICE), step)
        if self._projection is None:
            self._last = None
            return None
        self._last = self._projection.quantize(step, _PRICE)
        return self._projection.directions, self._last

    def _refit(self, coefficients: Quantized, step: float) -> None:
        """Fits the directions to the rounded coefficients, which makes both sparser."""
        assert self._projection and self._spectra is not None
        self._refits -= 1
        sent = coefficients.scales.nonzero()[0]
        levels = coefficients.levels.take(sent, 0).astype(np.float32)
        overlaps = levels @ levels.T
        norms = np.sqrt(overlaps.diagonal())[:, None]
        overlaps *= coefficients.scales.take(sent)
        overlaps.flat[:: len(sent) + 1] = 0
        others = overlaps @ self._projection.directions.take(sent, 0)
        self._directions[self._projection.rows.take(sent)] = (
            levels @ self._spectra.T - others
        ) / norms
        self._project(step)

    def _project(self, step: float) -> None:
        """Rounds the directions, and projects the matrix on those that survive.

        A stronger direction is rounded more finely, since its errors lose more.
        """
        rounded = quantize(self._directions, _DIRECTION_STEP * step, _DIRECTION_PRICE)
        rows = rounded.kept.nonzero()[0]
        self._rounded_at, self._projection = step, None
        if rows.size:
            levels = rounded.levels.take(rows, 0)
            lines = self._lines(levels.astype(np.float32))
            exact = levels.astype(np.float64)
            bits = rounded.bits.take(rows)
            self._projection = _Projection(rows, levels, bits, exact @ exact.T, lines)

    def _lines(self, directions: Vector) -> Vector:
        if self._spectra is not None:
            return directions @ self._spectra
        lines = self._matrix.times(directions, int(self._matrix.shape.is_tall))
        return patches.transform(lines, self._patch)
