"""The keys that seal a run's log. The admin issues one with each plan, and no relay learns it.

A plan's key is the hash of the next plan's. So a node can derive all earlier keys, and read the
log's past, while a node that is revoked cannot derive a later one.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache

from cryptography.hazmat.primitives.asymmetric.ec import ECDH, SECP256R1, derive_private_key

from beer_flwr.errors import ConfigError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.seal import KEY_BYTES
from beer_flwr.wire.signatures import PublicKey, SigningKey, decode_key

LAST_REVISION = 65_535


@dataclass(frozen=True)
class LogKeys:
    """The key of one plan, and those before it."""

    key: bytes
    revision: int

    @classmethod
    def issue(cls, authority: SigningKey, run: str, revision: int) -> "LogKeys":
        """The keys for a plan, which only the admin's private key can give."""
        if revision > LAST_REVISION:
            raise ConfigError(
                f"a fleet's plan can change {LAST_REVISION:,} times. Make a new fleet with "
                "`beer init` in another folder."
            )
        secret = authority.private_numbers().private_value.to_bytes(32)
        last = derive(b"beer log seed", secret, run.encode())
        return cls(_hashed(last, LAST_REVISION - revision), revision)

    @classmethod
    def unwrap(
        cls, wrapped: bytes, node: SigningKey, authority: PublicKey, charter: pb.Charter
    ) -> "LogKeys | None":
        """The keys that `wrap` has hidden for this node, or None if the charter has others."""
        key = _masked(wrapped, node, authority, charter.run, charter.revision)
        keys = cls(key, charter.revision)
        return keys if keys.check == charter.log_key_check else None

    def wrap(self, authority: SigningKey, plan: pb.Plan) -> bytes:
        """The key as wrapped for each node, end to end. A node of unknown key gets zeros."""
        return b"".join(
            _masked(self.key, authority, decode_key(key), plan.run, plan.revision)
            if key
            else bytes(KEY_BYTES)
            for key in plan.keys
        )

    @property
    def check(self) -> bytes:
        return hashlib.sha256(b"beer log check" + self.key).digest()

    @cached_property
    def salt(self) -> bytes:
        """The run's first key. It keeps a relay from testing guesses against a tensor's mark."""
        return self.at(0)

    def reader(self, revision: int) -> SigningKey:
        """A key pair that all nodes of that plan and of later ones have, to seal a result for."""
        secret = hashlib.sha256(b"beer result" + self.at(revision)).digest()[:31]
        return derive_private_key(1 + int.from_bytes(secret), SECP256R1())

    def at(self, revision: int) -> bytes:
        """The key of an earlier plan, or of this one."""
        assert revision <= self.revision
        return _hashed(self.key, self.revision - revision)


def derive(*parts: bytes) -> bytes:
    """The first 16 bytes of the parts' SHA-256."""
    return hashlib.sha256(b"".join(parts)).digest()[:KEY_BYTES]


@lru_cache(maxsize=64)
def _hashed(key: bytes, times: int) -> bytes:
    for _ in range(times):
        key = hashlib.sha256(key).digest()[:KEY_BYTES]
    return key


def _masked(key: bytes, own: SigningKey, other: PublicKey, run: str, revision: int) -> bytes:
    """Wraps or unwraps a key, with a mask that only `own` and `other` can make.

    The mask hides no other key.
    """
    mask = derive(b"beer log wrap", own.exchange(ECDH(), other), revision.to_bytes(8), run.encode())
    return bytes(a ^ b for a, b in zip(key, mask, strict=False))
