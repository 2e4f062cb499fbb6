"""The seal and the grant, written again so that the product's are tested and not trusted."""

import os
import secrets
from contextlib import suppress
from itertools import count

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from beer_flwr.conformance.script import Failure, parse, require
from beer_flwr.conformance.streams import cut
from beer_flwr.fleet.certificates import KeyPair
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.signatures import PublicKey, Purpose, is_signed, sign

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
_HINT_BYTES, _WRAP_BYTES = 4, 68


def plaintext(parcel: Parcel, address: int) -> bytes:
    header = pb.Header()
    header.CopyFrom(parcel.header)
    if header.HasField("delta"):
        del header.sizes[0]
        while header.sizes and not header.sizes[-1]:
            del header.sizes[-1]
    else:
        header.links[:] = [address]
    encoded = header.SerializeToString()
    return b"".join([*(part.tobytes() for part in parcel.parts), encoded, len(encoded).to_bytes(2)])


def read(text: bytes) -> Parcel:
    end = len(text) - 2 - int.from_bytes(text[-2:])
    require(end >= 0, "Q1", "a header and its length at the end of the plaintext", text[-32:])
    header = parse(pb.Header, text[end:-2])
    if header.HasField("delta"):
        first = max(0, end - sum(header.sizes))
        header.sizes[:] = [first, *header.sizes] + [0] * (2 - len(header.sizes))
    require(sum(header.sizes) == end, "Q1", f"sizes that add up to {end}", header)
    return Parcel.split(header, np.frombuffer(text[:end], np.uint8).copy())


def require_signed(grant: pb.Grant, wrapping_key: bytes, signer: PublicKey) -> None:
    text = _context(wrapping_key, grant) + grant.wraps
    signed = is_signed(signer, Purpose.GRANT, text, grant.signature)
    require(signed, "Q2", "a grant that its certificate's key has signed", "another signature")


def _context(wrapping_key: bytes, grant: pb.Grant) -> bytes:
    return wrapping_key + grant.key.to_bytes(8) + grant.revision.to_bytes(8)


class Process:
    """A process of another node. It outlasts its links."""

    def __init__(self, keys: KeyPair) -> None:
        self.keys = keys
        self.session = 1 + secrets.randbelow(2**64 - 1)
        self._private = X25519PrivateKey.generate()
        public = self._private.public_key().public_bytes_raw()
        self.credentials = pb.Credentials(
            wrapping_key=public,
            signature=sign(keys.signer, Purpose.WRAPPING_KEY, public),
            certificate=keys.der,
        )
        self.serials = count(2)  # 1 is kept for a stale one
        self.number, self.secret = 0, os.urandom(16)
        self.owes_grant = True
        self.subject_key: tuple[int, bytes] | None = None  # the last that it was granted

    def rekey(self) -> None:
        self.number, self.secret, self.owes_grant = self.number + 1, os.urandom(16), True

    def grant(self, reader: bytes, revision: int) -> pb.Grant:
        """For the holder of that wrapping key, behind a wrap for another with the same hint."""
        grant = pb.Grant(key=self.number, revision=revision)
        context = _context(self.credentials.wrapping_key, grant)
        for key in (self._private.public_key(), X25519PublicKey.from_public_bytes(reader)):
            wrap = _SUITE.encrypt(self.secret, key, Purpose.GRANT.value + context)
            grant.wraps += reader[:_HINT_BYTES] + wrap
        grant.signature = sign(self.keys.signer, Purpose.GRANT, context + grant.wraps)
        return grant

    def accept(self, grant: pb.Grant, senders_key: bytes) -> None:
        info = Purpose.GRANT.value + _context(senders_key, grant)
        for start in range(0, len(grant.wraps), _WRAP_BYTES):
            wrap = grant.wraps[start : start + _WRAP_BYTES]
            if wrap[:_HINT_BYTES] == self.credentials.wrapping_key[:_HINT_BYTES]:
                with suppress(InvalidTag):
                    secret = _SUITE.decrypt(wrap[_HINT_BYTES:], self._private, info)
                    self.subject_key = grant.key, secret
                    return
        raise Failure("a wrap that each receiver of a grant can open", "none for one of them", "Q2")

    def seal(
        self, text: bytes, era: int, *, serial: int | None = None, pieces: int | None = None
    ) -> list[pb.Chunk]:
        serial = serial or next(self.serials)
        body = AESGCM(self.secret).encrypt(serial.to_bytes(12), text, era.to_bytes(8))
        return cut(body, serial, self.number, pieces)

    def open(self, first: pb.Chunk, body: bytes, era: int) -> bytes:
        number, secret = self.subject_key or (None, b"")
        expected = f"a grant of key {first.key} before a parcel under it"
        require(number == first.key, "Q4", expected, "none")
        try:
            return AESGCM(secret).decrypt(first.serial.to_bytes(12), body, era.to_bytes(8))
        except InvalidTag:
            expected = f"a parcel that opens with key {number} and the era {era}"
            raise Failure(expected, "a broken seal", "Q1") from None
