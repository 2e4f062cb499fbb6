"""Keys, grants and the seal: section 1.6."""

import contextlib
import os

from cryptography import x509
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke, serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf.message import DecodeError
from trust import is_signed, point, sha256, sign
from wire import Violation, pb

GRANTS = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
EXPORTS = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)


def grant_text(wrapping_key, grant):
    return b"beer grant\0" + wrapping_key + grant.key.to_bytes(8) + grant.revision.to_bytes(8)


class Keys:
    def __init__(self, key, certificate):  # W1
        self.signer = serialization.load_pem_private_key(key, None)
        self.private = X25519PrivateKey.generate()
        self.public = self.private.public_key().public_bytes_raw()
        der = x509.load_pem_x509_certificate(certificate).public_bytes(serialization.Encoding.DER)
        signature = sign(self.signer, b"beer wrapping key\0" + self.public)
        self.credentials = pb.Credentials(
            wrapping_key=self.public, signature=signature, certificate=der
        )
        self.number, self.key, self.readers, self.revision = -1, None, None, 0

    def renew(self, readers, revision):  # Q3
        """Whether there is a new key."""
        if (readers, revision) == (self.readers, self.revision):
            return False
        self.number, self.key = self.number + 1, os.urandom(16)
        self.readers, self.revision = readers, revision
        return True

    def grant(self, peer):  # Q2
        grant = pb.Grant(key=self.number, revision=self.revision)
        text, reader = grant_text(self.public, grant), peer.wrapping_key
        with contextlib.suppress(ValueError):  # a key of low order
            wrap = GRANTS.encrypt(self.key, X25519PublicKey.from_public_bytes(reader), text)
            grant.wraps = reader[:4] + wrap
        grant.signature = sign(self.signer, text + grant.wraps)
        return grant

    def accept(self, peer, grant):  # Q5
        text = grant_text(peer.wrapping_key, grant)
        if grant.revision != self.revision or grant.key <= peer.number:
            return
        if not is_signed(peer.signer, text + grant.wraps, grant.signature):
            return
        for at in range(0, len(grant.wraps), 68):
            if grant.wraps[at : at + 4] == self.public[:4]:
                with contextlib.suppress(InvalidTag):
                    peer.key = GRANTS.decrypt(grant.wraps[at + 4 : at + 68], self.private, text)
                    peer.number = grant.key

    def seal(self, header, parts, serial):  # Q1
        if header.HasField("delta"):
            del header.sizes[0], header.links[:]
        encoded = header.SerializeToString()
        text = b"".join(parts) + encoded + len(encoded).to_bytes(2)
        return AESGCM(self.key).encrypt(serial.to_bytes(12), text, b"")

    def export(self, head, file, admin_key):  # N13
        key = os.urandom(16)
        head.wraps.append(
            EXPORTS.encrypt(key, point(admin_key), b"beer export\0" + head.name.encode())
        )
        head.certificate = self.credentials.certificate
        encoded = head.SerializeToString()
        body = len(encoded).to_bytes(4) + encoded + AESGCM(key).encrypt(bytes(12), file, bytes(8))
        return body + sign(self.signer, b"beer export\0" + sha256(body))


def unseal(key, sealed, serial):  # Q6
    """The header and the body, which are None if the seal is broken."""
    try:
        text = AESGCM(key).decrypt(serial.to_bytes(12), sealed, b"")
    except InvalidTag:
        return None, None
    end = len(text) - 2 - int.from_bytes(text[-2:])
    try:
        header = pb.Header.FromString(text[end:-2])
    except DecodeError:
        raise Violation("a header that does not parse") from None
    if header.HasField("delta"):
        first = max(0, end - sum(header.sizes))
        header.sizes[:] = [first, *header.sizes] + [0] * (2 - len(header.sizes))
    if sum(header.sizes) != end:
        raise Violation("a body of another length than its header says")
    return header, text[:end]
