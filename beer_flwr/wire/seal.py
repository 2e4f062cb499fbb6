"""Parcels under AES-128-GCM.

The plaintext is the parts, the header, and the header's length in two bytes. With the parts in
front, they are aligned in memory once they are decrypted, and need no copy.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from beer_flwr.core.compressors import Payload
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import pieces
from beer_flwr.wire.codec import parse
from beer_flwr.wire.parcels import Parcel

KEY_BYTES = TAG_BYTES = 16
MOST_SEAL_BYTES = 0xFFFF + 2 + TAG_BYTES  # A seal adds so much to the parts.

_DELTA_PARTS = 3
_STRIDE = 1 << 16  # Decrypting in pieces keeps a model's bytes in memory only once.


@dataclass(frozen=True)
class Key:
    number: int = 0
    secret: bytes = field(default_factory=lambda: os.urandom(KEY_BYTES), repr=False)


def seal(parcel: Parcel, key: Key, serial: int) -> Iterator[pb.Chunk]:
    """Encrypts a parcel chunk by chunk. A key must never seal two parcels under one serial."""
    parts = [*parcel.parts, np.frombuffer(_trailer(parcel.header), np.uint8)]
    left = sum(part.size for part in parts)
    encryptor = _cipher(key.secret, serial).encryptor()
    for offset, size, text in pieces(parts, TAG_BYTES):
        data = encryptor.update(text)
        left -= len(data)
        data = data if left else data + encryptor.finalize() + encryptor.tag
        number = 0 if offset else key.number
        yield pb.Chunk(serial=serial, offset=offset, size=size, key=number, data=data)


def decrypt(body: Payload, secret: bytes, serial: int = 0, bound_to: bytes = b"") -> Payload:
    """Decrypts in place. Raises PayloadError unless the key's holder has sealed just `body`."""
    text, tag = body[:-TAG_BYTES], body[-TAG_BYTES:].tobytes()
    decryptor = _cipher(secret, serial).decryptor()
    decryptor.authenticate_additional_data(bound_to)
    for start in range(0, text.size, _STRIDE):
        piece = text[start : start + _STRIDE]
        piece[:] = np.frombuffer(decryptor.update(piece.data), np.uint8)
    try:
        decryptor.finalize_with_tag(tag.ljust(TAG_BYTES))
    except InvalidTag:
        raise PayloadError("a parcel whose seal is broken") from None
    return text


def plaintext(parcel: Parcel) -> bytes:
    return b"".join([*(part.data for part in parcel.parts), _trailer(parcel.header)])


def read(text: Payload) -> Parcel:
    """The parcel in a plaintext, whose memory it shares. Check its sizes next."""
    end = text.size - 2 - int.from_bytes(text[-2:].tobytes())
    if end < 0:
        raise PayloadError("a header that is longer than its parcel")
    header = parse(pb.Header, text[end:-2].tobytes(), "a header")
    if header.HasField("delta"):
        sizes = [max(0, end - sum(header.sizes)), *header.sizes]
        header.sizes[:] = sizes + [0] * (_DELTA_PARTS - len(sizes))
    return Parcel.split(header, text[:end])


def _trailer(header: pb.Header) -> bytes:
    if header.HasField("delta"):
        sizes = header.sizes[1:]
        while sizes and not sizes[-1]:
            sizes.pop()
        header = pb.Header(delta=header.delta, sizes=sizes)
    encoded = header.SerializeToString()
    return encoded + len(encoded).to_bytes(2)


def _cipher(secret: bytes, serial: int) -> Cipher[modes.GCM]:
    return Cipher(algorithms.AES128(secret), modes.GCM(serial.to_bytes(12)))


def encrypt(
    text: bytes | memoryview, secret: bytes, serial: int = 0, bound_to: bytes = b""
) -> bytes:
    """Encrypts a text all at once. A key must never seal two texts under one serial."""
    encryptor = _cipher(secret, serial).encryptor()
    encryptor.authenticate_additional_data(bound_to)
    return encryptor.update(text) + encryptor.finalize() + encryptor.tag
