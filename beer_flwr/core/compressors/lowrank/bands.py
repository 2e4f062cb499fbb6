"""Works through a large matrix band by band, so that no temporary is as large as the matrix."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from beer_flwr.core.compressors.lowrank.parts import EVERYWHERE, Place, Shape
from beer_flwr.core.layout import Vector
from beer_flwr.core.threads import in_threads

T = TypeVar("T")

WHOLE_VALUES = 2**21  # a matrix of fewer is one band
_BAND_VALUES = 2**18  # so many stay in a core's cache
_LEAST_WIDTH = 256  # narrower bands would slow the BLAS down


class Bands:
    """The matrix that `prepare` makes of `values`, cut across its longer side.

    The cuts depend on the shape alone and sums run in their order, so threads change no result.
    """

    def __init__(self, values: Vector, prepare: Callable[[Place, Vector], Vector]) -> None:
        self.shape = Shape(*values.shape)
        self._values, self._prepare = values, prepare
        self.whole = prepare(EVERYWHERE, values) if values.size < WHOLE_VALUES else None

    def map(self, function: Callable[[Place, Vector], T]) -> Iterator[T]:
        """Calls the function with each band's place and values, which it must not change."""
        if self.whole is not None:
            return iter([function(EVERYWHERE, self.whole)])
        width = max(_LEAST_WIDTH, _BAND_VALUES // min(self.shape))
        cuts = (slice(start, start + width) for start in range(0, max(self.shape), width))
        return in_threads(
            lambda at: function(at, np.ascontiguousarray(self._prepare(at, self._values[at]))),
            [(cut, slice(None)) if self.shape.is_tall else (slice(None), cut) for cut in cuts],
            self.shape.size,
        )

    def times(self, lines: Vector, axis: int) -> Vector:
        """For each of `lines`, which run along `axis`, its product with the matrix."""
        if self.whole is not None:
            return lines @ (self.whole.T if axis else self.whole)
        products = np.zeros((len(lines), self.shape[1 - axis]), np.float32)
        for at, term in self.map(
            lambda at, band: (at, lines[:, at[axis]] @ (band.T if axis else band))
        ):
            products[:, at[1 - axis]] += term
        return products
