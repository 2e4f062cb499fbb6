"""Golden vectors for signatures, a signed plan, a grant and an export."""

import hashlib
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from beer_flwr.fleet.certificates import issue, new_authority
from beer_flwr.protocol import keyring
from beer_flwr.protocol.charter import Roll, sign_plan
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.exports import open_export, seal_export
from beer_flwr.wire.seal import Key
from beer_flwr.wire.signatures import Purpose, encode_key, is_signed, sign

_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551  # of P-256
_SECRETS = {
    name: hashlib.sha256(name.encode()).digest() for name in ("authority", "admin", "a", "b", "c")
}
KEYS = {
    name: ec.derive_private_key(int.from_bytes(secret), ec.SECP256R1())
    for name, secret in _SECRETS.items()
}


def point(name):
    return encode_key(KEYS[name].public_key())


def _keyring(name, certificate=b""):
    """The same 32 bytes serve as its wrapping key, which only a test may do."""
    private = X25519PrivateKey.from_private_bytes(_SECRETS[name])
    with patch.object(keyring, "X25519PrivateKey", SimpleNamespace(generate=lambda: private)):
        return keyring.Keyring(KEYS[name], certificate)


def _signatures():
    text, right = b"text", sign(KEYS["a"], Purpose.GRANT, b"text")
    examples = {
        "right": right,
        "with-the-other-s": right[:32] + (_ORDER - int.from_bytes(right[32:])).to_bytes(32),
        "for-another-purpose": sign(KEYS["a"], Purpose.EXPORT, text),
        "by-another-key": sign(KEYS["b"], Purpose.GRANT, text),
        "of-zeros": bytes(64),
        "too-short": right[:-1],
    }
    for name, signature in examples.items():
        yield {
            "name": name,
            "signer": "a",
            "text": (Purpose.GRANT.value + text).hex(),
            "signature": signature.hex(),
            "valid": is_signed(KEYS["a"].public_key(), Purpose.GRANT, text, signature),
        }


def _plan(certificate):
    """The path a - b - c. It has only the fingerprint of c."""
    plan = pb.Plan(revision=3, run="c0ffee", nodes="abc", admin_key=point("admin"))
    plan.keys[:] = point("a"), point("b"), b""
    plan.roster["c.node.beer"] = hashlib.sha256(certificate).hexdigest()
    plan.edges.extend(pb.Edge(a=i, b=i + 1, weight=0.25) for i in range(2))
    roll = Roll(plan)
    proofs = [prove(name) for name in "abc" for prove in (roll.key_proof, roll.links_proof)]
    return {
        "signed_plan": sign_plan(plan, KEYS["authority"]).SerializeToString().hex(),
        "root": roll.root.hex(),
        "proofs": [proof.SerializeToString().hex() for proof in proofs],
    }


def _grant(sender, stored):
    readers = [_keyring(name) for name in "ab"]
    peers = [sender.peer(r.credentials.wrapping_key, r.signer.public_key()) for r in readers]
    sender.keep_for(peers, 3)
    sender.key = Key(2, bytes(range(16)))
    [new] = sender.grants(peers)
    grant = pb.Grant.FromString(bytes.fromhex(stored["grant"])) if stored else new
    peer = readers[1].peer(sender.credentials.wrapping_key, sender.signer.public_key())
    readers[1].keep_for([peer], 3)
    readers[1].accept(peer, grant)
    encoded = grant.SerializeToString().hex()
    return {"sender": "c", "reader": "b", "grant": encoded, "key": peer.key.secret.hex()}


def _export(certificate, stored):
    head = pb.Export(round=7, run="c0ffee", name="c", challenge=b"fresh", certificate=certificate)
    readers = [KEYS[name].public_key() for name in ("a", "admin")]
    new = np.concatenate(seal_export(head, b"a model's file", KEYS["c"], readers)).tobytes()
    export = bytes.fromhex(stored["export"]) if stored else new
    body = np.frombuffer(export, np.uint8).copy()
    file = open_export(body, KEYS["c"].public_key(), KEYS["admin"]).tobytes()
    return {"sender": "c", "reader": "admin", "export": export.hex(), "file": file.hex()}


def trust_vectors(stored):
    """What is random is made once. After that it comes from `stored`, and is opened anew."""
    if stored:
        certificate = pb.Credentials.FromString(bytes.fromhex(stored["credentials"])).certificate
    else:
        pair = issue(new_authority("0"), "c", "node", key=KEYS["c"].public_key())
        certificate = pair.der
    sender = _keyring("c", certificate)
    return {
        "keys": {
            name: {"private": secret.hex(), "public": point(name).hex()}
            for name, secret in _SECRETS.items()
        },
        "signatures": list(_signatures()),
        "plan": _plan(certificate),
        "credentials": sender.credentials.SerializeToString().hex(),
        "grant": _grant(sender, stored.get("grant")),
        "export": _export(certificate, stored.get("export")),
    }
