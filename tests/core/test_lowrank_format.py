"""A decoder that follows docs/lowrank.md word for word, and shares nothing with the product's."""

import math
import struct
from fractions import Fraction

import numpy as np
import pytest

from beer_flwr.conformance.catalog import vectors
from beer_flwr.core.compressors.lowrank import LowRank, native
from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.errors import PayloadError


class Invalid(Exception):
    pass


def require(condition):
    if not condition:
        raise Invalid


def f32(x):
    """Rounding twice is harmless: binary64 has more than twice the digits of binary32."""
    try:
        return struct.unpack("<f", struct.pack("<f", x))[0]
    except OverflowError:
        return math.inf


def add(total, start, factor, values):
    for i, value in enumerate(values, start):
        total[i] = f32(total[i] + f32(f32(factor) * value))
        require(math.isfinite(total[i]))


def first_state(name, *index):
    if name not in ("run", "above"):
        return [2**23, 32 if name == "sign" else 4]
    mean = (2 + index[-1] % 2) * 2 ** (index[-1] // 2)
    a, b = (256, mean) if name == "run" else (384, mean + 16) if index[1] else (192, mean + 4)
    return [2**24 * a // (a + b), 24]


def class_of(x):
    octave = max(x.bit_length(), 2) - 2
    return min(2 * octave + (x >> octave) % 2, 23)


class Decoder:
    def __init__(self, payload):
        self.unread, self.contexts, self.previous = list(payload[::-1]), {}, -64
        self.low, self.high = 0, 2**32 - 1
        self.value = int.from_bytes(bytes(self.fetch() for _ in range(4)), "big")

    def fetch(self):
        return self.unread.pop() if self.unread else 0

    def decide(self, zero):
        split = self.low + ((self.high - self.low) * zero >> 24)
        b = self.value > split
        self.low, self.high = (split + 1, self.high) if b else (self.low, split)
        while self.low >> 24 == self.high >> 24:
            self.low = self.low * 256 % 2**32
            self.high = self.high * 256 % 2**32 + 255
            self.value = self.value * 256 % 2**32 + self.fetch()
        return b

    def bit(self, *name):
        zero, seen = self.contexts.get(name) or first_state(*name)
        b, shift = self.decide(zero), seen.bit_length() - 1
        zero += -(zero >> shift) if b else (2**24 - zero) >> shift
        self.contexts[name] = zero, min(seen + 1, 256)
        return b

    def plain(self, n):
        return sum(self.decide(2**23) << place for place in reversed(range(n)))

    def number(self, name):
        n = 0
        while self.bit(name, n):
            n += 1
            require(n < 16)
        return 2 ** (n + 2) - 4 + self.plain(n + 2)

    def levels(self, kind, count, sums):
        out, i, last = [0] * count, 0, 0
        recent, usual = 2**15, (sums[0] + 3) * 256
        while i < count:
            size = 0
            if recent < 4096 and count - i >= 16:
                last = 0
                if not self.bit("run", kind, class_of(recent >> 4)):
                    recent, i = recent - (recent >> 2), i + 16
                    continue
                i, size = i + self.plain(4), 1
            column = i % len(sums)
            here = sums[column] + 3
            usual += here * 16 - (usual >> 4)
            k = class_of((recent + 512) * (here * 2**14 // usual) >> 14)
            while size < 15 and self.bit("above", kind, min(size, 2), k):
                size += 1
            recent += size * 4096 - (recent >> 4)
            sums[column] = min(sums[column] + size, 60000)
            if size == 15:
                size += self.number("escape")
                require(size <= 32767)
            last = 0 if size == 0 else 2 if self.bit("sign", kind, last) else 1
            out[i] = -size if last == 2 else size
            i += 1
        return out

    def scale(self, offset):
        n = self.number("gain")
        self.previous += n // 2 if n % 2 == 0 else -(n + 1) // 2
        g = self.previous + offset
        require(-1024 < g < 1024)
        return (8 + g % 8) * 2.0 ** (g // 8 - 3)

    def part(self, total, start, rows, columns, weight):
        short, long = sorted((rows, columns))
        u, w, short_sums, long_sums = [], [], [0] * short, [0] * long
        while short > 1 and len(u) < min(short, 128) and self.bit("more", min(len(u), 1)):
            if not u:
                side = 1 + self.number("patch")
                require(side <= 64 and long % side**2 == 0)
            s = self.scale(0)
            u.append(self.levels("DIRECTION", short, short_sums))
            w.append(line(s, self.levels("COEFFICIENT", long, long_sums), side))
        if u:
            unit, products = multiply(u, w, rows > columns)
            add(total, start, weight * unit, products)
        if self.bit("direct"):
            t = weight * self.scale(24)
            add(total, start, t, self.levels("DIRECT", rows * columns, [0] * columns))


def line(s, c, side):
    def cosine(f, x):
        angle = math.pi * f * (2 * x + 1) / (2 * side)
        return round(2**15 * math.sqrt((2 if f else 1) / side) * math.cos(angle))

    n, span = len(c) // side**2, range(side)
    table = [[cosine(f, x) for x in span] for f in span]
    order = sorted(((a, b) for a in span for b in span), key=lambda ab: (sum(ab), ab[0]))
    w = []
    for p in range(n):
        terms = [(a, b, level) for (a, b), level in zip(order, c[p::n], strict=True) if level]
        sums = (sum(table[a][y] * table[b][x] * v for a, b, v in terms) for y in span for x in span)
        w += [float(Fraction(s) * each / 2**30) for each in sums]
    return w


def multiply(u, w, is_tall):
    bound = 0.0
    for direction, values in zip(u, w, strict=True):
        bound += max(1, *map(abs, direction)) * max(map(abs, values))
    unit = 2.0 ** (math.frexp(bound)[1] - 24)
    whole = [[math.trunc(value / unit) for value in values] for values in w]
    left, right = (whole, u) if is_tall else (u, whole)
    places = ((i, j) for i in range(len(left[0])) for j in range(len(right[0])))
    return unit, [sum(a[i] * b[j] for a, b in zip(left, right, strict=True)) for i, j in places]


def by_the_page(shapes, payloads, weights):
    d = sum(map(math.prod, shapes))
    total = [0.0] * d
    try:
        for payload, weight in zip(payloads, weights, strict=True):
            require(1 <= len(payload) <= max(1, 4 * d))
            if len(payload) == 4 * d:
                add(total, 0, weight, struct.unpack(f"<{d}f", payload))
                continue
            decoder, start = Decoder(payload), 0
            for shape in shapes:
                if size := math.prod(shape):
                    rows = shape[0] if math.prod(shape[1:]) > 1 else 1
                    decoder.part(total, start, rows, size // rows, weight)
                    start += size
            require(not decoder.unread)
    except Invalid:
        return None
    return struct.pack(f"<{d}f", *total).hex()


def layout_of(shapes):
    return Layout(tuple(Tensor(str(i), tuple(shape)) for i, shape in enumerate(shapes)))


def by_the_product(shapes, payloads, weights):
    layout = layout_of(shapes)
    total = np.zeros(layout.size(), np.float32)
    try:
        LowRank(layout, 1).add_all(total, [np.frombuffer(p, np.uint8) for p in payloads], weights)
    except PayloadError:
        return None
    return total.tobytes().hex()


@pytest.mark.parametrize("entry", vectors("lowrank"), ids=lambda entry: entry["name"])
def test_every_decoder_gives_the_golden_vectors(entry, monkeypatch):
    given = entry["shapes"], list(map(bytes.fromhex, entry["payloads"])), entry["weights"]
    assert by_the_page(*given) == entry["total"]
    assert by_the_product(*given) == entry["total"]
    monkeypatch.setattr(native, "is_built", lambda: False)
    assert by_the_product(*given) == entry["total"]


@pytest.mark.parametrize(
    ("shapes", "share"),
    [
        ([(784, 10), (10,), (16, 4, 3, 3), (9, 1)], 0.99),
        ([(4, 4096)], 0.9),
        ([(4500, 2)], 0.99999),  # whose columns' sums reach their cap
    ],
)
def test_the_page_decodes_what_the_encoder_makes(shapes, share):
    layout, rng = layout_of(shapes), np.random.default_rng(0)
    z = np.sin(np.arange(layout.size()) / 30) + 0.2 * rng.normal(size=layout.size())
    payload = LowRank(layout, share).compress(z.astype(np.float32), np.array(1, np.uint64), {})
    given = shapes, [payload.tobytes()], [0.37]
    assert by_the_page(*given) == by_the_product(*given) is not None


def test_the_page_and_the_product_agree_on_random_bytes():
    rng, shapes = np.random.default_rng(0), [(3, 36), (20,), (16, 2)]
    givens = [(shapes, [rng.bytes(rng.integers(1, 24))], [0.7]) for _ in range(400)]
    outcomes = [by_the_page(*given) for given in givens]
    assert outcomes == [by_the_product(*given) for given in givens]
    assert 40 < outcomes.count(None) < 360
