"""The golden vectors against the specification, read word for word.

`scripts/generate-vectors --check` ties the vectors to the product. Nothing here uses the product's
arithmetic, so a change of it that the specification does not share fails.
"""

import hashlib
import math
import re
import struct
import zlib
from contextlib import suppress
from fractions import Fraction
from itertools import compress, pairwise

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf import json_format

from beer_flwr.conformance.catalog import vectors
from beer_flwr.wire import beer_pb2 as pb
from tests.support.processes import ROOT

f32 = np.float32
# `lowrank` has a page and tests of its own.
KINDS = re.findall(
    r"\*\*Z\d+\*\*.*? [Aa] `(?!lowrank)(\w+)\S*` payload", (ROOT / "docs/protocol.md").read_text()
)
LAYOUTS = vectors("primitives")["layouts"]


def draw(seed, i):
    z = (seed + (i + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


def blocks(layout):
    lengths = []
    for tensor in layout["tensors"]:
        shape = [int(n) for n in tensor.get("shape", [])]
        if tensor["role"] == "ROLE_TRAINED" and (size := math.prod(shape)):
            run = shape[-1] if tensor.get("by_row") else size
            lengths += [min(32, run - start) for start in range(0, run, 32)] * (size // run)
    return [range(a, b) for a, b in pairwise(np.cumsum([0, *lengths]).tolist())]


def from_bits(u):
    return np.uint32(u).view(f32)


def bits_of(value):
    return int(f32(value).view(np.uint32))


def planes(integers, w):
    n = len(integers)
    string = sum((x >> p & 1) << (p * n + i) for i, x in enumerate(integers) for p in range(w))
    return string.to_bytes(math.ceil(n * w / 8), "little")


def read_planes(data, n, w, *, signed):
    assert len(data) == math.ceil(n * w / 8)
    string = int.from_bytes(data, "little")
    integers = [sum((string >> (p * n + i) & 1) << p for p in range(w)) for i in range(n)]
    return [x - (x >> (w - 1) << w) for x in integers] if signed else integers


def short(a, p, top):
    spare = 24 - p
    rounded_up = -(-bits_of(max(a, 2.0**-126)) >> spare)
    return from_bits(min(rounded_up, bits_of(np.finfo(f32).max / f32(top)) >> spare) << spare)


def clamp(level, low, high):
    return int(min(max(level, low), high))


class Compressor:
    def __init__(self, entry):
        kind, _, argument = entry["compressor"].partition(":")
        self.blocks = blocks(LAYOUTS[entry["layout"]])
        self.d = d = self.blocks[-1].stop
        share, n = argument.endswith("%"), len(self.blocks) if kind == "topsign" else d
        self.B = math.ceil(n * Fraction(argument[:-1]) / 100) if share else int(argument or 1)
        self.k = min(self.B, n)
        self.encode = getattr(self, f"encode_{kind}")
        self.decode = getattr(self, f"decode_{kind}")

    def per_value(self, per_block):
        return [x for x, block in zip(per_block, self.blocks, strict=True) for _ in block]

    def scatter(self, indices, payload):
        z = np.zeros(self.d, f32)
        z[indices] = np.frombuffer(payload, "<f4", self.k)
        return z

    def decode_none(self, payload):
        return np.frombuffer(payload, "<f4")

    def encode_none(self, z, seed):
        return z.tobytes()

    def decode_sign(self, payload):
        nb = len(self.blocks)
        e, s = self.per_value(payload[:nb]), read_planes(payload[nb:], self.d, 1, signed=False)
        return [from_bits(s[i] << 31 | e[i] << 23) for i in range(self.d)]

    def encode_sign(self, z, seed):
        means = [math.fsum(abs(z[block])) / len(block) for block in self.blocks]
        e = bytes(min((bits_of(mean) + 0x400000) >> 23, 254) for mean in means)
        return e + planes([int(x < 0) for x in z], 1)

    def decode_topsign(self, payload):
        nb, z = len(self.blocks), np.zeros(self.d, f32)
        scaled = [(e, block) for e, block in zip(payload, self.blocks, strict=False) if e]
        words = struct.unpack(f"<{self.k}I", payload[nb:])
        for (e, block), word in zip(scaled, words, strict=False):
            z[block] = [from_bits((word >> i & 1) << 31 | e << 23) for i in range(len(block))]
        return z if len(scaled) <= self.k else None

    def encode_topsign(self, z, seed):
        means = [f32(math.fsum(abs(z[block])) / len(block)) for block in self.blocks]
        chosen = sorted(range(len(means)), key=lambda b: -means[b])[: self.k]
        e = bytes(x * (b in chosen) for b, x in enumerate(self.encode_sign(z, seed)[: len(means)]))
        sent = [z[block] for x, block in zip(e, self.blocks, strict=True) if x]
        words = [sum(int(x < 0) << i for i, x in enumerate(values)) for values in sent]
        return e + struct.pack(f"<{len(words)}I", *words).ljust(4 * self.k, b"\0")

    def decode_quant(self, payload):
        nb = len(self.blocks)
        words = self.per_value(struct.unpack_from(f"<{nb}H", payload))
        levels = read_planes(payload[2 * nb :], self.d, self.B, signed=True)
        return [from_bits(words[i] << 16) * f32(levels[i]) for i in range(self.d)]

    def encode_quant(self, z, seed):
        top = 2 ** (self.B - 1)
        parts = [z[block] for block in self.blocks]
        steps = [short(float(max(abs(p))) / top, 8, top) for p in parts]
        steps = [-s if max(p) > -min(p) else s for s, p in zip(steps, parts, strict=True)]
        levels = [clamp(round(float(x)), -top, top - 1) for x in z / f32(self.per_value(steps))]
        return b"".join(struct.pack("<H", bits_of(s) >> 16) for s in steps) + planes(levels, self.B)

    def topk_sizes(self):
        w = math.floor(math.log2(self.d // self.k))
        return self.k, w, self.k + ((self.d - 1) >> w)

    def decode_topk(self, payload):
        k, w, n = self.topk_sizes()
        end = 4 * k + math.ceil(k * w / 8)
        low = read_planes(payload[4 * k : end], k, w, signed=False)
        places = np.flatnonzero(read_planes(payload[end:], n, 1, signed=False)).tolist()
        if len(places) != k:
            return None
        indices = [(p - j) << w | low[j] for j, p in enumerate(places)]
        valid = all(a < b for a, b in pairwise([*indices, self.d]))
        return self.scatter(indices, payload) if valid else None

    def encode_topk(self, z, seed):
        k, w, n = self.topk_sizes()
        indices = sorted(sorted(range(self.d), key=lambda i: -abs(z[i]))[:k])
        places = {(index >> w) + j for j, index in enumerate(indices)}
        high = planes([int(p in places) for p in range(n)], 1)
        return z[indices].tobytes() + planes(indices, w) + high

    def randk_indices(self, seed):
        d, lo = self.d, [j * self.d // self.k for j in range(self.k + 1)]
        return [
            (lo[j] + draw(seed, j + 1) % (lo[j + 1] - lo[j]) + draw(seed, 0) % d) % d
            for j in range(self.k)
        ]

    def decode_randk(self, payload):
        return self.scatter(
            self.randk_indices(*struct.unpack("<Q", payload[4 * self.k :])), payload
        )

    def encode_randk(self, z, seed):
        return z[self.randk_indices(seed)].tobytes() + struct.pack("<Q", seed)

    def decode_gsgd(self, payload):
        levels = read_planes(payload[4:], self.d, self.B + (self.B < 3), signed=True)
        return np.frombuffer(payload, "<f4", 1) * f32(levels)

    def encode_gsgd(self, z, seed):
        w, top, z = self.B + (self.B < 3), 2 ** (self.B - 1), z.tolist()
        r = math.sqrt(self.d) / top
        tau = 1 + min(r * r, r)
        step = float(short(math.hypot(*z) / (top * tau), 24 - w, top))
        step = -step if max(*z, 0) > -min(*z, 0) else step
        levels = []
        for i, a in enumerate(x / (step * tau) for x in z):
            level = math.copysign(math.floor(abs(a) + (draw(seed, i) >> 11) / 2**53), a)
            levels.append(clamp(level, -top, min(top, 2 ** (w - 1) - 1)))
        return struct.pack("<f", step) + planes(levels, w)


def label(entry):
    return "-".join(entry[key] for key in ("compressor", "layout", "name"))


@pytest.mark.parametrize("kind", KINDS)
def test_payloads_decode_as_specified(kind):
    for entry in vectors(kind):
        with np.errstate(all="ignore"):
            z = Compressor(entry).decode(bytes.fromhex(entry["payload"]))
        valid = z is not None and np.isfinite(z).all()
        assert (f32(z).tobytes().hex() if valid else None) == entry["decoded"], label(entry)
    assert {entry["decoded"] is None for entry in vectors(kind)} == {True, False}


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_encode_as_specified(kind):
    for entry in (entry for entry in vectors(kind) if "input" in entry):
        z = np.frombuffer(bytes.fromhex(entry["input"]), "<f4")
        payload = Compressor(entry).encode(z, int(entry["seed"]))
        assert payload.hex() == entry["payload"], label(entry)


def test_primitives_are_as_specified():
    primitives = vectors("primitives")
    assert draw(1234567, 0) == 6457827717110365317  # SplitMix64's usual test value
    for entry in primitives["draws"]:
        assert [str(draw(int(entry["seed"]), i)) for i in range(4)] == entry["draws"]
    for entry in primitives["encoder_seeds"]:
        own, t = draw(int(entry["seed"]), entry["index"]), entry["round"]
        assert [str(draw(own, 2 * (t - 1) + s)) for s in (0, 1)] == [entry["q"], entry["q_g"]]
    for layout in LAYOUTS.values():
        assert [block.start for block in blocks(layout)] == layout["block_starts"]
    for entry in primitives["digests"]:
        assert hashlib.sha256(bytes.fromhex(entry["vector"])).hexdigest() == entry["digest"]
    for entry in primitives["sizes"]:
        norm = math.hypot(*np.frombuffer(bytes.fromhex(entry["vector"]), "<f4"))
        assert (bits_of(norm) + 0xFFFFF) >> 20 == entry["size"]
    for entry in primitives["checksums"]:
        assert zlib.crc32(bytes.fromhex(entry["h"] + entry["g"])) == entry["checksum"]


def test_frozen_values_travel_as_specified():
    entry = vectors("primitives")["frozen"]
    tensors, theirs = [*map(bytes.fromhex, entry["tensors"])], bytes.fromhex(entry["asker_marks"])
    differ = [
        hashlib.sha256(tensor).digest()[:16] != theirs[16 * i : 16 * i + 16]
        for i, tensor in enumerate(tensors)
    ]
    assert 0 < sum(differ) < len(differ)
    assert (planes(differ, 1) + b"".join(compress(tensors, differ))).hex() == entry["part"]


def test_every_message_has_bytes_that_match_its_json():
    types = {kind.full_name: name for name, kind in pb.DESCRIPTOR.message_types_by_name.items()}
    assert {entry["type"] for entry in vectors("messages")} == set(types)
    for entry in vectors("messages"):
        kind = getattr(pb, types[entry["type"]])
        parsed = kind.FromString(bytes.fromhex(entry["bytes"]))
        assert parsed == json_format.ParseDict(entry["json"], kind())


def test_parts_unpack_as_specified():
    for entry in vectors("packing"):
        part, inflater, payload = bytes.fromhex(entry["part"]), zlib.decompressobj(-15), b""
        with suppress(zlib.error):
            payload = inflater.decompress(part) + inflater.unused_data
        assert len(part) < entry["size"]
        valid = inflater.eof and len(payload) == entry["size"]
        assert (payload.hex() if valid else None) == entry["payload"], entry["name"]


def test_frames_carry_their_parcels_under_the_seal():
    for entry in vectors("parcels"):
        [chunk] = [pb.NodeFrame.FromString(bytes.fromhex(f)).chunk for f in entry["node_frames"]]
        text = AESGCM(bytes.fromhex(entry["key"])).decrypt(
            chunk.serial.to_bytes(12), chunk.data, b""
        )
        assert text.hex() == entry["plaintext"]
        end = len(text) - 2 - int.from_bytes(text[-2:])
        header = pb.Header.FromString(text[end:-2])
        if header.HasField("delta"):
            header.sizes[:] = [end - sum(header.sizes), *header.sizes, 0, 0][:3]
        assert header == json_format.ParseDict(entry["header"], pb.Header())
        assert list(header.sizes) == [len(part) // 2 for part in entry["parts"]]
        assert text[:end].hex() == "".join(entry["parts"])
