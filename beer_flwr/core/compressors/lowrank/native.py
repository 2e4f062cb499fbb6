"""Calls into the compiled twins."""

from collections.abc import Sequence

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors.lowrank.parts import Part, Shape
from beer_flwr.core.kernels import address
from beer_flwr.core.layout import Array, Vector
from beer_flwr.errors import PayloadError

_NO_MEMORY = -2


def is_built() -> bool:
    return kernels.library is not None


def call(name: str, *arguments: Array | float | None) -> int:
    """Calls a C function, passing arrays by address. The caller must check types and sizes."""
    plain = [address(each) if isinstance(each, np.ndarray) else each for each in arguments]
    result: int = getattr(kernels.library, f"lowrank_{name}")(*plain)
    if result == _NO_MEMORY:
        raise MemoryError
    return result


def write(shapes: Sequence[Shape], parts: Sequence[Part]) -> Array:
    table = np.array([_describe(part) for part in parts], np.int64)
    length, room = 64 + sum(shape.size for shape in shapes), np.empty(0, np.uint8)
    while length > room.size:  # seldom twice
        room = np.empty(length, np.uint8)
        length = call("write", np.array(shapes, np.int64), len(shapes), table, room, length)
    return room[:length].copy()


def add(total: Vector, shapes: Sequence[Shape], content: Array, weight: float) -> None:
    table, content = np.array(shapes, np.int64), np.ascontiguousarray(content)
    if call("add", total, table, len(shapes), content, content.size, weight):
        raise PayloadError("a payload that is malformed, non-finite or overflows")


def _describe(part: Part) -> list[int]:
    """The fields of `Part` in common.h."""
    factors, direct = [0] * 5, [0] * 2
    if part.factors:
        gains, directions, coefficients, patch = part.factors
        factors = [len(gains), patch, address(gains), address(directions), address(coefficients)]
    if part.direct:
        direct = [part.direct.gain, address(part.direct.levels)]
    optional = (*part.exponents, part.exact)
    return factors + direct + [0 if each is None else address(each) for each in optional]
