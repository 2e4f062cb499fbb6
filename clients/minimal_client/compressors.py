"""The compressors that every client has."""

import math
import sys

import numpy as np
from wire import Violation, f32, finite


class Compressor:
    """none, sign and quant:B (Z1 to Z3)."""

    def __init__(self, name, layout):
        self.kind, _, width = name.partition(":")
        if self.kind not in ("none", "sign", "quant"):
            sys.exit(f"this client lacks the compressor {name!r}")  # N11
        lengths = []
        for tensor in layout.tensors:  # section 2.2
            size = math.prod(tensor.shape)
            run = tensor.shape[-1] if tensor.by_row else size
            lengths += [min(32, run - start) for start in range(0, run, 32)] * (size // max(1, run))
        self.lengths, self.d, self.width = lengths, sum(lengths), int(width or 1)
        self.starts = np.cumsum([0, *lengths[:-1]])
        self.head = len(lengths) * (2 if self.kind == "quant" else 1)
        self.size = 4 * self.d if name == "none" else self.head + (self.d * self.width + 7) // 8

    def decode(self, payload):
        if self.kind == "none":
            return np.frombuffer(payload, "<f4")
        head = np.frombuffer(payload[: self.head], "u1" if self.kind == "sign" else "<u2")
        words = np.repeat(head, self.lengths).astype(np.uint32)
        bits = np.unpackbits(np.frombuffer(payload[self.head :], "u1"), bitorder="little")
        planes = bits[: self.d * self.width].reshape(self.width, self.d).astype(np.uint32)
        if self.kind == "sign":
            return (planes[0] << 31 | words << 23).view(f32)
        places = 2 ** np.arange(self.width)
        places[-1] *= -1
        return (words << 16).view(f32) * (places @ planes).astype(f32)

    def encode(self, z):
        if self.kind == "none":
            return z.tobytes()
        if self.kind == "sign":
            means = (np.add.reduceat(np.abs(z).astype(float), self.starts) / self.lengths).astype(
                f32
            )
            head = np.minimum((means.view(np.uint32) + 0x400000) >> 23, 254).astype("u1")
            planes = z < 0
        else:
            top = 2 ** (self.width - 1)
            high, low = np.maximum.reduceat(z, self.starts), np.minimum.reduceat(z, self.starts)
            steps = np.maximum(np.maximum(high, -low) / f32(top), f32(2**-126))
            largest = (np.finfo(f32).max / f32(top)).view(np.uint32) >> 16
            words = np.minimum((steps.view(np.uint32) + 0xFFFF) >> 16, largest)
            words[high > -low] |= 0x8000
            levels = np.rint(z / np.repeat((words << 16).view(f32), self.lengths))
            levels = np.clip(levels, -top, top - 1).astype(int)
            head, planes = words.astype("<u2"), (levels >> np.arange(self.width)[:, None]) & 1
        return head.tobytes() + np.packbits(planes, bitorder="little").tobytes()

    def apply(self, part, vector, share=1):  # C1, C2
        if not part:
            return vector
        if len(part) != self.size:  # P9
            raise Violation("a payload that is packed")
        return finite(vector + f32(share) * self.decode(part))
