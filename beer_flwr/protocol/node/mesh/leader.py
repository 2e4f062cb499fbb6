"""The aggregator at the root of the tree writes the log for one term, one entry at a time.

    state      the leader                              until
    ELECTED    applies what the log has, or seeds it   it writes its term's opening
    WRITING    sends its entry again on each tip       that comes back from the relay
    READY      waits for a sum, or writes a check      it writes the next entry

The leader uploads a snapshot beside these, whenever the view asks for one.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from itertools import dropwhile

from beer_flwr.core.layout import Payload, Role
from beer_flwr.core.step.mesh import Common, Sum
from beer_flwr.progress import log_transfer
from beer_flwr.protocol.log.entries import LogEntry
from beer_flwr.protocol.log.snapshots import (
    Piece,
    as_part,
    mark_of,
    pieces_of,
    write_snapshot,
)
from beer_flwr.protocol.node.exchange import LocalState
from beer_flwr.protocol.node.mesh.follower import Follower, Following, Place
from beer_flwr.protocol.node.mesh.state import OPTIMIZER, state_parts
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import chunks_of
from beer_flwr.wire.model_files import LARGE_BYTES
from beer_flwr.wire.seal import KEY_BYTES, TAG_BYTES

_MOST_RECENT, _RECENT_BYTES = 64, 4 << 20  # A leader keeps so much of its log, to send it again.
_WINDOW_BYTES = 256 << 10  # Of a snapshot on its way. More would delay the entries behind it.


class Leading(Enum):
    ELECTED = auto()
    WRITING = auto()
    READY = auto()


class Leader:
    """Writes entries and snapshots. `digest` returns the digest of the node's present model."""

    def __init__(
        self,
        local: LocalState,
        trust: Trust,
        follower: Follower,
        digest: Callable[[], bytes],
    ) -> None:
        self.wants_check = False
        self.unlogged: Sum | None = None  # The sum in the entry that has not come back yet.
        self.ticket = 0  # Of the last snapshot that it has begun to send on this stream.
        self._local, self._trust, self._follower, self._digest = local, trust, follower, digest
        self._recent: deque[LogEntry] = deque(maxlen=_MOST_RECENT)  # It leaves out the opening.
        self._upload: Iterator[pb.Chunk] = iter(())
        self._uploaded = self._size = 0  # In bytes of that snapshot.

    @property
    def state(self) -> Leading:
        if not self._follower.leads:
            return Leading.ELECTED
        return Leading.WRITING if self._follower.awaits else Leading.READY

    @property
    def can_open(self) -> bool:
        """Whether it can begin its term: it seeds the log, or has applied all of it."""
        follower, leading = self._follower, self._local.view.leading
        if self.state is not Leading.ELECTED or follower.queue or not self._trust.own_proof:
            return False
        if leading.seed or follower.is_astray:
            return leading.seed
        if follower.state is Following.REJECTING:  # The valid log ends here.
            return True
        is_fed = follower.state in (Following.FED, Following.WAITING)
        return is_fed and not follower.expects_more and self._local.round >= leading.floor

    @property
    def can_check(self) -> bool:
        """Whether a check is due: after the last round, or since one has been asked for."""
        is_wanted = self.wants_check or self._local.round >= self._local.view.recipe.rounds
        is_new = not (self._follower.queue or self._follower.is_checked)
        return is_wanted and is_new and self.state is Leading.READY

    @property
    def owes_snapshot(self) -> bool:
        """Whether the view asks for a snapshot that it has not begun to send, and now can."""
        follower, view = self._follower, self._local.view
        is_asked = view.leading.snapshot not in (0, self.ticket)
        is_in_term = follower.leads and follower.applied.position.term == view.era
        return is_asked and is_in_term and follower.state is Following.FED

    def open(self) -> None:
        """Writes the first entry of its term."""
        follower, signed, view = self._follower, self._trust.signed, self._local.view
        if follower.is_astray:  # It seeds the log, so its own model is the right one.
            position = pb.Position(hash=self._digest(), round=self._local.round)
            follower.applied, follower.is_astray = Place(position), False
        opening = pb.Opening(
            term=view.era,
            previous=follower.tip.position.hash,
            plan=pb.SignedPlan(charter=signed.charter, signature=signed.signature),
            proof=self._trust.own_proof,
            recipe=view.recipe,
            salt=os.urandom(KEY_BYTES),
            restarts=view.leading.seed,
        )
        follower.leads, round_ = True, follower.tip.position.round
        self._write(pb.LogEntry(round=round_, opening=opening, digest=self._digest()))

    def append(self, total: Sum) -> None:
        """Writes the next round."""
        tip = self._follower.tip
        assert tip.term
        self._write(pb.LogEntry(round=total.round, sealed=tip.term.seal(total, tip.position.hash)))
        self.unlogged = total

    def check(self) -> None:
        """Has every member compare its model with the leader's."""
        self.wants_check = False
        self._write(pb.LogEntry(round=self._follower.tip.position.round, digest=self._digest()))

    def send_again(self, head: pb.Position) -> None:
        """Sends the entries that a relay with this head lacks, or else the one that is awaited.

        After a relay's failure the next one may be behind, and no coordinator there to mend that.
        """
        lacking = [*dropwhile(lambda entry: not entry.after(head), self._recent)]
        for entry in lacking or filter(None, [self._follower.awaits]):
            self._send(entry)

    def send_snapshot(self, common: Common, marks: Mapping[str, bytes]) -> None:
        """Begins to upload the state that the node has applied, from a copy of it."""
        local, place, asked = self._local, self._follower.applied, self._local.view.leading
        assert place.term
        layout, model, pieces = local.layout, common.model, pieces_of(local.layout)
        sent = self._to_send(pieces)
        views = layout.views(model.x) | layout.views(model.buffers, Role.BUFFER)
        changing = {name: piece for name, piece in pieces.items() if piece.tensor.name in views}
        copies = {name: piece.of(views).copy() for name, piece in changing.items() if name in sent}
        others = {name: part.copy() for name, part in state_parts(common).items()}
        if local.optimizer and common.recipe.own_optimizer:
            others[OPTIMIZER] = local.optimizer.shared_state()
        manifest = pb.Manifest(
            position=place.position, ticket=asked.snapshot, partial=len(copies) < len(changing)
        )
        for name, mark in marks.items():
            size = (4 * pieces[name].size + TAG_BYTES) * (name in sent)
            manifest.parts.add(name=name, size=size, mark=mark)
        for name, part in others.items():
            mark = mark_of(part, self._trust.salt)
            manifest.parts.add(name=name, size=part.size + TAG_BYTES, mark=mark)

        def parts() -> Iterator[Payload]:
            for name, piece in sent.items():
                yield as_part(copies.pop(name) if name in copies else piece.of(model.frozen))
            yield from others.values()

        size, content = write_snapshot(manifest, parts(), place.term, self._trust.keyring.signer)
        self.ticket, self._upload = asked.snapshot, chunks_of(content, size)
        self._uploaded, self._size = 0, size
        self.arrived(0)

    def arrived(self, size: int) -> None:
        """Notes that the relay has so many bytes of the snapshot, and sends more."""
        while self._uploaded < size + _WINDOW_BYTES and (chunk := next(self._upload, None)):
            self._uploaded += len(chunk.data)
            log_transfer("uploading the fleet's snapshot", chunk.offset, self._uploaded, self._size)
            self._local.outbox.put_log([pb.LogFrame(snapshot=chunk)])

    def _to_send(self, pieces: Mapping[str, Piece]) -> dict[str, Piece]:
        """The pieces that a snapshot has. Of a large base, those are the ones that nodes lack.

        Until the first round the trained tensors are such a base too, unless most of them differ.
        """
        layout, asked = self._local.layout, self._local.view.leading
        bits = int.from_bytes(asked.lacking, "little")
        lacked = {piece for number, piece in enumerate(pieces.values()) if bits >> number & 1}
        differing = sum(piece.size for piece in lacked if piece.tensor.role is Role.TRAINED)
        bases = {Role.FROZEN}
        if asked.partial and not self._local.round and 2 * differing < layout.size():
            bases.add(Role.TRAINED)
        left_out = {role for role in bases if 4 * layout.size(role) > LARGE_BYTES}
        return {n: p for n, p in pieces.items() if p in lacked or p.tensor.role not in left_out}

    def _write(self, message: pb.LogEntry) -> None:
        previous, signer = self._follower.tip.position.hash, self._trust.keyring.signer
        entry = LogEntry.write(message, previous, signer)
        self._follower.awaits, self.unlogged = entry, None
        if not entry.opening:
            self._recent.append(entry)
        while sum(len(each.data) for each in self._recent) > _RECENT_BYTES + 2 * len(entry.data):
            self._recent.popleft()
        self._send(entry)

    def _send(self, entry: LogEntry) -> None:
        chunks = chunks_of([entry.data], len(entry.data))
        self._local.outbox.put_log(pb.LogFrame(entry=chunk) for chunk in chunks)
