"""The mesh's log as the runner writes it, when it plays the leader."""

import os

from beer_flwr.conformance.stage import Signing, Stage
from beer_flwr.core.layout import Payload, Role
from beer_flwr.core.step.mesh import Common, Sum
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.log.entries import LogEntry, Term
from beer_flwr.protocol.log.snapshots import (
    TENSOR,
    as_part,
    mark_of,
    marks_of,
    model_digest,
    write_snapshot,
)
from beer_flwr.protocol.log_keys import LogKeys
from beer_flwr.protocol.node.mesh.state import state_parts
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.seal import TAG_BYTES


class Author:
    """It signs and seals what it is told to. A copy of it can write a branch of its own."""

    term: Term  # from the first opening on

    def __init__(self, stage: Stage, plan: pb.Plan, common: Common) -> None:
        self.common, self._stage = common, stage
        self.keys = LogKeys.issue(stage.authority.signer, plan.run, 100)  # No case gets that far.
        self.signer = stage.authority.signer
        self.position = self.start()

    def marks(self) -> dict[str, bytes]:
        layout, model = self.common.layout, self.common.model
        return marks_of(layout, model, frozen.marks(layout, model.frozen), self.keys.salt)

    def digest(self) -> bytes:
        return model_digest(self.common.round, self.marks())

    def start(self) -> pb.Position:
        """The position that the model stands for without any log."""
        return pb.Position(hash=self.digest(), round=self.common.round)

    def opening(
        self, leader: str, term: int, plan: pb.Plan, recipe: pb.Recipe, how: Signing = "right"
    ) -> pb.Opening:
        signed, self.signer = self._stage.signed(plan, how), self._stage.keys(leader, "node").signer
        return pb.Opening(
            term=term,
            previous=self.position.hash,
            plan=pb.SignedPlan(charter=signed.charter, signature=signed.signature),
            proof=Roll(plan).key_proof(leader),
            recipe=recipe,
            salt=os.urandom(16),
        )

    def open(self, opening: pb.Opening, revision: int) -> LogEntry:
        key = self.keys.at(revision)
        self.term = Term(opening, self.signer.public_key(), self.common.recipe, key)
        return self._write(pb.LogEntry(opening=opening, digest=self.digest()))

    def append(self, total: Sum) -> LogEntry:
        """The caller applies it to `common`."""
        return self._write(pb.LogEntry(sealed=self.term.seal(total, self.position.hash)))

    def check(self) -> LogEntry:
        return self._write(pb.LogEntry(digest=self.digest()))

    def parts(self) -> dict[str, Payload]:
        """What a snapshot holds, by the names of its parts."""
        layout, named = self.common.layout, self.common.model.named(self.common.layout)
        tensors = {TENSOR + tensor.name: as_part(named[tensor.name]) for tensor in layout.tensors}
        return tensors | state_parts(self.common)

    def snapshot(self, ticket: int, *, whole: bool = True) -> bytes:
        """Unless it is `whole`, it leaves out the frozen tensors."""
        left_out = {TENSOR + t.name for t in self.common.layout.select(Role.FROZEN) if not whole}
        manifest, parts = pb.Manifest(position=self.position, ticket=ticket), self.parts()
        for name, part in parts.items():
            size = (part.size + TAG_BYTES) * (name not in left_out)
            manifest.parts.add(name=name, size=size, mark=mark_of(part, self.keys.salt))
        sent = (part for name, part in parts.items() if name not in left_out)
        return b"".join(write_snapshot(manifest, sent, self.term, self.signer)[1])

    def _write(self, message: pb.LogEntry) -> LogEntry:
        message.round = self.position.round + bool(message.sealed)
        entry = LogEntry.write(message, self.position.hash, self.signer)
        position = entry.after(self.position)
        assert position
        self.position = position
        return entry
