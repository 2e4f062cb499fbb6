"""The mesh's log as the runner writes it, when it plays the leader."""

import os
from copy import copy
from dataclasses import replace
from typing import cast

import numpy as np

from beer_flwr.conformance.fleet import CaseFleet, Signing
from beer_flwr.core.layout import Payload, Role
from beer_flwr.core.step.mesh import Common, Sum
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.log.entries import LogEntry, Term
from beer_flwr.protocol.log.snapshots import (
    as_part,
    mark_of,
    marks_of,
    model_digest,
    pieces_of,
    write_snapshot,
)
from beer_flwr.protocol.log_keys import LogKeys
from beer_flwr.protocol.node.mesh.state import state_parts
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.seal import TAG_BYTES


class LogWriter:
    """Signs and seals entries and snapshots, as a leader does."""

    term: Term  # from the first opening on

    def __init__(self, fleet: CaseFleet, plan: pb.Plan, common: Common) -> None:
        self.common, self._fleet = common, fleet
        self.keys = LogKeys.issue(fleet.authority.signer, plan.run, 100)  # No case gets that far.
        self.signer = fleet.authority.signer
        self.position = self.start()

    def digest(self) -> bytes:
        layout, model = self.common.layout, self.common.model
        marks = marks_of(layout, model, frozen.marks(layout, model.frozen), self.keys.salt)
        return model_digest(self.common.round, marks)

    def start(self) -> pb.Position:
        """The position that the model stands for without any log."""
        return pb.Position(hash=self.digest(), round=self.common.round)

    def opening(
        self, leader: str, term: int, plan: pb.Plan, recipe: pb.Recipe, how: Signing = "right"
    ) -> pb.Opening:
        """An opening for `open`, which a case may alter first. Its leader signs from now on."""
        signed, self.signer = self._fleet.signed(plan, how), self._fleet.keys(leader, "node").signer
        return pb.Opening(
            term=term,
            previous=self.position.hash,
            plan=pb.SignedPlan(charter=signed.charter, signature=signed.signature),
            proof=Roll(plan).key_proof(leader),
            recipe=recipe,
            salt=os.urandom(16),
        )

    def open(self, opening: pb.Opening, revision: int) -> LogEntry:
        """Writes the first entry of a term, under the log key of this revision."""
        leader = self.signer.public_key()
        self.term = Term(opening, leader, self.common.recipe, self.keys.at(revision))
        return self._write(pb.LogEntry(opening=opening, digest=self.digest()))

    def append(self, total: Sum) -> LogEntry:
        """Writes a round. The caller applies the sum to `common`."""
        return self._write(pb.LogEntry(sealed=self.term.seal(total, self.position.hash)))

    def check(self) -> LogEntry:
        """Writes an entry with the model's digest."""
        return self._write(pb.LogEntry(digest=self.digest()))

    def forger(self, fault: str) -> "LogWriter":
        """A copy that writes a branch, which may be `unlinked`, `unsealed` or `unsigned`.

        The last is signed by the node b in place of the leader.
        """
        forger = copy(self)
        if fault == "unsigned":
            forger.signer = self._fleet.keys("b", "node").signer
        elif fault == "unlinked":
            forger.check()
        elif fault == "unsealed":
            forger.term = replace(self.term, key=bytes(16))
        return forger

    def parts(self) -> dict[str, Payload]:
        """What a snapshot holds, by the names of its parts."""
        layout, named = self.common.layout, self.common.model.named(self.common.layout)
        tensors = {name: as_part(piece.of(named)) for name, piece in pieces_of(layout).items()}
        return tensors | state_parts(self.common)

    def snapshot(self, ticket: int, *, whole: bool = True) -> bytes:
        """A snapshot of the head. Unless it is `whole`, it leaves out the frozen tensors."""
        pieces = pieces_of(self.common.layout).items()
        left_out = {name for name, each in pieces if each.tensor.role is Role.FROZEN and not whole}
        manifest, parts = pb.Manifest(position=self.position, ticket=ticket), self.parts()
        parts |= {"unknown": np.zeros(3, np.uint8)}  # A member has to pass over such a part.
        for name, part in parts.items():
            size = (part.size + TAG_BYTES) * (name not in left_out)
            manifest.parts.add(name=name, size=size, mark=mark_of(part, self.keys.salt))
        sent = (part for name, part in parts.items() if name not in left_out)
        return b"".join(write_snapshot(manifest, sent, self.term, self.signer)[1])

    def _write(self, message: pb.LogEntry) -> LogEntry:
        message.round = self.position.round + bool(message.sealed)
        entry = LogEntry.write(message, self.position.hash, self.signer)
        self.position = cast(pb.Position, entry.after(self.position))
        return entry
