"""The log's entries: how they link, and how a node checks who wrote them."""

from dataclasses import dataclass

import numpy as np

from beer_flwr.core.step.mesh import Sum
from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.charter import open_charter, proven_entry
from beer_flwr.protocol.log_keys import LogKeys, derive
from beer_flwr.protocol.signed_settings import signed_recipe
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import seal
from beer_flwr.wire.codec import parse, sha256
from beer_flwr.wire.parcels import Sizes, decode_sum, encode_sum
from beer_flwr.wire.signatures import (
    SIGNATURE_BYTES,
    PublicKey,
    Purpose,
    SigningKey,
    decode_key,
    is_signed,
    sign,
)

TERM_SHIFT = 32  # A term is a plan's revision, shifted by this, plus a count.
OPENING_BYTES = 1 << 20  # The most that an entry may have besides its sum.
_LINK_BYTES = 4


def order(position: pb.Position) -> tuple[int, int]:
    """A sort key for positions. Of two logs, the one whose head sorts last wins."""
    return position.term, position.round


@dataclass(frozen=True)
class LogEntry:
    """An entry as it travels, in `data`, and what that says."""

    data: bytes
    message: pb.LogEntry

    @classmethod
    def parse(cls, data: bytes) -> "LogEntry":
        return cls(data, parse(pb.LogEntry, data[:-SIGNATURE_BYTES], "an entry"))

    @classmethod
    def write(cls, message: pb.LogEntry, previous: bytes, leader: SigningKey) -> "LogEntry":
        """Links a message to the previous entry's hash, and signs it."""
        if not message.HasField("opening"):
            message.follows = previous[:_LINK_BYTES]
        encoded = message.SerializeToString()
        return cls(encoded + sign(leader, Purpose.ENTRY, sha256([previous, encoded])), message)

    @property
    def opening(self) -> pb.Opening | None:
        return self.message.opening if self.message.HasField("opening") else None

    def after(self, previous: pb.Position) -> pb.Position | None:
        """The position that it leads to. None if it does not follow `previous`."""
        message, term = self.message, previous.term
        if opening := self.opening:
            is_recent = opening.term >> TERM_SHIFT >= term >> TERM_SHIFT
            links = opening.previous == previous.hash and is_recent and not message.sealed
            term = opening.term
        else:
            links = message.follows == previous.hash[:_LINK_BYTES] and bool(term)
        if not links or message.round != previous.round + bool(message.sealed):
            return None
        digest = sha256([previous.hash, memoryview(self.data)[:-SIGNATURE_BYTES]])
        return pb.Position(hash=digest, term=term, round=message.round)

    def require_signed(self, position: pb.Position, leader: PublicKey) -> None:
        if not is_signed(leader, Purpose.ENTRY, position.hash, self.data[-SIGNATURE_BYTES:]):
            raise PayloadError("an entry that its leader has not signed")


@dataclass(frozen=True)
class Term:
    """An opening that has been checked against the admin's signature."""

    opening: pb.Opening
    leader: PublicKey
    recipe: Recipe
    key: bytes

    @classmethod
    def check(cls, opening: pb.Opening, authority: PublicKey, run: str, keys: LogKeys) -> "Term":
        charter = open_charter(opening.plan, authority)
        if (
            charter.run != run
            or not charter.revision == opening.term >> TERM_SHIFT <= keys.revision
        ):
            raise PayloadError("a term under another plan than the fleet's")
        leader = proven_entry(opening.proof, charter)
        if leader.may_not_aggregate or not leader.key:
            raise PayloadError(f"a term led by {leader.name}, which may not aggregate")
        recipe = signed_recipe(opening.recipe, charter)
        return cls(opening, decode_key(leader.key), recipe, keys.at(charter.revision))

    def seal(self, total: Sum, previous: bytes) -> bytes:
        """Encrypts a round's sum. Its key is its own, as no leader writes twice after one hash."""
        return seal.encrypt(seal.plaintext(encode_sum(total)), derive(self.key, previous))

    def unseal(self, entry: LogEntry, previous: bytes, sizes: Sizes) -> Sum:
        body = np.frombuffer(entry.message.sealed, np.uint8).copy()
        parcel = seal.read(seal.decrypt(body, derive(self.key, previous)))
        if not parcel.header.HasField("sum"):
            raise PayloadError("an entry that holds no sum")
        sizes.check(parcel.header)
        return decode_sum(parcel)
