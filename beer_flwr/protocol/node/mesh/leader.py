"""The aggregator at the root of the tree writes the log for one term."""

import os
from collections.abc import Iterator, Mapping

from beer_flwr.core.layout import Payload, Role
from beer_flwr.core.step.mesh import Common, Sum
from beer_flwr.protocol.log.entries import LogEntry
from beer_flwr.protocol.log.snapshots import (
    TENSOR,
    as_part,
    mark_of,
    write_snapshot,
)
from beer_flwr.protocol.node.exchange import LocalState
from beer_flwr.protocol.node.mesh.follower import Follower
from beer_flwr.protocol.node.mesh.state import OPTIMIZER, state_parts
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import chunks_of
from beer_flwr.wire.model_files import LARGE_BYTES
from beer_flwr.wire.seal import KEY_BYTES, TAG_BYTES

_WINDOW_BYTES = 256 << 10  # Of a snapshot on its way. More would delay the entries behind it.


class Leader:
    """Writes entries and snapshots. It writes an entry only once its last has come back."""

    def __init__(self, term: int, local: LocalState, trust: Trust, follower: Follower) -> None:
        self.term = term
        self.has_opened = self.wants_check = False
        self.unlogged: Sum | None = None  # The sum in the entry that has not come back yet.
        self.ticket = 0  # Of the last snapshot that it has begun to send on this stream.
        self._local, self._trust, self._follower = local, trust, follower
        self._upload: Iterator[pb.Chunk] = iter(())
        self._uploaded = 0

    @property
    def can_write(self) -> bool:
        return self.has_opened and not self._follower.awaits

    def open(self, recipe: pb.Recipe, digest: bytes, *, restarts: bool) -> None:
        signed, tip = self._trust.signed, self._follower.tip.position
        opening = pb.Opening(
            term=self.term,
            previous=tip.hash,
            plan=pb.SignedPlan(charter=signed.charter, signature=signed.signature),
            proof=self._trust.own_proof,
            recipe=recipe,
            salt=os.urandom(KEY_BYTES),
            restarts=restarts,
        )
        self.has_opened = self._follower.leads = True
        self._write(pb.LogEntry(round=tip.round, opening=opening, digest=digest))

    def append(self, total: Sum) -> None:
        tip = self._follower.tip
        assert tip.term
        self._write(pb.LogEntry(round=total.round, sealed=tip.term.seal(total, tip.position.hash)))
        self.unlogged = total

    def check(self, digest: bytes) -> None:
        """Has every member compare its model with the leader's."""
        self.wants_check = False
        self._write(pb.LogEntry(round=self._follower.tip.position.round, digest=digest))

    def send_entry(self) -> None:
        """Sends the entry that has not come back, if there is one."""
        if entry := self._follower.awaits:
            chunks = chunks_of([entry.data], len(entry.data))
            self._local.outbox.put_log(pb.LogFrame(entry=chunk) for chunk in chunks)

    def send_snapshot(self, common: Common, marks: Mapping[str, bytes], asked: pb.Leading) -> None:
        """Begins to upload the state that the node has applied, from a copy of it."""
        local, place, keys = self._local, self._follower.applied, self._trust.log_keys
        assert place.term and keys
        layout, model = local.layout, common.model.copy()
        tensors = layout.views(model.x) | layout.views(model.buffers, Role.BUFFER)
        others = {name: part.copy() for name, part in state_parts(common).items()}
        if local.optimizer and common.recipe.own_optimizer:
            others[OPTIMIZER] = local.optimizer.shared_state()
        with_frozen = asked.whole or 4 * layout.size(Role.FROZEN) <= LARGE_BYTES
        sent = [each for each in layout.tensors if each.name in tensors or with_frozen]
        sizes = {TENSOR + each.name: 4 * each.size + TAG_BYTES for each in sent}
        manifest = pb.Manifest(position=place.position, ticket=asked.snapshot)
        for name, mark in marks.items():
            manifest.parts.add(name=name, size=sizes.get(name, 0), mark=mark)
        for name, part in others.items():
            manifest.parts.add(name=name, size=part.size + TAG_BYTES, mark=mark_of(part, keys.salt))

        def parts() -> Iterator[Payload]:
            for tensor in sent:
                yield as_part((tensors if tensor.name in tensors else model.frozen)[tensor.name])
            yield from others.values()

        size, pieces = write_snapshot(manifest, parts(), place.term, self._trust.keyring.signer)
        self.ticket, self._upload, self._uploaded = asked.snapshot, chunks_of(pieces, size), 0
        self.arrived(0)

    def arrived(self, size: int) -> None:
        """Notes that the relay has so many bytes of the snapshot, and sends more."""
        while self._uploaded < size + _WINDOW_BYTES and (chunk := next(self._upload, None)):
            self._uploaded += len(chunk.data)
            self._local.outbox.put_log([pb.LogFrame(snapshot=chunk)])

    def _write(self, message: pb.LogEntry) -> None:
        previous, signer = self._follower.tip.position.hash, self._trust.keyring.signer
        self._follower.awaits, self.unlogged = LogEntry.write(message, previous, signer), None
        self.send_entry()
