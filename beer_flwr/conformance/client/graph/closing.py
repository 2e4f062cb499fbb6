"""The closing payload of section 16."""

import math
from collections.abc import Sequence

import numpy as np

from beer_flwr.core.compressors import Payload
from beer_flwr.core.layout import Array, Layout, Role, Vector


class ClosingCode:
    def __init__(self, layout: Layout) -> None:
        self._sizes = [tensor.size for tensor in layout.select(Role.TRAINED)]
        self.tensors = len(self._sizes)
        self.size = self.tensors + 4 * sum(self._sizes)

    def per_value(self, k: Payload) -> Array:
        return np.repeat(k, self._sizes).astype(np.uint32)

    def encode(self, y: Vector, h: Vector, k: Payload) -> Payload:
        s = _cut(y, self.per_value(k)) - _cut(h, self.per_value(k))
        u = (s << 1) ^ (0 - (s >> 31))
        return np.concatenate([k, *((u >> 8 * plane).astype(np.uint8) for plane in range(4))])

    def decode(self, payload: Payload, h: Vector) -> Vector:
        k = self.per_value(payload[: self.tensors])
        b0, b1, b2, b3 = payload[self.tensors :].reshape(4, -1).astype(np.uint32)
        u = b0 | b1 << 8 | b2 << 16 | b3 << 24
        y: Vector = ((_cut(h, k) + ((u >> 1) ^ (0 - (u & 1)))) << k).view(np.float32)
        return y

    def reference_k(self, y: Vector, copies: Sequence[Vector]) -> Payload:
        k, start = [], 0
        for size in self._sizes:
            part, start = slice(start, start + size), start + size
            distance = max(math.hypot(*(y[part] - h[part])) for h in copies)
            norm = math.hypot(*y[part])
            bits = 23 + math.log2(distance / norm / 16) if size > 64 and distance and norm else 0
            k.append(min(max(math.floor(bits), 0), 16))
        return np.array(k, np.uint8)


def _cut(values: Vector, k: Array) -> Array:
    words: Array = (values.view(np.uint32) + ((1 << k) >> 1)) >> k
    return words
