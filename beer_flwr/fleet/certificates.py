"""A fleet's certificate authority."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from beer_flwr.protocol.identity import Identity, Role, dns_name

# Devices have wrong clocks, so dates decide nothing. The roster says which certificates count.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, tzinfo=UTC)


@dataclass(frozen=True)
class KeyPair:
    """Both in PEM."""

    key: bytes
    certificate: bytes


def new_authority(fleet: str) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = _subject(f"BEER fleet {fleet}")
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # signs only
    builder = (
        _builder(subject, subject, key, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
    )
    return _pem(key, builder.sign(key, hashes.SHA256()))


def issue(authority: KeyPair, name: str, role: Role) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    signer = serialization.load_pem_private_key(authority.key, None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    issuer = x509.load_pem_x509_certificate(authority.certificate).subject
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH] + [ExtendedKeyUsageOID.SERVER_AUTH] * (role == "relay")
    builder = (
        _builder(_subject(name), issuer, key, signer)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(dns_name(name, role))]), False)
    )
    return _pem(key, builder.sign(signer, hashes.SHA256()))


def identify(certificate_pem: bytes) -> Identity:
    certificate = x509.load_pem_x509_certificate(certificate_pem)
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    der = certificate.public_bytes(serialization.Encoding.DER)
    return Identity(names.get_values_for_type(x509.DNSName)[0], hashlib.sha256(der).hexdigest())


def mismatch(pair: KeyPair, authority_pem: bytes) -> str | None:
    """What keeps these three from working together. TLS itself would only close the socket."""
    try:
        certificate = x509.load_pem_x509_certificate(pair.certificate)
        authority = x509.load_pem_x509_certificate(authority_pem)
        key = serialization.load_pem_private_key(pair.key, None)
    except (ValueError, TypeError):
        return "a certificate or the key is empty or damaged"
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, InvalidSignature):
        return "its certificate is from another fleet"
    if key.public_key() != certificate.public_key():
        return "its key does not belong to its certificate"
    return None


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder(
            issuer,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            _VALID_FROM,
            _VALID_UNTIL,
        )
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> KeyPair:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return KeyPair(private, certificate.public_bytes(pem))
