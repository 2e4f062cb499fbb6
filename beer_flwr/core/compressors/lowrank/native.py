"""Calls into the compiled twins."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from functools import cache

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors.lowrank.parts import Part, Shape
from beer_flwr.core.kernels import address
from beer_flwr.core.layout import Array, Vector

_PAYLOAD = np.dtype("i8, i8, f8")  # as in codec.c
_INVALID, _NO_MEMORY = -1, -2
_SIGNATURES = {
    "lowrank_write": [c_void_p, c_int64, c_void_p, c_void_p, c_int64],
    "lowrank_add_all": [c_void_p, c_void_p, c_int64, c_void_p, c_int64, c_int64],
    "lowrank_add_factors": [c_void_p, c_int64, c_int64, c_void_p, c_double],
    "lowrank_measure": [c_void_p, c_int64, c_void_p],
    "lowrank_quantize": [
        c_void_p,
        c_int64,
        c_int64,
        *[c_void_p] * 2,
        *[c_double] * 2,
        *[c_void_p] * 3,
    ],
}


def is_built() -> bool:
    return _library() is not None


def _library() -> ctypes.CDLL | None:
    return _declared(kernels.library)


@cache
def _declared(library: ctypes.CDLL | None) -> ctypes.CDLL | None:
    if not all(hasattr(library, name) for name in _SIGNATURES):
        return None  # never built, or by an earlier release
    for name, arguments in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, c_int64
    return library


def call(name: str, *arguments: Array | float | None) -> int:
    """Arrays go by address. The caller answers for their types and sizes."""
    plain = [address(each) if isinstance(each, np.ndarray) else each for each in arguments]
    result: int = getattr(_library(), f"lowrank_{name}")(*plain)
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


def add(
    total: Vector, shapes: Array, terms: Sequence[tuple[Array, float]], *, from_zero: bool
) -> int:
    """Adds streams times their weights. Returns the index of an invalid one, or their count."""
    payloads = [(np.ascontiguousarray(payload), weight) for payload, weight in terms]
    table = np.array([(address(each), each.size, weight) for each, weight in payloads], _PAYLOAD)
    return call("add_all", total, shapes, len(shapes), table, len(table), from_zero)


def add_factors(matrix: Vector, part: Part, weight: float) -> bool:
    table = np.array(_describe(part), np.int64)
    return call("add_factors", matrix, *matrix.shape, table, weight) != _INVALID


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
