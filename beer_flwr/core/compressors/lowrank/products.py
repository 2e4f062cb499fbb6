"""Turns a matrix's leading directions into outer products of small integers."""

import math
from typing import NamedTuple

import numpy as np

from beer_flwr.core.compressors.lowrank import patches
from beer_flwr.core.compressors.lowrank.parts import Levels
from beer_flwr.core.compressors.lowrank.quantize import Doubles, Quantized, quantize
from beer_flwr.core.layout import Vector

_PRICE = 0.1  # less than a value's, since the bits of these lines are overestimated
_REFIT_PRICE = 0.03  # lower still, so that a product survives for a somewhat finer step
_STALE = 1.2  # the factor by which the step may move before directions are rounded again


class _Projection(NamedTuple):
    """A matrix's products with its rounded directions, as spectra of patches."""

    directions: Levels
    bits: Doubles
    gram: Doubles
    lines: Vector


class Products:
    """`wide` has its shorter side first. Each of `directions` is as long as it is strong."""

    def __init__(self, wide: Vector, directions: Vector, patch: int, refits: int) -> None:
        self._directions, self._refits = directions, refits
        # Refits use the matrix's spectra many times. Otherwise it is less work to transform lines.
        self._wide = patches.transform(wide, patch) if refits else wide
        self._patch_to_do = 1 if refits else patch
        self._rounded_at = math.inf
        self._projection: _Projection | None = None

    def at(self, step: float) -> tuple[Levels, Quantized] | None:
        """The directions, and the coefficients of each."""
        if not 1 / _STALE < step / self._rounded_at < _STALE:
            self._rounded_at, self._projection = step, self._fit(step)
        if self._projection is None:
            return None
        directions, bits, gram, lines = self._projection
        return directions, quantize(lines, step, _PRICE, bits, gram)

    def _fit(self, step: float) -> _Projection | None:
        """Fits the directions to the rounded coefficients and back, which makes both sparser."""
        projection = self._project(self._directions, step)
        for _ in range(self._refits):
            if projection is None:
                break
            directions, bits, gram, lines = projection
            levels, scales, *_ = quantize(lines, step, _REFIT_PRICE, bits, gram)
            sent = scales.nonzero()[0]
            if not sent.size:
                break
            rounded = np.multiply(levels[sent], scales[sent, None], dtype=np.float32)
            overlaps = rounded @ rounded.T
            norms = np.sqrt(overlaps.diagonal())
            np.fill_diagonal(overlaps, 0)
            own = rounded @ self._wide.T - overlaps @ directions[sent]
            projection = self._project(own / norms[:, None], step)
            if projection and projection.directions.tobytes() == directions.tobytes():
                break
        return projection

    def _project(self, directions: Vector, step: float) -> _Projection | None:
        """A stronger direction is rounded more finely, since its errors lose more."""
        rounded = quantize(directions, step, _PRICE)
        useful = rounded.kept.nonzero()[0]
        if not useful.size:
            return None
        levels = rounded.levels[useful]
        lines = patches.transform(levels.astype(np.float32) @ self._wide, self._patch_to_do)
        exact = levels.astype(np.float64)
        return _Projection(levels, rounded.bits[useful], exact @ exact.T, lines)
