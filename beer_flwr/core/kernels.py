"""The step's loops behind one interface, chosen once: in C if installing could compile it.

Both give the same bits. The compiled ones make no temporary vectors, and release the GIL.
"""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_double, c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from beer_flwr.core.layout import Array, Vector

_NO_BYTES = ctypes.c_char * 0
_SIGNATURES = {
    "average": [c_void_p, c_void_p, c_int64, c_float, c_float],
    "descend": [c_void_p, c_void_p, c_int64, c_float],
    "add_news": [*[c_void_p] * 3, c_int64, *[c_float] * 4],
    "book": [*[c_void_p] * 3, c_int64, c_float],
    "add_estimate": [c_void_p, c_void_p, c_int64, c_float, c_float],
    "add_pulls": [*[c_void_p] * 2, *[c_int64] * 2, *[c_void_p] * 5, c_float],
    "is_finite": [c_void_p, c_int64],
    "code": [*[c_void_p] * 3, *[c_int64] * 2, c_void_p, c_int64, c_int],
    # These are called from compressors/lowrank/native.py.
    "lowrank_write": [c_void_p, c_int64, c_void_p, c_void_p, c_int64],
    "lowrank_add": [c_void_p, c_void_p, c_int64, c_void_p, c_int64, c_double],
    "lowrank_measure": [c_void_p, c_int64, c_void_p],
    "lowrank_round_line": [c_void_p, c_int64, c_float, c_float, *[c_void_p] * 3],
    "lowrank_quantize": [
        c_void_p,
        *[c_int64] * 2,
        *[c_void_p] * 2,
        *[c_double] * 2,
        *[c_void_p] * 3,
    ],
}


@dataclass(frozen=True)
class Rows:
    """A vector for each link: those of `vectors` that `picks` names, or all in their order."""

    vectors: Sequence[Vector] | Vector
    picks: Array | None = None

    def __getitem__(self, link: int) -> Vector:
        return self.vectors[link if self.picks is None else self.picks[link]]

    def addresses(self, size: int) -> Array:
        if not isinstance(self.vectors, np.ndarray):
            assert all(vector.shape == (size,) for vector in self.vectors)
            return np.array(addresses(self.vectors), np.uintp)
        assert self.vectors.shape[1] == size
        picks = np.arange(len(self.vectors)) if self.picks is None else self.picks
        rows: Array = addresses([self.vectors])[0] + 4 * size * picks.astype(np.uintp)
        return rows


class Kernels:
    """The step's loops in NumPy."""

    def average(self, mean: Vector, values: Vector, keep: float) -> None:
        """Sets both to `keep * mean + (1 - keep) * values`."""
        values *= np.float32(1 - keep)
        mean *= np.float32(keep)
        mean += values
        values[...] = mean

    def descend(self, x: Vector, v: Vector, lr: float) -> None:
        x -= np.float32(lr) * v

    def add_news(
        self, new: Vector, g: Vector, e: Vector, late: float, factor: float, kappa: float
    ) -> None:
        """Adds `(new - g) * late * factor` to `e`, and sets `new` to that plus `kappa` old `e`."""
        new -= g
        new *= np.float32(late)
        new *= np.float32(factor)
        e += new
        new *= np.float32(1 - kappa)
        new += np.float32(kappa) * e

    def book(self, sent: Vector, g: Vector, e: Vector, beta: float) -> None:
        """Takes what was sent out of the backlog `e`, and adds `beta` of it to the estimate `g`."""
        e -= sent
        g += np.float32(beta) * sent

    def add_estimate(self, sum_: Vector, estimate: Vector, factor: float, beta: float) -> None:
        """Adds `factor * estimate` to `sum_`, and `beta * sum_` to `estimate`, as they were."""
        addend = np.float32(factor) * estimate
        estimate += np.float32(beta) * sum_
        sum_ += addend

    def is_finite(self, values: Array) -> bool:
        return bool(np.isfinite(values).all())

    def add_pulls(
        self,
        total: Vector,
        ours: Vector,
        firsts: Sequence[int] | Array,
        theirs: Rows,
        weights: Array,
        factor: float = 1,
        flows: tuple[Rows, Array] | None = None,
    ) -> None:
        """Adds `factor * sum(w_j * (theirs_j - ours))` to each row of `total`.

        Row `r` has the links from `firsts[r]` to before `firsts[r + 1]`. With `flows`, each term
        goes into its link's flow, and the sum is over the flows, each times its own factor.
        """
        for row, own, ends in zip(*np.atleast_2d(total, ours), pairwise(firsts), strict=True):
            terms = np.zeros_like(own)
            for link in range(*ends):
                term = theirs[link] - own
                term *= np.float32(weights[link])
                if flows:
                    flow = flows[0][link]
                    flow += term
                    np.multiply(flow, np.float32(flows[1][link]), out=term)
                terms += term
            terms *= np.float32(factor)
            row += terms


