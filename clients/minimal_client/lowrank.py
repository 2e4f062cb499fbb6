"""The `lowrank` compressor (Z8): the decoder of docs/lowrank.md, and the simplest valid encoder."""

import math
from collections import defaultdict

import numpy as np
from wire import Violation, f32, finite

WORD, ONE = 2**32, 2**24


def require(condition):
    if not condition:
        raise Violation("a malformed lowrank payload")


def magnitude_class(x):
    octave = max(x.bit_length(), 2) - 2
    return min(2 * octave + (x >> octave) % 2, 23)


def first_context(name, k):
    """The chance of a 0, and how much the context has seen."""
    mean = (2 + k % 2) << k // 2
    odds = {"run": (256, mean), "above0": (192, mean + 4)}.get(name, (384, mean + 16))
    if name.startswith(("run", "above")):
        return [ONE * odds[0] // sum(odds), 24]
    return [ONE // 2, 32 if name == "sign" else 4]


class Reader:
    def __init__(self, payload):
        self.payload, self.fetched = payload, 4
        self.low, self.high = 0, WORD - 1
        self.value = int.from_bytes(payload[:4].ljust(4, b"\0"), "big")
        self.contexts, self.previous = defaultdict(dict), -64

    def decide(self, zero):
        split = self.low + ((self.high - self.low) * zero >> 24)
        bit = self.value > split
        self.low, self.high = (split + 1, self.high) if bit else (self.low, split)
        while self.low >> 24 == self.high >> 24:
            byte = self.payload[self.fetched] if self.fetched < len(self.payload) else 0
            self.low, self.high = self.low * 256 % WORD, self.high * 256 % WORD + 255
            self.value, self.fetched = self.value * 256 % WORD + byte, self.fetched + 1
        return bit

    def bit(self, name, k=0, kind=None):
        contexts = self.contexts[kind, name]
        zero, seen = contexts.get(k) or first_context(name, k)
        bit, shift = self.decide(zero), seen.bit_length() - 1
        zero = zero - (zero >> shift) if bit else zero + ((ONE - zero) >> shift)
        contexts[k] = zero, min(seen + 1, 256)
        return bit

    def plain(self, count):
        return sum(self.decide(ONE // 2) << place for place in reversed(range(count)))

    def number(self, name):
        n = 0
        while self.bit(name, n):
            n += 1
            require(n < 16)
        return 2 ** (n + 2) - 4 + self.plain(n + 2)

    def scale(self, offset):
        n = self.number("gain")
        self.previous += -(n + 1) // 2 if n % 2 else n // 2
        gain = self.previous + offset
        require(abs(gain) < 1024)
        return math.ldexp(8 + gain % 8, gain // 8 - 3)

    def levels(self, kind, count, sums):
        out, i, last = np.zeros(count), 0, 0
        recent, usual = 2**15, (sums[0] + 3) * 256
        while i < count:
            size = 0
            if recent < 4096 and count - i >= 16:
                last = 0
                if not self.bit("run", magnitude_class(recent >> 4), kind):
                    recent, i = recent - (recent >> 2), i + 16
                    continue
                i, size = i + self.plain(4), 1
            column = i % len(sums)
            here = sums[column] + 3
            usual += here * 16 - (usual >> 4)
            k = magnitude_class((recent + 512) * (here * 2**14 // usual) >> 14)
            while size < 15 and self.bit(f"above{min(size, 2)}", k, kind):
                size += 1
            recent += size * 4096 - (recent >> 4)
            sums[column] = min(sums[column] + size, 60000)
            if size == 15:
                size += self.number("escape")
                require(size <= 32767)
            last = size and 1 + self.bit("sign", last, kind)
            out[i], i = -size if last == 2 else size, i + 1
        return out

    def units(self, axis, count):
        if count == 1 or not self.bit("scaled", axis):
            return np.ones(count)
        exponents = self.levels("exponent", count, [0] * count)
        require(abs(exponents).max() <= 15)
        return 4**exponents

    def add_part(self, matrix, share):
        rows, columns = matrix.shape
        if self.bit("exact"):
            words = np.array([self.plain(32) for _ in range(matrix.size)], np.uint32)
            matrix += f32(share) * words.view(f32).reshape(matrix.shape)
            return
        units = np.outer(self.units(0, rows), self.units(1, columns))
        if products := self.products(*sorted(matrix.shape)):
            values, unit = products
            values = values.T if rows > columns else values
            matrix += f32(share * unit) * (values * units).astype(f32)
        if self.bit("direct"):
            step = f32(share * self.scale(24))
            levels = self.levels("direct", matrix.size, [0] * columns)
            matrix += step * (levels.reshape(matrix.shape) * units).astype(f32)

    def products(self, short, long):
        """Their sum with the short side first, as integers, and its unit. Or None."""
        u, w, short_sums, long_sums = [], [], [0] * short, [0] * long
        while short > 1 and len(u) < min(short, 128) and self.bit("more", min(len(u), 1)):
            if not u:
                side = 1 + self.number("patch")
                require(side <= 64 and long % side**2 == 0)
            scale = self.scale(0)
            u.append(self.levels("direction", short, short_sums))
            w.append(scale * from_patches(self.levels("coefficient", long, long_sums), side))
        if not u:
            return None
        bound = 0
        for direction, line in zip(u, w, strict=True):
            bound += max(1, abs(direction).max()) * abs(line).max()
        unit = math.ldexp(1, math.frexp(bound)[1] - 24)
        return np.transpose(u) @ np.trunc(np.array(w) / unit) + 0, unit


def from_patches(levels, side):
    f, x = np.ogrid[:side, :side]
    cosines = np.sqrt(np.where(f, 2, 1) / side) * np.cos(np.pi * f * (2 * x + 1) / (2 * side))
    table = np.rint(2**15 * cosines) / 2**15
    spectra = np.zeros((levels.size // side**2, side**2))
    spectra[:, np.argsort((f + x).ravel(), kind="stable")] = levels.reshape(side**2, -1).T
    return (table.T @ spectra.reshape(-1, side, side) @ table).ravel()


class LowRank:
    def __init__(self, layout):
        self.streams, self.size = [[]], 0
        for tensor in layout.tensors:
            if size := math.prod(tensor.shape):
                rows = tensor.shape[0] if math.prod(tensor.shape[1:]) > 1 else 1
                if sum(map(math.prod, self.streams[-1])) >= 2**18:
                    self.streams.append([])
                self.streams[-1].append((rows, size // rows))
                self.size += 4 * size

    def encode(self, z):
        """It saves no bytes, but lets this client take part."""
        return z.tobytes()

    def apply(self, payload, vector, share=1):
        require(1 <= len(payload) <= max(1, self.size))
        if len(payload) == self.size:
            return finite(vector + f32(share) * np.frombuffer(payload, "<f4"))
        total, start = vector.copy(), 0
        for shapes in self.streams:
            stream = payload
            if shapes is not self.streams[-1]:
                end = 4 + int.from_bytes(payload[:4], "little")
                require(end <= len(payload))
                stream, payload = payload[4:end], payload[end:]
            reader = Reader(stream)
            for rows, columns in shapes:
                reader.add_part(total[start : start + rows * columns].reshape(rows, columns), share)
                start += rows * columns
            require(reader.fetched >= len(stream))
        return finite(total)
