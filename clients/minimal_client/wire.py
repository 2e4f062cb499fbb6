"""The messages, and what any vector on the wire goes through."""

import hashlib
import itertools
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from google.protobuf import descriptor_pb2, message_factory

f32 = np.float32


_schema = Path(__file__).with_name("beer.binpb").read_bytes()  # beer.proto, compiled
_classes = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(_schema).file)
pb = SimpleNamespace(**{name.split(".")[-1]: kind for name, kind in _classes.items()})


class Violation(Exception):
    """A neighbour broke a rule (L14)."""


def digest(vector):  # M2
    return hashlib.sha256(vector.tobytes()).digest()


def checksum(*vectors):  # M3
    return zlib.crc32(b"".join(vector.tobytes() for vector in vectors))


def weight_of(head):  # A10
    return valid_weight(head.weight) if head.HasField("weight") else 1


def valid_weight(weight):
    if not 0 <= weight < np.inf:
        raise Violation("a weight that is out of range")
    return weight


def size_of(vector):  # section 1.8: its norm, as it travels
    norm = f32(min(np.linalg.norm(vector.astype(float)), 1e38))
    return (int(norm.view(np.uint32)) + 0xFFFFF) >> 20


def value_of(size):
    if size >= 0x7F8:
        raise Violation("a size that is not finite")
    return float(np.uint32(size << 20).view(f32))


def check_numbers(delta):  # L14
    weight_of(delta), value_of(delta.size), value_of(delta.length)


def split(header, body):
    ends = [0, *itertools.accumulate(header.sizes)]
    return [body[a:b] for a, b in itertools.pairwise(ends)]


def finite(vector):
    if not np.isfinite(vector).all():
        raise Violation("a value that is not finite")
    return vector


def floats(data):
    return finite(np.frombuffer(data, "<f4"))
