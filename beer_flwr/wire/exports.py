"""A model's file, signed by its node and sealed for readers that need not be online.

The bytes are: the head's length in four, the head, the sealed file, and a signature of all that.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke

from beer_flwr.core.compressors import Payload
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import parse, sha256
from beer_flwr.wire.seal import Key, decrypt, encrypt
from beer_flwr.wire.signatures import (
    SIGNATURE_BYTES,
    PublicKey,
    Purpose,
    SigningKey,
    is_signed,
    sign,
)

_SUITE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
# A file may hold float64, integer buffers and a tied tensor's other names.
_BYTES_PER_VALUE, _SLACK_BYTES = 32, 64 << 20


def most_export_bytes(values: int) -> int:
    return values * _BYTES_PER_VALUE + _SLACK_BYTES


def seal_export(
    head: pb.Export, file: bytes, sender: SigningKey, readers: Iterable[PublicKey]
) -> list[Payload]:
    """Seals a file for the readers, and returns the export in parts. It sets `head.wraps`."""
    secret = Key().secret
    head.wraps[:] = [_SUITE.encrypt(secret, reader, _info(head)) for reader in readers]
    encoded = head.SerializeToString()
    parts = [len(encoded).to_bytes(4), encoded, encrypt(file, secret, 0, bytes(8))]
    parts.append(sign(sender, Purpose.EXPORT, sha256(parts)))
    return [np.frombuffer(part, np.uint8) for part in parts]


def export_head(body: Payload) -> pb.Export:
    """An export's head, unchecked. Only `open_export` shows that it is true."""
    return parse(pb.Export, body[4 : _file_start(body)].tobytes(), "an export")


def open_export(body: Payload, sender: PublicKey, reader: SigningKey) -> Payload:
    """Checks and decrypts an export, and returns its file, in the memory of `body`."""
    signed, signature = body[:-SIGNATURE_BYTES], body[-SIGNATURE_BYTES:].tobytes()
    require_signed(sender, sha256([signed.data]), signature)
    head = export_head(body)
    for wrap in head.wraps:
        with suppress(InvalidTag):
            secret = _SUITE.decrypt(wrap, reader, _info(head))
            return decrypt(signed[_file_start(body) :], secret.ljust(16)[:16], 0, bytes(8))
    raise PayloadError("an export that is sealed for others")


def require_signed(sender: PublicKey, digest: bytes, signature: bytes) -> None:
    """Raises PayloadError unless the sender has signed the export with this SHA-256."""
    if not is_signed(sender, Purpose.EXPORT, digest, signature):
        raise PayloadError("an export that its node has not signed")


def _file_start(body: Payload) -> int:
    return 4 + int.from_bytes(body[:4].tobytes())


def _info(head: pb.Export) -> bytes:
    """The context that an export is encrypted under.

    With the sender's name in it, no other node can sign the same file as its own.
    """
    return Purpose.EXPORT.value + head.name.encode()
