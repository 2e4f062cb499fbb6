"""ECDSA over P-256 with SHA-256, by the keys of a fleet's certificates."""

import hashlib
from enum import Enum
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from beer_flwr.errors import PayloadError

SigningKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

_HALF = 32
SIGNATURE_BYTES = 2 * _HALF


class Purpose(Enum):
    """The prefix of each signed text, so that a signature serves no other purpose."""

    PLAN = b"beer plan\0"
    WRAPPING_KEY = b"beer wrapping key\0"
    GRANT = b"beer grant\0"
    EXPORT = b"beer export\0"
    ENTRY = b"beer entry\0"
    SNAPSHOT = b"beer snapshot\0"


def sign(key: SigningKey, purpose: Purpose, text: bytes) -> bytes:
    """A deterministic signature, as `r` and `s` in 32 big-endian bytes each."""
    der = key.sign(purpose.value + text, ec.ECDSA(hashes.SHA256(), deterministic_signing=True))
    return b"".join(number.to_bytes(_HALF) for number in utils.decode_dss_signature(der))


def is_signed(key: PublicKey, purpose: Purpose, text: bytes, signature: bytes) -> bool:
    if len(signature) != SIGNATURE_BYTES:
        return False
    der = utils.encode_dss_signature(*map(int.from_bytes, (signature[:_HALF], signature[_HALF:])))
    try:
        key.verify(der, purpose.value + text, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


def encode_key(key: PublicKey) -> bytes:
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


@lru_cache(maxsize=256)
def decode_key(point: bytes) -> PublicKey:
    return PublicKey.from_encoded_point(ec.SECP256R1(), point)


def certified_key(certificate: bytes, fingerprint: bytes) -> PublicKey:
    """The key in a DER certificate, which must be the one that the plan lists."""
    if hashlib.sha256(certificate).digest() != fingerprint:
        raise PayloadError("a certificate that is not on the roster")
    key = x509.load_der_x509_certificate(certificate).public_key()
    assert isinstance(key, PublicKey)
    return key
