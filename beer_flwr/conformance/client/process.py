"""The process of a node that the runner plays: its session and its keys."""

import os
import secrets
from itertools import count

from beer_flwr.conformance.script import require, valid
from beer_flwr.conformance.streams import cut
from beer_flwr.fleet.certificates import KeyPair
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.keyring import Keyring, Peer
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.seal import Key, seal


class Process:
    """What a neighbour keeps from one link to the next."""

    def __init__(self, name: str, keys: KeyPair) -> None:
        self.name, self.session = name, 1 + secrets.randbelow(2**64 - 1)
        self.keyring = Keyring(keys.signer, keys.der)
        self.serials = count(2)  # 1 is kept for a parcel that was overtaken.
        self.owes_grant = True
        self.subject_key: Key | None = None  # the last that it was granted

    def introduction(self, roll: Roll) -> pb.Introduction:
        credentials = roll.vouch(self.name, self.keyring.credentials)
        return pb.Introduction(
            proof=roll.key_proof(self.name), session=self.session, credentials=credentials
        )

    def rekey(self, step: int = 1) -> None:
        self.keyring.key, self.owes_grant = Key(self.keyring.key.number + step), True

    def grant(self, subject: Peer, revision: int) -> pb.Chunk:
        """Grants the subject its key, behind a wrap for another key that begins like its own."""
        other = Peer(subject.wrapping_key[:4] + os.urandom(28), subject.signer)
        self.keyring.keep_for((), revision)
        return pb.Chunk(grant=next(self.keyring.grants([other, subject])))

    def accept(self, grant: pb.Grant, subject: Peer) -> Key:
        """Checks the subject's grant, and returns the key in it."""
        sender = Peer(subject.wrapping_key, subject.signer)
        self.keyring.keep_for((), grant.revision)
        with valid("Q2", "a grant that its certificate's key has signed"):
            self.keyring.accept(sender, grant)
        self.subject_key = require(sender.key, "Q2", "a wrap for each receiver of a grant", "none")
        return self.subject_key

    def seal(self, parcel: Parcel, link: int, serial: int = 0, pieces: int = 0) -> list[pb.Chunk]:
        """Seals a parcel for this link, by default with the next serial."""
        parcel.header.links[:] = [link]  # The seal leaves this out of a delta.
        key, serial = self.keyring.key, serial or next(self.serials)
        body = b"".join(chunk.data for chunk in seal(parcel, key, serial))
        return cut(body, serial, key.number, pieces)
