"""The compressor as the mesh sees it: vectors in, payloads out, and back."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from beer_flwr.core.compressors.base import Codec, Payload
from beer_flwr.core.compressors.lowrank import expand, native, stream
from beer_flwr.core.compressors.lowrank.encoder import choose_parts
from beer_flwr.core.compressors.lowrank.parts import Shape, shapes_of
from beer_flwr.core.layout import Array, Layout, Role, Tensor, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.errors import PayloadError, payload_number

SMALL_MODEL = 512  # values. Up to here a round's framing costs about as much as precision does
_ALMOST_ALL = 1 - 1e-6
_INVALID = "a payload that is malformed, non-finite or overflows"


class LowRank(Codec):
    """Payloads vary in length. One of exactly four bytes a value holds the values themselves."""

    def __init__(self, layout: Layout, share: float) -> None:
        if not 0 < share <= 1:
            raise ValueError(f"a share must be above 0 and at most 1, not {share}")
        self.layout = layout
        self.dimension = layout.size()
        self.size = max(1, 4 * self.dimension)
        self.alpha = share

    def compress(self, z: Vector, seed: Seeds, hints: dict[str, Array]) -> Payload:
        """Keeps at least the share of the energy of `z`, which must be finite.

        `hints` is the sender's own memory between rounds. It is updated, and may be empty.
        """
        self._require_vector(z)
        if not self.dimension:
            return np.zeros(1, np.uint8)
        z = np.ascontiguousarray(z)
        share = max(self.alpha, _ALMOST_ALL) if self.dimension <= SMALL_MODEL else self.alpha
        if share <= _ALMOST_ALL or not z.any():
            parts = choose_parts(self._tensors, self._matrices(z), share, seed, hints)
            write = native.write if native.is_built() else stream.write
            if parts and (payload := write(self._shapes, parts, self.size - 1)) is not None:
                return payload
        return z.astype("<f4").view(np.uint8)

    def add_all(self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float]) -> None:
        self._add_all(total, payloads, weights, from_zero=False)

    def sum_all(self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float]) -> None:
        self._add_all(total, payloads, weights, from_zero=True)

    def _add_all(
        self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float], from_zero: bool
    ) -> None:
        self._require_vector(total)
        if not total.flags.carray:
            raise ValueError("the total must be writable and contiguous")
        terms = list(zip(payloads, map(float, weights), strict=True))
        if terms and native.is_built() and all(0 < each.size < self.size for each in payloads):
            index = native.add(total, self._shape_table, terms, from_zero=from_zero)
            if index < len(terms):
                with payload_number(index):
                    raise PayloadError(_INVALID)
            return
        if from_zero:
            total.fill(0)
        for index, (payload, weight) in enumerate(terms):
            with payload_number(index):
                self._add(total, payload, weight)

    def _add(self, total: Vector, payload: Payload, weight: float) -> None:
        if not 1 <= payload.size <= self.size:
            raise PayloadError(f"a payload of {payload.size} bytes where 1 to {self.size} are due")
        if payload.size == 4 * self.dimension:
            values = np.frombuffer(payload.tobytes(), "<f4").astype(np.float32)
            is_valid = expand.add_scaled(total, values, weight)
        elif native.is_built():
            is_valid = native.add(total, self._shape_table, [(payload, weight)]) == 1
        else:
            is_valid = True
            parts = stream.read(self._shapes, payload)
            for matrix, part in zip(self._matrices(total), parts, strict=True):
                if part.factors:
                    is_valid &= expand.add_factors(matrix, part.factors, weight)
                if part.direct:
                    is_valid &= expand.add_direct(matrix, part.direct, weight)
        if not is_valid:
            raise PayloadError(_INVALID)

    def _require_vector(self, vector: Vector) -> None:
        if vector.shape != (self.dimension,) or vector.dtype != np.float32:
            raise ValueError(f"expected a float32 vector of {self.dimension} values")

    def _matrices(self, vector: Vector) -> list[Vector]:
        matrices, start = [], 0
        for shape in self._shapes:
            matrices.append(vector[start : start + shape.size].reshape(shape))
            start += shape.size
        return matrices

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.layout.select(Role.TRAINED) if tensor.size]

    @cached_property
    def _shapes(self) -> list[Shape]:
        return shapes_of(self.layout)

    @cached_property
    def _shape_table(self) -> Array:
        return np.array(self._shapes, np.int64)
