"""The key that a process seals its parcels with, and those that its neighbours have granted it.

One key serves all neighbours, so a delta is sealed and uploaded once. It is replaced whenever the
neighbours or the plan change, so a node reads only what was sent while it was a neighbour.
"""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.seal import Key
from beer_flwr.wire.signatures import PublicKey, Purpose, SigningKey, is_signed, sign

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
_HINT_BYTES, WRAP_BYTES = 4, 68
_WRAPS_A_GRANT = 32  # The protocol allows no more.
_REMEMBERED_SERIALS = 64


@dataclass(eq=False)
class Peer:
    """Another node's process."""

    wrapping_key: bytes
    signer: PublicKey
    key: Key | None = None
    serials: deque[int] = field(default_factory=lambda: deque([0], _REMEMBERED_SERIALS))
    """Of its last parcels that were opened. They outlast any link, so none is opened twice."""

    def is_replay(self, serial: int) -> bool:
        """Whether a parcel with an old serial may have been opened before.

        If not, it was merely overtaken, on its way through a relay that the peer has left.
        """
        return serial in self.serials or serial < self.serials[0]


class Keyring:
    """A process's own keys, and those of the peers that it has been introduced to."""

    def __init__(self, signer: SigningKey, certificate: bytes) -> None:
        self.signer = signer
        self._private = X25519PrivateKey.generate()
        public = self._private.public_key().public_bytes_raw()
        signature = sign(signer, Purpose.WRAPPING_KEY, public)
        self.credentials = pb.Credentials(
            wrapping_key=public, signature=signature, certificate=certificate
        )
        self.key = Key()
        self._peers: dict[bytes, Peer] = {}
        self._readers: set[Peer] = set()
        self._revision = 0

    def peer(self, wrapping_key: bytes, signer: PublicKey) -> Peer:
        # A node may sign another's wrapping key, and must not be taken for it.
        identity = wrapping_key + signer.public_numbers().x.to_bytes(32)
        return self._peers.setdefault(identity, Peer(wrapping_key, signer))

    def keep_for(self, readers: Collection[Peer], revision: int) -> bool:
        """Replaces the sealing key if the readers or the plan are new, and says if they are."""
        if (set(readers), revision) == (self._readers, self._revision):
            return False
        if self._readers:  # Otherwise nobody has this key.
            self.key = Key(self.key.number + 1)
        if revision != self._revision:  # A node that is kept on an old plan is heard no more.
            for peer in self._peers.values():
                peer.key = None
        self._readers, self._revision = set(readers), revision
        return True

    def grants(self, readers: Collection[Peer]) -> Iterator[pb.Grant]:
        """Signed messages that give these readers the sealing key."""
        context = _context(self.credentials.wrapping_key, self.key.number, self._revision)
        wraps = []
        for reader in readers:
            with suppress(ValueError):  # The holder of a key of low order hears nothing.
                public = X25519PublicKey.from_public_bytes(reader.wrapping_key)
                wrap = _SUITE.encrypt(self.key.secret, public, Purpose.GRANT.value + context)
                wraps.append(reader.wrapping_key[:_HINT_BYTES] + wrap)
        for start in range(0, len(wraps), _WRAPS_A_GRANT):
            some = b"".join(wraps[start : start + _WRAPS_A_GRANT])
            signature = sign(self.signer, Purpose.GRANT, context + some)
            yield pb.Grant(
                key=self.key.number, revision=self._revision, wraps=some, signature=signature
            )

    def accept(self, peer: Peer, grant: pb.Grant) -> None:
        """Takes the peer's sealing key from a grant. Raises PayloadError if that is forged."""
        if grant.revision != self._revision or (peer.key and grant.key <= peer.key.number):
            return
        context, wraps = _context(peer.wrapping_key, grant.key, grant.revision), grant.wraps
        if not is_signed(peer.signer, Purpose.GRANT, context + wraps, grant.signature):
            raise PayloadError("a key that its sender has not signed")
        for start in range(0, len(wraps) - WRAP_BYTES + 1, WRAP_BYTES):
            if wraps.startswith(self.credentials.wrapping_key[:_HINT_BYTES], start):
                with suppress(InvalidTag):
                    wrap = wraps[start + _HINT_BYTES : start + WRAP_BYTES]
                    secret = _SUITE.decrypt(wrap, self._private, Purpose.GRANT.value + context)
                    peer.key = Key(grant.key, secret)


def _context(senders_wrapping_key: bytes, number: int, revision: int) -> bytes:
    return senders_wrapping_key + number.to_bytes(8) + revision.to_bytes(8)
