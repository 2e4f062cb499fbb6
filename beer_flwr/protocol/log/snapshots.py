"""A snapshot: all that members hold alike at one position, in parts that are sealed one by one.

The signed manifest has a mark for each part, so a reader fetches only those that it lacks. A
*partial* snapshot has only the pieces of the model that nodes have reported to lack.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beer_flwr.core.layout import Array, Layout, Model, Payload, Role, Tensor
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.log.entries import Term
from beer_flwr.protocol.log_keys import derive
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen, seal
from beer_flwr.wire.codec import digest, parse, sha256
from beer_flwr.wire.signatures import SIGNATURE_BYTES, Purpose, SigningKey, is_signed, sign

TENSOR = "tensor"  # Every piece's name begins with this.
LENGTH_BYTES = 4
PIECE_VALUES = 2**18


class Piece(NamedTuple):
    """A stretch of a tensor's values, which is one part of a snapshot."""

    tensor: Tensor
    start: int
    size: int

    def of(self, tensors: Mapping[str, Array]) -> Array:
        return tensors[self.tensor.name].reshape(-1)[self.start : self.start + self.size]


def pieces_of(layout: Layout) -> dict[str, Piece]:
    """The pieces by name, in order. A frozen tensor is one piece, since it has one mark."""
    pieces = {}
    for tensor in layout.tensors:
        size = tensor.size
        step = max(size, 1) if tensor.role is Role.FROZEN else PIECE_VALUES
        for number, start in enumerate(range(0, max(size, 1), step)):
            name = f"{TENSOR}{number or ''}/{tensor.name}"
            pieces[name] = Piece(tensor, start, min(step, size - start))
    return pieces


def marks_of(layout: Layout, model: Model, frozen_marks: bytes, salt: bytes) -> dict[str, bytes]:
    """The mark of each piece, by its name and in order."""
    size, names = frozen.MARK_BYTES, (tensor.name for tensor in layout.select(Role.FROZEN))
    known = {name: frozen_marks[i * size : (i + 1) * size] for i, name in enumerate(names)}
    views = layout.views(model.x) | layout.views(model.buffers, Role.BUFFER)
    return {
        name: derive(salt, known.get(piece.tensor.name) or digest([piece.of(views)])[:size])
        for name, piece in pieces_of(layout).items()
    }


def model_digest(round_: int, marks: Mapping[str, bytes]) -> bytes:
    return sha256([round_.to_bytes(8), *marks.values()])


def mark_of(part: Payload, salt: bytes) -> bytes:
    return derive(salt, sha256([part.data])[: frozen.MARK_BYTES])


def as_part(values: Array) -> Payload:
    return np.ascontiguousarray(values, "<f4").reshape(-1).view(np.uint8)


def write_snapshot(
    manifest: pb.Manifest, parts: Iterable[Payload], term: Term, leader: SigningKey
) -> tuple[int, Iterator[bytes]]:
    """Returns a snapshot's size and its bytes. `parts` are those that have a size."""
    manifest.salt = os.urandom(seal.KEY_BYTES)
    manifest.opening.CopyFrom(term.opening)
    encoded, key = manifest.SerializeToString(), derive(term.key, manifest.salt)
    head = len(encoded).to_bytes(LENGTH_BYTES) + encoded + sign(leader, Purpose.SNAPSHOT, encoded)

    def pieces() -> Iterator[bytes]:
        yield head
        numbers = (number for number, part in enumerate(manifest.parts) if part.size)
        for number, part in zip(numbers, parts, strict=True):
            yield seal.encrypt(part.data, key, number)

    return len(head) + sum(part.size for part in manifest.parts), pieces()


def head_size(start: bytes) -> int:
    """The size of all that comes before a snapshot's parts, read from its first bytes."""
    return LENGTH_BYTES + int.from_bytes(start[:LENGTH_BYTES]) + SIGNATURE_BYTES


def parse_manifest(head: bytes) -> pb.Manifest:
    """The manifest in a snapshot's head, unchecked. `SnapshotReader` checks it."""
    return parse(pb.Manifest, head[LENGTH_BYTES:-SIGNATURE_BYTES], "a snapshot")


@dataclass(frozen=True)
class SnapshotReader:
    """Opens the parts of a snapshot that its term's leader has signed."""

    manifest: pb.Manifest
    term: Term
    salt: bytes

    @classmethod
    def check(cls, head: bytes, term: Term, salt: bytes) -> "SnapshotReader":
        """Checks the head's signature. `term` is that of the manifest's own opening."""
        manifest = parse_manifest(head)
        text, signature = head[LENGTH_BYTES:-SIGNATURE_BYTES], head[-SIGNATURE_BYTES:]
        signed = is_signed(term.leader, Purpose.SNAPSHOT, text, signature)
        if not signed or manifest.position.term != term.opening.term:
            raise PayloadError("a snapshot that its leader has not signed")
        return cls(manifest, term, salt)

    def open(self, numbers: Iterable[int], body: Payload) -> dict[str, Payload]:
        """Decrypts the parts that lie end to end in `body`, and returns them by name."""
        parts, key, start = {}, derive(self.term.key, self.manifest.salt), 0
        for number in numbers:
            part = self.manifest.parts[number]
            parts[part.name] = seal.decrypt(body[start : start + part.size], key, number)
            if mark_of(parts[part.name], self.salt) != part.mark:
                raise PayloadError("a snapshot with another part than its manifest names")
            start += part.size
        return parts
