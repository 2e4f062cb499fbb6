"""A fleet's certificate authority."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from beer_flwr.protocol.identity import Identity, Role, dns_name
from beer_flwr.wire.signatures import PublicKey, SigningKey

# Devices have wrong clocks, so dates decide nothing. The roster says which certificates count.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, tzinfo=UTC)
_HOST_NAME = re.compile(r"(?!-)[A-Za-z0-9-]{1,63}(?<!-)(\.(?!-)[A-Za-z0-9-]{1,63}(?<!-))*")
_AUTHORITY = "BEER fleet "
_URN = "urn:beer:"  # for a name such as `pi_1` or `pi.`, which RFC 5280 allows in no host name


@dataclass(frozen=True)
class KeyPair:
    """A private key and its certificate, both in PEM."""

    key: bytes
    certificate: bytes

    @cached_property
    def signer(self) -> SigningKey:
        key = serialization.load_pem_private_key(self.key, None)
        assert isinstance(key, SigningKey)
        return key

    @property
    def der(self) -> bytes:
        certificate = x509.load_pem_x509_certificate(self.certificate)
        return certificate.public_bytes(serialization.Encoding.DER)


def new_key() -> SigningKey:
    return ec.generate_private_key(ec.SECP256R1())


def public_key(certificate_pem: bytes) -> PublicKey:
    key = x509.load_pem_x509_certificate(certificate_pem).public_key()
    assert isinstance(key, PublicKey)
    return key


def new_authority(fleet: str) -> KeyPair:
    """A self-signed authority for the fleet with this id."""
    key, subject = new_key(), common_name(_AUTHORITY + fleet)
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # signs only
    critical = x509.BasicConstraints(ca=True, path_length=0), usage
    return KeyPair(key_pem(key), _certificate(subject, key.public_key(), subject, key, critical))


def issue(
    authority: KeyPair,
    name: str,
    role: Role,
    *,
    revision: int = 0,
    names: Sequence[str] = (),
    key: PublicKey | None = None,
) -> KeyPair:
    """Issues a certificate for the plan of that `revision`, valid for `names` or its own DNS name.

    Given a device's own public `key`, the pair has no private one.
    """
    private = b""
    if key is None:
        made = new_key()
        private, key = key_pem(made), made.public_key()
    issuer = x509.load_pem_x509_certificate(authority.certificate).subject
    serial = x509.NameAttribute(NameOID.SERIAL_NUMBER, str(revision))
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH] + [ExtendedKeyUsageOID.SERVER_AUTH] * (role == "relay")
    alternatives = [
        x509.DNSName(n) if _HOST_NAME.fullmatch(n) else x509.UniformResourceIdentifier(_URN + n)
        for n in names or [dns_name(name, role)]
    ]
    certificate = _certificate(
        x509.Name([*common_name(name), serial]),
        key,
        issuer,
        authority.signer,
        critical=[x509.BasicConstraints(ca=False, path_length=None)],
        others=[x509.ExtendedKeyUsage(uses), x509.SubjectAlternativeName(alternatives)],
    )
    return KeyPair(private, certificate)


def identify(certificate_pem: bytes) -> Identity:
    """Whom a certificate names, with its fingerprint and the revision that it was issued for."""
    certificate = x509.load_pem_x509_certificate(certificate_pem)
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    der = certificate.public_bytes(serialization.Encoding.DER)
    revisions = certificate.subject.get_attributes_for_oid(NameOID.SERIAL_NUMBER)
    return Identity(
        names[0].value.removeprefix(_URN),
        hashlib.sha256(der).hexdigest(),
        issued=int(revisions[0].value) if revisions else 0,
    )


def fleet_of(certificate_der: bytes) -> str | None:
    """The fleet that a certificate names as its issuer, unchecked."""
    issuer = x509.load_der_x509_certificate(certificate_der).issuer
    names = (str(name.value) for name in issuer.get_attributes_for_oid(NameOID.COMMON_NAME))
    return next((n.removeprefix(_AUTHORITY) for n in names if n.startswith(_AUTHORITY)), None)


def mismatch(pair: KeyPair, authority_pem: bytes) -> str | None:
    """Why a key, its certificate and the authority do not fit together, or None if they do."""
    try:
        certificate = x509.load_pem_x509_certificate(pair.certificate)
        authority = x509.load_pem_x509_certificate(authority_pem)
        key = serialization.load_pem_private_key(pair.key, None)
        authority.verify_directly_issued_by(authority)
    except (ValueError, TypeError, x509.InvalidVersion, UnsupportedAlgorithm, InvalidSignature):
        return "a certificate or the key is empty or damaged"
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, UnsupportedAlgorithm, InvalidSignature):
        return "its certificate is from another fleet, or is damaged"
    if key.public_key() != certificate.public_key():
        return "its key does not belong to its certificate"
    return None


def common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _certificate(
    subject: x509.Name,
    key: PublicKey,
    issuer: x509.Name,
    signer: SigningKey,
    critical: Sequence[x509.ExtensionType],
    others: Sequence[x509.ExtensionType] = (),
) -> bytes:
    """A signed certificate with these extensions, in PEM."""
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer, subject, key, serial, _VALID_FROM, _VALID_UNTIL)
    identifiers = (
        x509.SubjectKeyIdentifier.from_public_key(key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    )
    for extension in (*identifiers, *critical, *others):
        builder = builder.add_extension(extension, extension in critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def reencoded(certificate_pem: bytes) -> bytes:
    """The certificate encoded again, since gRPC cannot read one with an editor's BOM."""
    return x509.load_pem_x509_certificate(certificate_pem).public_bytes(serialization.Encoding.PEM)


def key_pem(key: SigningKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
