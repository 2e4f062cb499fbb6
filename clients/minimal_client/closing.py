"""The closing payload of section 2.6."""

import math

import numpy as np
from wire import Violation, f32, finite


def cut(values, k):
    return (values.view(np.uint32) + ((1 << k) >> 1)) >> k


class Closing:
    def __init__(self, layout):
        self.sizes = [math.prod(tensor.shape) for tensor in layout.tensors]

    def choose(self, y, copies):
        """The `k` of each tensor. Zeros would be valid too."""
        k, ends = [], np.cumsum(self.sizes)[:-1]
        for own, *theirs in zip(*(np.split(each, ends) for each in (y, *copies)), strict=True):
            distance = max(np.linalg.norm((own - h).astype(float)) for h in theirs)
            norm = np.linalg.norm(own.astype(float))
            exact = own.size <= 64 or not distance or not norm
            k.append(0 if exact else int(np.clip(23 + math.log2(distance / norm / 16), 0, 16)))
        return bytes(k)

    def encode(self, y, h, k):
        each = np.repeat(np.uint32(list(k)), self.sizes)
        s = cut(y, each) - cut(h, each)
        u = (s << 1) ^ -(s >> 31)
        return k + u.astype("<u4").view("u1").reshape(-1, 4).T.tobytes()

    def decode(self, payload, h):  # F1
        """The vector, and its `k`."""
        if len(payload) != len(self.sizes) + 4 * h.size:  # P9
            raise Violation("a closing payload that is packed")
        k, planes = payload[: len(self.sizes)], payload[len(self.sizes) :]
        if max(k) > 16:
            raise Violation("a closing payload that drops too many bits")
        each = np.repeat(np.uint32(list(k)), self.sizes)
        u = np.frombuffer(np.frombuffer(planes, "u1").reshape(4, -1).T.tobytes(), "<u4")
        return finite(((cut(h, each) + ((u >> 1) ^ -(u & 1))) << each).view(f32)), k
