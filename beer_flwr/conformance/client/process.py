"""The process of a node that the runner plays: its session and its keys."""

import os
import secrets
from itertools import count

from beer_flwr.conformance.script import require, valid
from beer_flwr.conformance.streams import cut
from beer_flwr.fleet.certificates import KeyPair
from beer_flwr.protocol.keyring import Keyring, Peer
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.seal import Key, seal


class Process:
    """It outlasts its links."""

    def __init__(self, keys: KeyPair) -> None:
        self.session = 1 + secrets.randbelow(2**64 - 1)
        self.keyring = Keyring(keys.signer, keys.der)
        self.serials = count(2)  # 1 is kept for a parcel that was overtaken.
        self.owes_grant = True
        self.subject_key: Key | None = None  # the last that it was granted

    def rekey(self) -> None:
        self.keyring.key, self.owes_grant = Key(self.keyring.key.number + 1), True

    def grant(self, subject: Peer, revision: int) -> pb.Chunk:
        """The subject's wrap comes behind a wrap for another key that begins like its own."""
        other = Peer(subject.wrapping_key[:4] + os.urandom(28), subject.signer)
        self.keyring.keep_for((), revision)
        return pb.Chunk(grant=next(self.keyring.grants([other, subject])))

    def accept(self, grant: pb.Grant, subject: Peer) -> Key:
        sender = Peer(subject.wrapping_key, subject.signer)
        self.keyring.keep_for((), grant.revision)
        with valid("Q2", "a grant that its certificate's key has signed"):
            self.keyring.accept(sender, grant)
        self.subject_key = require(sender.key, "Q2", "a wrap for each receiver of a grant", "none")
        return self.subject_key

    def seal(self, parcel: Parcel, serial: int = 0, pieces: int = 0) -> list[pb.Chunk]:
        key, serial = self.keyring.key, serial or next(self.serials)
        body = b"".join(chunk.data for chunk in seal(parcel, key, serial))
        return cut(body, serial, key.number, pieces)
