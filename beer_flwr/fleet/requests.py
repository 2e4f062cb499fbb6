"""A key that a device makes for itself, and the request with which it asks for a certificate."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.certificates import common_name, key_pem, new_key
from beer_flwr.fleet.schema import check_names
from beer_flwr.fleet.storage import read_text, write_atomically
from beer_flwr.wire.signatures import PublicKey, encode_key

_MOST_BYTES = 1 << 16


def write_request(name: str, out: Path) -> tuple[Path, Path]:
    """Writes a new key and its certificate request to `out`, and returns their paths."""
    check_names([name])
    key_path, request_path = out / f"{name}.key", out / f"{name}.csr"
    if key_path.exists():
        raise ConfigError(
            f"{key_path} exists, and a key is never overwritten. Send {request_path} again, "
            "or use another --out for a new key."
        )
    key = new_key()
    request = x509.CertificateSigningRequestBuilder(common_name(name)).sign(key, hashes.SHA256())
    write_atomically(request_path, request.public_bytes(serialization.Encoding.PEM))
    write_atomically(key_path, key_pem(key), private=True)
    return key_path, request_path


def read_requests(paths: Iterable[Path], nodes: Sequence[str]) -> dict[str, PublicKey]:
    """The public keys in these requests, by the nodes' names as the fleet file spells them."""
    spelled = {name.lower(): name for name in nodes}
    keys: dict[str, PublicKey] = {}
    owners: dict[bytes, str] = {}
    for path in paths:
        asked, key = _read(path)
        if not (name := spelled.get(asked.lower())):
            raise ConfigError(
                f"{path} is a request of {asked!r:.80}, which fleet.nodes does not list. "
                "Add it there, or have the device make a request in a listed name. "
                + suggestion(asked, nodes[:20])
            )
        owner = owners.setdefault(encode_key(key), name)
        if owner != name or keys.get(name, key) != key:
            what = f"a second key for {name}" if owner == name else f"the key of {owner} again"
            raise ConfigError(f"{path} holds {what}. Each device makes one key of its own.")
        keys[name] = key
    return keys


def _read(path: Path) -> tuple[str, PublicKey]:
    """The name and the key in a request, whose signature has been checked."""
    wanted = "Name the .csr file that `beer request` wrote."
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Name its requests, as in {path / '*.csr'}.")
    text = read_text(path, _MOST_BYTES)
    if "PRIVATE KEY" in text:
        raise ConfigError(f"{path} is a private key, which must stay on its device. {wanted}")
    if text.count("-----BEGIN") > 1:  # the parser would take the first, and say nothing
        raise ConfigError(f"{path} holds several requests. Name a file for each device.")
    try:
        request = x509.load_pem_x509_csr(text.encode())
        [name] = request.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        key, signed = request.public_key(), request.is_signature_valid
    except (ValueError, UnsupportedAlgorithm):
        raise ConfigError(f"{path} is not a certificate request with one name. {wanted}") from None
    if not isinstance(key, PublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise ConfigError(f"{path} is for another kind of key than ECDSA P-256. {wanted}")
    if not signed:
        raise ConfigError(f"{path} was changed after its device signed it. Ask for it again.")
    return str(name.value), key
