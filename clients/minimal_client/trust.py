"""Signatures, the newest signed plan, and the neighbours that it allows: section 1.4."""

import contextlib
import hashlib
import os
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from wire import pb

ECDSA = ec.ECDSA(hashes.SHA256())


def sha256(data):
    return hashlib.sha256(data).digest()


def sign(key, text):
    return b"".join(n.to_bytes(32) for n in utils.decode_dss_signature(key.sign(text, ECDSA)))


def is_signed(key, text, signature):
    r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:])
    with contextlib.suppress(InvalidSignature):
        key.verify(utils.encode_dss_signature(r, s), text, ECDSA)
        return len(signature) == 64
    return False


def point(encoded):
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), encoded)


def proven(proof, charter):
    """The proof's entry, or None unless it holds."""
    digest = sha256(b"\0" + proof.entry)
    for depth, sibling in enumerate(proof.path):
        pair = sibling + digest if proof.index >> depth & 1 else digest + sibling
        digest = sha256(b"\1" + pair)
    return pb.Entry.FromString(proof.entry) if digest == charter.root else None


class Peer:
    """Another node's process."""

    def __init__(self, wrapping_key, signer):
        self.wrapping_key, self.signer, self.may_aggregate = wrapping_key, signer, False
        self.number, self.key, self.serial = -1, None, 0


class Trust:
    def __init__(self, manifest, authority):
        self.name = manifest["name"]
        self.authority = x509.load_pem_x509_certificate(authority).public_key()
        self.signed, self.charter, self.peers = None, pb.Charter(), {}
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        self.file = state / "beer-minimal" / f"{manifest['fleet']}-{self.name}.plan"
        if self.file.exists():  # W4
            self.offer(pb.SignedPlan.FromString(self.file.read_bytes()))

    def open(self, signed):
        """The plan's charter, or None unless it is valid."""
        if not is_signed(self.authority, b"beer plan\0" + signed.charter, signed.signature):
            return None
        charter = pb.Charter.FromString(signed.charter)
        digests = sha256(signed.plan), charter.log_keys_digest and sha256(signed.log_keys)
        is_whole = digests == (charter.plan_digest, charter.log_keys_digest)
        return charter if is_whole or not signed.plan else None

    def offer(self, signed):  # W2
        """By how much it is newer than the one that the node held."""
        if not (charter := self.open(signed)):
            return 0
        ahead = charter.revision - self.charter.revision
        if ahead > 0:
            self.signed, self.charter, self.planned, self.introduced = signed, charter, set(), {}
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.with_suffix(".new").write_bytes(signed.SerializeToString())
            self.file.with_suffix(".new").replace(self.file)
        return ahead

    def introduce(self, introduction):  # W5
        entry, credentials = proven(introduction.proof, self.charter), introduction.credentials
        if not entry:
            return
        if entry.key:
            signer = point(entry.key)
        elif entry.fingerprint == sha256(credentials.certificate):
            signer = x509.load_der_x509_certificate(credentials.certificate).public_key()
        else:
            if entry.name == self.name and not entry.fingerprint:
                self.planned = set(entry.neighbours)
            return
        key = credentials.wrapping_key
        if len(key) == 32 and is_signed(
            signer, b"beer wrapping key\0" + key, credentials.signature
        ):
            peer = self.peers.setdefault((entry.name, key), Peer(key, signer))
            peer.may_aggregate = not entry.may_not_aggregate
            self.introduced[entry.name, introduction.session] = peer

    def neighbours(self, view):
        """Their processes by name, or None if the plan does not allow the view."""
        charter = self.charter
        if not self.signed or (view.run, view.revision) != (charter.run, charter.revision):  # W2
            return None
        peers = {n.name: self.introduced.get((n.name, n.session)) for n in view.neighbours}
        if None in peers.values() or len(peers) < len(view.neighbours) or self.name in peers:  # W5
            return None
        if view.recipe.mesh and not all(peer.may_aggregate for peer in peers.values()):  # Y6
            return None
        bridges = charter.bridge and self.planned - peers.keys()
        return peers if charter.complete or bridges or peers.keys() <= self.planned else None  # W6
