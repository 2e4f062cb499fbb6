"""The compiled twins of the step's loops, if the installation had a C compiler to build them.

They give the same bits as the NumPy versions, make no temporary vectors, and release the GIL.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from beer_flwr.core.layout import Array, Vector

_NO_BYTES = ctypes.c_char * 0
_SIGNATURES = {
    "average": [c_void_p, c_void_p, c_int64, c_float, c_float],
    "descend": [c_void_p, c_void_p, c_int64, c_float],
    "add_pulls": [*[c_void_p] * 2, *[c_int64] * 2, *[c_void_p] * 4, c_float],
    "is_finite": [c_void_p, c_int64],
    "code": [*[c_void_p] * 3, *[c_int64] * 2, c_void_p, c_int64, c_int],
}


class Kernels:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        for name, arguments in _SIGNATURES.items():
            getattr(self._library, name).argtypes = arguments

    def average(self, mean: Vector, values: Vector, keep: float) -> None:
        """Sets both to `keep * mean + (1 - keep) * values`."""
        self._library.average(*addresses([mean, values]), mean.size, keep, 1 - keep)

    def descend(self, x: Vector, v: Vector, lr: float) -> None:
        self._library.descend(*addresses([x, v]), x.size, lr)

    def is_finite(self, values: Vector) -> bool:
        return bool(self._library.is_finite(*addresses([values]), values.size))

    def add_pulls(
        self,
        total: Vector,
        ours: Vector,
        firsts: Sequence[int] | Array,
        theirs: Sequence[int] | Array,
        flows: Sequence[int] | Array | None,
        weights: Sequence[float] | Array,
        factor: float = 1,
    ) -> None:
        """`theirs` and `flows` hold, for each link, the address of a row like those of `ours`."""
        tables = (
            np.asarray(firsts, np.int64),
            np.asarray(theirs, np.uintp),
            None if flows is None else np.asarray(flows, np.uintp),
            np.asarray(weights, np.float32),
        )
        rows, size = len(firsts) - 1, ours.shape[-1]
        assert rows * size == ours.size and firsts[-1] == len(theirs) == len(weights)
        pointers = (None if table is None else table.tobytes() for table in tables)
        self._library.add_pulls(*addresses([total, ours]), rows, size, *pointers, factor)

    def code(
        self, copy: Vector, private: Vector | None, payload: Array, edges: Array, width: int
    ) -> bool:
        """Encodes `private - copy` into the payload or, without `private`, adds it to `copy`.

        For `sign` (a width of 1) and `quant`. Returns whether all was finite.
        """
        payload, size, blocks = np.ascontiguousarray(payload), copy.shape[-1], len(edges) - 1
        payload_size = blocks * min(width, 2) + (size * width + 7) // 8
        assert edges[-1] == size and payload.shape == (*copy.shape[:-1], payload_size)
        vectors = [*addresses([copy]), None] if private is None else addresses([copy, private])
        rows = payload.size // max(1, payload_size)
        arguments = (payload.ctypes.data, rows, payload_size, _address(edges), blocks, width)
        return bool(self._library.code(*vectors, *arguments))


def addresses(vectors: Sequence[Vector]) -> list[int]:
    """Of float32 arrays of one shape, each in one piece."""
    for each in vectors:
        if each.shape != vectors[0].shape or each.dtype != np.float32 or not each.flags.carray:
            raise ValueError("a kernel needs writable, contiguous float32 arrays of one shape")
    return [_address(each) for each in vectors]


def _address(array: Array) -> int:
    """Several times as fast as `array.ctypes.data`, which shows in a small model's round."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array.data))


compiled: Kernels | None = None
with suppress(OSError, AttributeError):  # never built, or for another machine or release
    compiled = Kernels(Path(__file__).with_name("libkernels.so"))
