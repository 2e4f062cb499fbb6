"""Packing numbers into little-endian bytes, along the last axis."""

import numpy as np

from beer_flwr.core.compressors.base import Payload
from beer_flwr.core.layout import Array


def to_bytes(values: Array, dtype: str) -> Payload:
    return np.array(values, dtype, order="C", ndmin=1).view(np.uint8)


def from_bytes(payload: Payload, dtype: str) -> Array:
    return np.array(payload, order="C").view(dtype)


def packed_size(count: int, width: int = 1) -> int:
    return (count * width + 7) // 8


def pack_flags(flags: Array) -> Payload:
    return np.packbits(flags, axis=-1, bitorder="little")


def unpack_flags(payload: Payload, count: int) -> Array:
    return np.unpackbits(payload, axis=-1, count=count, bitorder="little").view(np.bool_)


def pack_integers(values: Array, width: int) -> Payload:
    """The low `width` bits of each value, as planes: bit 0 of every value, then bit 1, ..."""
    *leading, count = values.shape
    narrow = values.astype(np.min_scalar_type(-(1 << width)), copy=False)
    planes = np.empty((*leading, width, count), np.bool_)
    for bit in range(width):
        np.not_equal(narrow & (1 << bit), 0, out=planes[..., bit, :])
    return pack_flags(planes.reshape(*leading, width * count))


def unpack_integers(payload: Payload, count: int, width: int, *, signed: bool = False) -> Array:
    leading = payload.shape[:-1]
    planes = unpack_flags(payload, width * count).reshape(*leading, width, count)
    values = np.zeros((*leading, count), np.min_scalar_type(-(1 << width)))
    for bit in reversed(range(width)):
        values += values  # quicker than a shift
        values |= planes[..., bit, :].view(np.int8)
        if signed and bit == width - 1:  # two's complement: the top bit counts negatively
            np.negative(values, out=values)
    return values
