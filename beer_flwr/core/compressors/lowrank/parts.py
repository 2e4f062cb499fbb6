"""What a payload holds for each tensor, and the limits that docs/lowrank.md sets on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from beer_flwr.core.layout import Array, Layout, Role, Vector

Levels = NDArray[np.int16]
Gains = NDArray[np.int32]
Place = tuple[slice, slice]  # some rows and columns of a matrix
Hints = dict[str, Array]  # what a sender remembers between rounds

EVERYWHERE: Place = slice(None), slice(None)

MAX_RANK = 128
MAX_PATCH = 64
MAX_LEVEL = 32767
MAX_EXPONENT = 15
GAIN_LIMIT = 1024  # a gain lies strictly between minus this and this
GAINS_PER_OCTAVE = 8
STREAM_VALUES = 2**18  # a stream ends with the tensor that brings it to so many


class Shape(NamedTuple):
    """A tensor seen as a matrix: its first axis by the rest. A single column becomes a row."""

    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def is_tall(self) -> bool:
        return self.rows > self.columns

    @property
    def max_rank(self) -> int:
        return min(*self, MAX_RANK) if min(self) > 1 else 0


def shapes_of(layout: Layout) -> list[Shape]:
    """The matrix shapes of the trained tensors that are not empty."""
    shapes = []
    for tensor in layout.select(Role.TRAINED):
        if tensor.size:
            rows = tensor.shape[0] if math.prod(tensor.shape[1:]) > 1 else 1
            shapes.append(Shape(rows, tensor.size // rows))
    return shapes


def streams_of(shapes: Sequence[Shape]) -> list[slice]:
    """The runs of tensors that share a stream. Each can be coded without the others."""
    streams, first, values = [], 0, 0
    for end, shape in enumerate(shapes, 1):
        values += shape.size
        if values >= STREAM_VALUES or end == len(shapes):
            streams.append(slice(first, end))
            first, values = end, 0
    return streams


class Factors(NamedTuple):
    """A sum of outer products. Each array has one entry or row for each of them."""

    gains: Gains
    directions: Levels  # along the shorter side
    coefficients: Levels  # along the longer side, as the cosine transform of square patches
    patch: int  # the side of those patches. With 1 there is no transform

    @property
    def scales(self) -> NDArray[np.float64]:
        return np.array([scale_of(gain) for gain in self.gains.tolist()])


class Direct(NamedTuple):
    """One level for each value of the tensor, in its shape."""

    gain: int
    levels: Levels


class Exponents(NamedTuple):
    """Each row and each column is in a unit of 4 to its exponent. None stands for all zeros."""

    rows: Levels | None = None
    columns: Levels | None = None

    @property
    def are_zero(self) -> bool:
        return self.rows is None and self.columns is None

    def scaled(self, values: Vector, power: int = 1, at: Place = EVERYWHERE) -> Vector:
        """The values of those rows and columns, times their units to that power. That is exact."""
        for own in (
            None if self.rows is None else self.rows[at[0], None],
            None if self.columns is None else self.columns[at[1]],
        ):
            if own is not None and np.count_nonzero(own):
                values = values * np.ldexp(np.float32(1), 2 * power * own)
        return values


class Part(NamedTuple):
    """One tensor: its `exact` values, or else its factors plus its direct levels, in its units."""

    factors: Factors | None = None
    direct: Direct | None = None
    exponents: Exponents = Exponents()
    exact: Vector | None = None


def scale_of(gain: int) -> float:
    """The number that a gain stands for: 1 for a gain of 0, and twice as much 8 gains on."""
    return math.ldexp(8 + gain % 8, gain // 8 - 3)


def nearest_gain(scale: float) -> int:
    fraction, exponent = math.frexp(scale)
    return 8 * exponent + int(16 * fraction + 0.5) - 16
