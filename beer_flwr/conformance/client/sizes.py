"""The size of a vector, as section 9 of the specification codes it."""

import numpy as np

from beer_flwr.conformance.script import require
from beer_flwr.core.layout import Vector

NOT_FINITE = 0x7F8
_SHIFT = 20
_TOLERANCE = 0.01


def norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector.astype(float)))


def code_of(size: float) -> int:
    return -(-int(np.float32(min(size, 1e38)).view(np.uint32)) >> _SHIFT)


def value_of(code: int) -> float:
    return float(np.uint32(min(code, NOT_FINITE) << _SHIFT).view(np.float32))


def require_size(code: int, size: float, rule: str, what: str) -> None:
    right = code_of(size * (1 - _TOLERANCE)) <= code <= code_of(size * (1 + _TOLERANCE))
    expected = f"{code_of(size)}, which is {size:.4g} rounded up, as {what}"
    require(right, rule, expected, f"{code}, which is {value_of(code):.4g}")
