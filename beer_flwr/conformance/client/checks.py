"""Comparing what the subject has sent with what its mirror has computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beer_flwr.conformance.script import Failure, require, valid
from beer_flwr.core.compressors import Codec, Compressor, Payload
from beer_flwr.core.compressors.dense import Gsgd, Uncompressed
from beer_flwr.core.compressors.packing import unpack
from beer_flwr.core.layout import Array, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.core.step.guard import size_of

_ROUNDING = 1e-4  # The task's values are near 1.
_SIZE_TOLERANCE = 0.01


def require_close(
    seen: Vector, expected: Vector, rule: str | None, what: str, slack: Array | float = 0
) -> None:
    """The values must agree to within rounding, and the relative `slack`."""
    require(seen.size == expected.size, rule, f"{expected.size} values in {what}", seen.size)
    allowed = _ROUNDING + (_ROUNDING + slack) * abs(expected)
    if wrong := np.flatnonzero(~(abs(seen - expected) <= allowed)).tolist():
        raise Failure(
            f"{expected[wrong[0]]:.7g} at index {wrong[0]} of {what}",
            f"{seen[wrong[0]]:.7g}; {len(wrong)} of {seen.size} values differ",
            rule,
        )


def require_bits(seen: Array, expected: Array, rule: str, what: str) -> None:
    """Two vectors, or two payloads, must be the same bit for bit."""
    require(seen.size == expected.size, rule, f"{expected.size} values in {what}", seen.size)
    words = f"u{seen.itemsize}"
    for i in np.flatnonzero(seen.view(words) != expected.view(words)):
        raise Failure(f"{expected[i]:.9g} at index {i} of {what}", f"{seen[i]:.9g}", rule)


def require_size(seen: float, vector: Vector, rule: str, what: str) -> None:
    """A declared size must be the vector's norm, rounded up as the wire does."""
    least, most = (size_of(np.float32(1 + s * _SIZE_TOLERANCE) * vector) for s in (-1, 1))
    require(least <= seen <= most, rule, f"{size_of(vector):.4g} as {what}", f"{seen:.4g}")


def decoded(codec: Codec, payloads: Sequence[Payload], like: Vector, what: str) -> Vector:
    values = np.empty_like(like)
    with valid("C2", f"a valid payload as {what}"):
        codec.sum_all(values, payloads, [1] * len(payloads))
    return values


def require_encoding(
    codec: Codec, payloads: Sequence[Payload], z: Vector, what: str, seed: Seeds | None
) -> None:
    """The payloads must add up to a compression of `z`, and with a `seed` to the reference's."""
    values = decoded(codec, payloads, z, what)
    before, after = (float(np.linalg.norm(each)) for each in (z, z - values))
    if isinstance(codec, Uncompressed):
        require_close(values, z, None, what)
    elif isinstance(codec, Compressor):
        most = before * (1.1 if isinstance(codec, Gsgd) else 1)  # It contracts only on average.
        require(after < max(most, _ROUNDING), "C3", f"an error below {most:.6g} in {what}", after)
    else:
        most = ((1 - codec.alpha / 2) ** 0.5 + _ROUNDING) * before + _ROUNDING
        require(after <= most, "Z8", f"an error of at most {most:.6g} in {what}", after)
    if seed is not None and isinstance(codec, Compressor):
        require_bits(unpack(payloads[0], codec.size), codec.encode(z, seed), "C4", what)


@dataclass
class CheckingCodec:
    """Stands in for a codec in a mirror's step, and in place of encoding checks the `seen` payload.

    The step then goes on with that payload. An `exact` one must have the reference's bits.
    """

    codec: Codec
    seen: Payload
    what: str
    exact: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(self.codec, name)

    def compress(self, z: Vector, seed: Seeds, *_: object, **__: object) -> Payload:
        require_encoding(self.codec, [self.seen], z, self.what, seed if self.exact else None)
        return self.seen

    def encode_lag(self, public: Vector, private: Vector, seeds: Seeds) -> Payload:
        return self.compress(private - public, seeds)
