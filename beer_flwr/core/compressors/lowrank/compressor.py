"""The compressor as the mesh sees it: vectors in, payloads out, and back."""

import math
from collections.abc import Collection, Mapping
from itertools import accumulate

import numpy as np

from beer_flwr.core.compressors import bits
from beer_flwr.core.compressors.base import Codec, Payload
from beer_flwr.core.compressors.lowrank import expand, native, stream, units
from beer_flwr.core.compressors.lowrank.encoder import Shares, Zeros, choose_part, share_for
from beer_flwr.core.compressors.lowrank.parts import Hints, Part, shapes_of, streams_of
from beer_flwr.core.layout import Layout, Role, Tensor, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.core.threads import in_threads
from beer_flwr.errors import PayloadError

SMALL_MODEL = 512  # values. Up to here a round's framing costs about as much as precision does
_ALMOST_ALL = 1 - 1e-6
_FLUSH_ROUNDS = 25  # a flush sends at most what so many rounds would
_LENGTH_BYTES = 4


class LowRank(Codec):
    """The `lowrank` codec.

    Payloads vary in length. One of exactly four bytes a value holds the values themselves.
    """

    def __init__(self, layout: Layout, share: float, most: float = 0) -> None:
        if not 0 < share <= 1:
            raise ValueError(f"a share must be above 0 and at most 1, not {share}")
        self.dimension = layout.size()
        self.size = max(1, 4 * self.dimension)
        self.alpha, self.most = share, most
        self._tensors = [tensor for tensor in layout.select(Role.TRAINED) if tensor.size]
        self._shapes = shapes_of(layout)
        self._starts = [0, *accumulate(shape.size for shape in self._shapes)]
        self._streams = streams_of(self._shapes) or [slice(0, 0)]
        # The longest are coded first, so that no thread is left alone with one at the end.
        sizes = [self._starts[run.stop] - self._starts[run.start] for run in self._streams]
        self._order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)

    def observe(self, x: Vector, update: Vector, hints: Hints) -> dict[str, int]:
        matrices = zip(self._tensors, self._matrices(x), self._matrices(update), strict=True)
        pruned = {tensor.name: int(Zeros.of(weights, own)) for tensor, weights, own in matrices}
        self.observe_sum(pruned, update, hints)
        return pruned

    def observe_sum(self, pruned: Mapping[str, int], S: Vector, hints: Hints) -> None:
        """Notes in `hints` which weights are pruned, and which lines get no update."""
        for tensor, own in zip(self._tensors, self._matrices(S), strict=True):
            hints[f"zeros/{tensor.name}"] = np.array(pruned.get(tensor.name, 0))
            units.note_idle_lines(tensor.name, own, hints)

    def compress(
        self,
        z: Vector,
        seed: Seeds,
        hints: Hints,
        *,
        exact: Collection[str] = (),
        flush: float = 0,
        budgets: Mapping[str, float] | None = None,
    ) -> Payload:
        """Keeps at least the share of each tensor's energy, in the units that were observed."""
        matrices = self._matrices(np.ascontiguousarray(z))
        share = max(self.alpha, _ALMOST_ALL * (self.dimension <= SMALL_MODEL))
        share = max(share, min(flush, 1 - (1 - share) ** _FLUSH_ROUNDS))
        if share > _ALMOST_ALL and z.any():
            return z.astype("<f4").view(np.uint8)
        most, budgets = max(share, self.most), budgets if self.most > self.alpha else None
        write = native.write if native.is_built() else stream.write

        def part_of(tensor: Tensor, values: Vector) -> Part:
            if tensor.name in exact:
                return Part(exact=values)
            least = min(share, share_for((budgets or {}).get(tensor.name, math.inf) / tensor.size))
            shares = Shares(min(least, _ALMOST_ALL), min(most, _ALMOST_ALL))
            return choose_part(tensor, values, shares, seed, hints)

        def encode(number: int) -> tuple[int, Payload]:
            run = self._streams[number]
            parts = [*map(part_of, self._tensors[run], matrices[run])]
            return number, write(self._shapes[run], parts)

        pieces = []
        for _, content in sorted(in_threads(encode, self._order, self.dimension)):
            pieces += [np.array([content.size], "<u4").view(np.uint8), content]
        del pieces[-2]  # the last stream has no length
        payload = np.concatenate(pieces)
        return z.astype("<f4").view(np.uint8) if 0 < 4 * z.size <= payload.size else payload

    def add_one(self, total: Vector, payload: Payload, weight: float) -> None:
        self._require_vector(total)
        if not total.flags.carray:
            raise ValueError("the total must be writable and contiguous")
        if payload.size == 4 * self.dimension:
            expand.add_scaled(total, bits.from_bytes(payload, "<f4"), weight)
            return
        add, contents = native.add if native.is_built() else expand.add, self._split(payload)

        def add_stream(number: int) -> None:
            run = self._streams[number]
            add(total[self._starts[run.start] :], self._shapes[run], contents[number], weight)

        list(in_threads(add_stream, self._order, self.dimension))

    def _split(self, payload: Payload) -> list[Payload]:
        """The payload's streams. Each but the last comes after its length."""
        if not 1 <= payload.size <= self.size:
            raise PayloadError(f"a payload of {payload.size} bytes where 1 to {self.size} are due")
        contents = []
        for _ in self._streams[1:]:
            end = _LENGTH_BYTES + int.from_bytes(payload[:_LENGTH_BYTES].tobytes(), "little")
            if end > payload.size:
                raise PayloadError("a payload that ends within a stream")
            contents.append(payload[_LENGTH_BYTES:end])
            payload = payload[end:]
        return [*contents, payload]

    def _require_vector(self, vector: Vector) -> None:
        if vector.shape != (self.dimension,) or vector.dtype != np.float32:
            raise ValueError(f"expected a float32 vector of {self.dimension} values")

    def _matrices(self, vector: Vector) -> list[Vector]:
        self._require_vector(vector)
        starts = zip(self._shapes, self._starts, strict=False)
        return [vector[start : start + shape.size].reshape(shape) for shape, start in starts]
