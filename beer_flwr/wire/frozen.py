"""Frozen tensors are compared one by one, and only those that differ travel."""

from collections.abc import Mapping

import numpy as np

from beer_flwr.core.compressors import bits
from beer_flwr.core.layout import Array, Layout, Payload, Role, Vector
from beer_flwr.errors import PayloadError
from beer_flwr.wire.codec import NOTHING, decode_vector, digest, encode_vector

MARK_BYTES = 16


def marks(layout: Layout, frozen: Mapping[str, Array]) -> bytes:
    """The start of each tensor's digest, end to end."""
    return b"".join(digest([frozen[t.name]])[:MARK_BYTES] for t in layout.select(Role.FROZEN))


def most_bytes(layout: Layout) -> int:
    return bits.packed_size(len(layout.select(Role.FROZEN))) + 4 * layout.size(Role.FROZEN)


def encode_frozen(
    layout: Layout, frozen: Mapping[str, Array], ours: bytes, theirs: Payload
) -> Payload:
    """A bit for each tensor, and then those whose bit is set. Nothing if all marks are equal."""
    if theirs.size != len(ours):
        raise PayloadError("holdings without a mark for each frozen tensor")
    differ = (np.frombuffer(ours, np.uint8) != theirs).reshape(-1, MARK_BYTES).any(axis=1)
    if not differ.any():
        return NOTHING
    values = encode_vector(_chosen(layout, differ).flatten(frozen, Role.FROZEN))
    return np.concatenate([bits.pack_flags(differ), values])


def decode_frozen(layout: Layout, part: Payload) -> dict[str, Vector]:
    count = len(layout.select(Role.FROZEN))
    flags, values = np.split(part, [bits.packed_size(count)])
    chosen = _chosen(layout, bits.unpack_flags(flags, count))
    if values.size != 4 * chosen.size(Role.FROZEN):
        raise PayloadError("frozen values that are not those of the tensors it names")
    return chosen.views(decode_vector(values), Role.FROZEN)


def _chosen(layout: Layout, flags: Array) -> Layout:
    return Layout(
        tuple(t for t, flag in zip(layout.select(Role.FROZEN), flags, strict=True) if flag)
    )
