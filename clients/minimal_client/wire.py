"""The messages, and what any vector on the wire goes through."""

import hashlib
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


def checksum(h, g):  # M3
    return zlib.crc32(h.tobytes() + g.tobytes())


def finite(vector):
    if not np.isfinite(vector).all():
        raise Violation("a value that is not finite")
    return vector


def floats(data):
    return finite(np.frombuffer(data, "<f4"))