class Compiled(Kernels):
    """The same loops in C, from kernels.c."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        for name, arguments in _SIGNATURES.items():
            getattr(library, name).argtypes = arguments
        library.lowrank_write.restype = c_int64  # a length. Every other result is small

    def average(self, mean: Vector, values: Vector, keep: float) -> None:
        self._library.average(*addresses([mean, values]), mean.size, keep, 1 - keep)

    def descend(self, x: Vector, v: Vector, lr: float) -> None:
        self._library.descend(*addresses([x, v]), x.size, lr)

    def add_news(
        self, new: Vector, g: Vector, e: Vector, late: float, factor: float, kappa: float
    ) -> None:
        self._library.add_news(*addresses([new, g, e]), new.size, late, factor, kappa, 1 - kappa)

    def book(self, sent: Vector, g: Vector, e: Vector, beta: float) -> None:
        self._library.book(*addresses([sent, g, e]), sent.size, beta)

    def add_estimate(self, sum_: Vector, estimate: Vector, factor: float, beta: float) -> None:
        self._library.add_estimate(*addresses([sum_, estimate]), sum_.size, factor, beta)

    def is_finite(self, values: Array) -> bool:
        if values.dtype == np.float32 and values.flags.carray:
            return bool(self._library.is_finite(address(values), values.size))
        return super().is_finite(values)

    def add_pulls(
        self,
        total: Vector,
        ours: Vector,
        firsts: Sequence[int] | Array,
        theirs: Rows,
        weights: Array,
        factor: float = 1,
        flows: tuple[Rows, Array] | None = None,
    ) -> None:
        rows, size = len(firsts) - 1, ours.shape[-1]
        tables = [np.asarray(firsts, np.int64), theirs.addresses(size), weights.astype(np.float32)]
        if flows:
            tables += [flows[0].addresses(size), flows[1].astype(np.float32)]
        assert rows * size == ours.size and all(len(each) == firsts[-1] for each in tables[1:])
        pointers = [*(table.tobytes() for table in tables), None, None][:5]
        self._library.add_pulls(*addresses([total, ours]), rows, size, *pointers, factor)

    def code(
        self, copy: Vector, private: Vector | None, payload: Array, edges: Array, width: int
    ) -> bool:
        """Encodes `private - copy` into the payload or, without `private`, adds it to `copy`.

        For `sign` (a width of 1) and `quant`, whose classes are the NumPy twins. Returns whether
        all was finite.
        """
        payload, size, blocks = np.ascontiguousarray(payload), copy.shape[-1], len(edges) - 1
        payload_size = blocks * min(width, 2) + (size * width + 7) // 8
        assert edges[-1] == size and payload.shape == (*copy.shape[:-1], payload_size)
        vectors = [*addresses([copy]), None] if private is None else addresses([copy, private])
        rows = payload.size // max(1, payload_size)
        arguments = (payload.ctypes.data, rows, payload_size, address(edges), blocks, width)
        return bool(self._library.code(*vectors, *arguments))


def addresses(vectors: Sequence[Vector]) -> list[int]:
    """The addresses of float32 arrays, which must be writable, contiguous and of one shape."""
    for each in vectors:
        if each.shape != vectors[0].shape or each.dtype != np.float32 or not each.flags.carray:
            raise ValueError("a kernel needs writable, contiguous float32 arrays of one shape")
    return [address(each) for each in vectors]


def address(array: Array) -> int:
    try:  # several times as fast as the other way, which shows in a small model's round
        return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]
    except TypeError:
        if not array.flags.c_contiguous:
            raise ValueError("a kernel needs contiguous arrays") from None
        return array.ctypes.data  # it is read-only


def is_finite(values: Array) -> bool:
    return chosen.is_finite(values)


library: ctypes.CDLL | None = None
chosen = Kernels()
with suppress(OSError, AttributeError):  # never built, or for another machine or release
    chosen = Compiled(_loaded := ctypes.CDLL(str(Path(__file__).with_name("libkernels.so"))))
    library = _loaded
