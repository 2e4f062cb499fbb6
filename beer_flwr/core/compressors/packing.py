"""Lossless packing of a payload: its start as raw DEFLATE, and then the rest as it is.

A scale byte holds under two bits of news, while signs and levels are as good as random.
"""

import zlib

import numpy as np

from beer_flwr.core.layout import Payload
from beer_flwr.errors import PayloadError

_RAW_DEFLATE = -15
_FEWEST_SCALE_BYTES = 64  # the code's own table would take most of the gain


def may_pack(scale_bytes: int) -> bool:
    return scale_bytes >= _FEWEST_SCALE_BYTES


def pack(payload: Payload, scale_bytes: int) -> Payload:
    """The payload with its scales deflated, or as it is if that would be no shorter."""
    if not may_pack(scale_bytes):
        return payload
    rest = payload[scale_bytes:]
    if np.count_nonzero(rest) < 0.8 * rest.size:  # such as an embedding's idle rows
        return pack_whole(payload)
    return min(payload, deflate_start(payload, scale_bytes, zlib.Z_HUFFMAN_ONLY), key=len)


def pack_whole(payload: Payload) -> Payload:
    """The whole payload deflated, if that is shorter. It suits long runs of one byte."""
    return min(payload, deflate_start(payload, payload.size, zlib.Z_RLE), key=len)


def deflate_start(payload: Payload, length: int, strategy: int) -> Payload:
    deflater = zlib.compressobj(wbits=_RAW_DEFLATE, strategy=strategy)
    pieces = deflater.compress(payload[:length].data), deflater.flush(), payload[length:].data
    return np.frombuffer(b"".join(pieces), np.uint8)


def unpack(part: Payload, size: int) -> Payload:
    """The payload of `size` bytes that a part of a delta stands for."""
    if part.size >= size:
        return part
    inflater = zlib.decompressobj(_RAW_DEFLATE)
    try:
        start = inflater.decompress(part.data, size + 1)
    except zlib.error:
        raise PayloadError("a packed payload that does not inflate") from None
    if not inflater.eof or len(start) + len(inflater.unused_data) != size:
        raise PayloadError(f"a packed payload that does not unpack to {size} bytes")
    return np.frombuffer(start + inflater.unused_data, np.uint8)
