"""trust.json against the specification, with none of the product's code."""

import hashlib
import hmac

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils, x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from beer_flwr.conformance.catalog import vectors
from beer_flwr.wire import beer_pb2 as pb

GOLDEN = vectors("trust")
SIGNED = pb.SignedPlan.FromString(bytes.fromhex(GOLDEN["plan"]["signed_plan"]))
CREDENTIALS = pb.Credentials.FromString(bytes.fromhex(GOLDEN["credentials"]))
CURVE = ec.SECP256R1()


def key(name, half):
    return bytes.fromhex(GOLDEN["keys"][name][half])


def point(encoded):
    return ec.EllipticCurvePublicKey.from_encoded_point(CURVE, encoded)


def sha256(data):
    return hashlib.sha256(data).digest()


def is_signed(name, text, signature):
    der = utils.encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))
    try:
        point(key(name, "public")).verify(der, text, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


def proven(proof, charter):
    digest = sha256(b"\0" + proof.entry)
    for depth, sibling in enumerate(proof.path):
        pair = sibling + digest if proof.index >> depth & 1 else digest + sibling
        digest = sha256(b"\1" + pair)
    assert digest == charter.root
    return pb.Entry.FromString(proof.entry)


def hpke_open(kem, shared, encapsulated, own_key, info, ciphertext):
    """RFC 9180's base mode, from HMAC and AES-GCM alone. `kem` is the number of the KEM."""

    def extract(suite, salt, label, text):
        return hmac.digest(salt, b"HPKE-v1" + suite + label + text, "sha256")

    def expand(suite, secret, label, text, size):
        labelled = size.to_bytes(2) + b"HPKE-v1" + suite + label + text
        return hmac.digest(secret, labelled + b"\1", "sha256")[:size]

    suite = b"KEM" + kem.to_bytes(2)
    secret = extract(suite, b"", b"eae_prk", shared)
    secret = expand(suite, secret, b"shared_secret", encapsulated + own_key, 32)
    suite = b"HPKE" + kem.to_bytes(2) + b"\0\1\0\1"
    context = b"\0" + extract(suite, b"", b"psk_id_hash", b"")
    context += extract(suite, b"", b"info_hash", info)
    secret = extract(suite, secret, b"secret", b"")
    cipher = AESGCM(expand(suite, secret, b"key", context, 16))
    return cipher.decrypt(expand(suite, secret, b"base_nonce", context, 12), ciphertext, b"")


def test_signatures_are_valid_as_specified():
    for entry in GOLDEN["signatures"]:
        text, signature = bytes.fromhex(entry["text"]), bytes.fromhex(entry["signature"])
        assert is_signed(entry["signer"], text, signature) == entry["valid"], entry["name"]
    assert [entry["valid"] for entry in GOLDEN["signatures"]] == [True] * 2 + [False] * 4


def test_the_charter_is_signed_and_has_the_root_of_its_plan():
    assert is_signed("authority", b"beer plan\0" + SIGNED.charter, SIGNED.signature)
    charter = pb.Charter.FromString(SIGNED.charter)
    assert charter.plan_digest == sha256(SIGNED.plan)
    entries = [
        pb.Entry(name="a", key=key("a", "public")),
        pb.Entry(name="a", neighbours=["b"]),
        pb.Entry(name="b", key=key("b", "public")),
        pb.Entry(name="b", neighbours=["a", "c"]),
        pb.Entry(name="c", fingerprint=sha256(CREDENTIALS.certificate)),
        pb.Entry(name="c", neighbours=["b"]),
    ]
    level = [sha256(b"\0" + entry.SerializeToString()) for entry in entries]
    while len(level) > 1:
        level += [bytes(32)] * (len(level) % 2)
        level = [sha256(b"\1" + level[i] + level[i + 1]) for i in range(0, len(level), 2)]
    assert level == [charter.root] == [bytes.fromhex(GOLDEN["plan"]["root"])]

    for entry, encoded in zip(entries, GOLDEN["plan"]["proofs"], strict=True):
        assert proven(pb.Proof.FromString(bytes.fromhex(encoded)), charter) == entry


def test_credentials_are_signed_by_their_certificates_key():
    signer = x509.load_der_x509_certificate(CREDENTIALS.certificate).public_key()
    assert signer == point(key("c", "public"))
    assert is_signed("c", b"beer wrapping key\0" + CREDENTIALS.wrapping_key, CREDENTIALS.signature)


def test_the_grant_opens_as_specified():
    entry = GOLDEN["grant"]
    grant = pb.Grant.FromString(bytes.fromhex(entry["grant"]))
    context = b"beer grant\0" + CREDENTIALS.wrapping_key
    context += grant.key.to_bytes(8) + grant.revision.to_bytes(8)
    assert is_signed(entry["sender"], context + grant.wraps, grant.signature)
    private = x25519.X25519PrivateKey.from_private_bytes(key(entry["reader"], "private"))
    public = private.public_key().public_bytes_raw()
    wraps = [grant.wraps[at : at + 68] for at in range(0, len(grant.wraps), 68)]
    [wrap] = [wrap[4:] for wrap in wraps if wrap[:4] == public[:4]]
    shared = private.exchange(x25519.X25519PublicKey.from_public_bytes(wrap[:32]))
    assert hpke_open(0x20, shared, wrap[:32], public, context, wrap[32:]).hex() == entry["key"]


def test_the_export_opens_as_specified():
    entry = GOLDEN["export"]
    export = bytes.fromhex(entry["export"])
    signed, end = export[:-64], 4 + int.from_bytes(export[:4])
    assert is_signed(entry["sender"], b"beer export\0" + sha256(signed), export[-64:])
    head = pb.Export.FromString(signed[4:end])
    private = ec.derive_private_key(int.from_bytes(key(entry["reader"], "private")), CURVE)
    public = private.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
    wrap, info = head.wraps[1], b"beer export\0" + head.name.encode()
    shared = private.exchange(ec.ECDH(), point(wrap[:65]))
    secret = hpke_open(0x10, shared, wrap[:65], public, info, wrap[65:])
    assert AESGCM(secret).decrypt(bytes(12), signed[end:], bytes(8)).hex() == entry["file"]
