"""A relay's copies of an ended run's final and best model. They are sealed, so it cannot read them.

A relay that lacks one asks a node of its own: the keeper that the coordinator has named, or, while
that is away, any other that holds it. The other relays copy it from there.

    the relay is    while
    content         the run goes on, or nothing is `lacking`
    copying         the keeper is at another relay, or the server fetches from one (`is_copying`)
    asking          one of its own nodes holds what it lacks. That node's view says what to send
    waiting         none does
"""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np

from beer_flwr.errors import PayloadError
from beer_flwr.protocol.charter import Roll, export_signer
from beer_flwr.protocol.connections import NodeConnection, PeerConnection
from beer_flwr.protocol.files import Files, read_blocks
from beer_flwr.protocol.log.store import LogStore
from beer_flwr.protocol.results import BEST, FILE_NAMES, FINAL, holds, may_leave_results
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES, chunks_of, whole_size
from beer_flwr.wire.codec import decode_layout, last_round, sha256
from beer_flwr.wire.exports import export_head, most_export_bytes, require_signed
from beer_flwr.wire.model_files import LARGE_BYTES
from beer_flwr.wire.signatures import SIGNATURE_BYTES

log = logging.getLogger(__name__)

_FORMAT = b"beer deposit 1\n"  # Before the export's own bytes.
_HEAD_BYTES = 1 << 20
_COPY_SECONDS = 1.5  # After the keeper has left another relay, to begin copying from there.
_CHECKED_BYTES_A_SECOND = 10 << 20


class ResultStore:
    """Fetches, checks and serves the sealed results of the relay's run."""

    def __init__(self, files: Files, state: pb.RelayState, log_: LogStore) -> None:
        self.is_copying = False
        self._files, self._state, self._log = files, state, log_
        self._heads: dict[int, pb.Export] = {}  # Of the files that were sound when last checked.
        self._checked_for: object = None  # They were checked under this revision and last round.
        self._checked_at = self._keeper_seen_at = -math.inf
        self._asked: NodeConnection | None = None
        self._challenge = b""  # It changes with each asking.
        self._sizes: dict[str, int] = {}  # Of the files that are on their way in.
        self._is_under_way = False
        self._told: object = None  # The nodes' views say this of the results.

    @property
    def lacking(self) -> dict[int, int]:
        """The rounds that the relay should have and has not, by their exports' numbers."""
        plan, membership = self._state.plan, self._state.membership
        if not membership.ended or membership.run != plan.run or plan.no_deposit:
            return {}
        last, best = last_round(membership.recipe), membership.evaluations.best.round
        rounds = {FINAL: last, BEST: 0 if best == last else best}
        return {kind: each for kind, each in rounds.items() if each and not self._kind_of(each)}

    def describe(self, roll: Roll, node: NodeConnection | None = None) -> pb.Results:
        """The state of the results, for the view of `node` or else for the admin."""
        lacking, last = self.lacking, last_round(self._state.membership.recipe)
        results = pb.Results(lacking=lacking.values(), under_way=self._is_under_way)
        if (kind := self._kind_of(last)) and self._heads[kind].name in roll:
            results.signer.CopyFrom(roll.key_proof(self._heads[kind].name))
        for kind, round_ in lacking.items():
            if node and node is self._asked and holds(node.report, round_):
                in_log = self._is_in_log(round_)
                results.wanted.add(
                    pull=kind, round=round_, challenge=self._challenge, in_log=in_log
                )
        return results

    def tick(
        self, nodes: Mapping[str, NodeConnection], peers: Mapping[str, PeerConnection], now: float
    ) -> bool:
        """Chooses a node to ask for what is lacking. Returns whether the views have changed."""
        plan, membership = self._state.plan, self._state.membership
        if not membership.ended:
            return False
        if self._checked_for != (standing := (plan.revision, membership.recipe.rounds)):
            self._checked_for, self._checked_at = standing, -math.inf
            self.check(now)
        lacking = self.lacking
        if lacking and any(membership.keeper in peer.nodes for peer in peers.values()):
            self._keeper_seen_at = now
        is_elsewhere = self.is_copying or now - self._keeper_seen_at < _COPY_SECONDS
        able = [
            node
            for node in (nodes.values() if lacking else ())
            if node.report.deposits
            if may_leave_results(node.name, plan, membership.recipe)
            if any(holds(node.report, round_) for round_ in lacking.values())
        ]
        if self._asked not in able:
            able.sort(key=lambda node: node.name != membership.keeper)
            self._asked = able[0] if able and not is_elsewhere else None
            self._challenge = str(now).encode()
        self._is_under_way = bool(lacking and (self._asked or is_elsewhere))
        told, self._told = self._told, (lacking, self._asked, self._is_under_way)
        return told != self._told

    def check(self, now: float) -> None:
        """Forgets a file that is damaged, of another run, or signed by a key that was revoked."""
        size = sum(map(self._files.size, FILE_NAMES.values()))
        if now - self._checked_at < size / _CHECKED_BYTES_A_SECOND:
            return
        self._checked_at, self._heads = now, {}
        for kind, name in FILE_NAMES.items():
            try:
                if self._files.size(name):
                    self._heads[kind] = self._checked_head(name)
            except PayloadError as error:
                log.info("%s is of no use: it has %s", name, error)

    def take(self, kind: int, chunk: pb.Chunk, sender: NodeConnection | None = None) -> bool:
        """Stores a chunk from `sender`, or else from a relay. Returns whether it was the last."""
        if sender and sender is not self._asked:
            return False
        files, partial = self._files, "result.partial" if sender else "result-copy.partial"
        if not chunk.offset:
            values = decode_layout(self._state.membership.layout).total_size
            if whole_size(chunk) > most_export_bytes(values):
                raise PayloadError("a result that is longer than the model allows")
            self._sizes[partial] = len(_FORMAT) + whole_size(chunk)
            files.truncate(partial, 0)
            files.append(partial, _FORMAT)
        if len(_FORMAT) + chunk.offset != files.size(partial):
            return False
        files.append(partial, chunk.data)
        if files.size(partial) < self._sizes.get(partial, 0):
            return False
        head = self._checked_head(partial)
        if self.lacking.get(kind) == head.round:
            files.replace(partial, FILE_NAMES[kind])
            self._heads[kind] = head
            log.info("stored the %s model, from %s", "best" if head.best else "final", head.name)
        return True

    def chunks(self, round_: int) -> Iterator[pb.Chunk] | None:
        """The chunks of the export with that round's model, or None if it is not here."""
        if not (kind := self._kind_of(round_)):
            return None
        size = self._files.size(FILE_NAMES[kind])
        blocks = read_blocks(self._files, FILE_NAMES[kind], len(_FORMAT), size, CHUNK_BYTES)
        return chunks_of(blocks, size - len(_FORMAT))

    def _kind_of(self, round_: int) -> int:
        """FINAL or BEST if that file has the round's model, and else 0."""
        wanted = self._state.plan.run, round_
        return next((k for k, head in self._heads.items() if (head.run, head.round) == wanted), 0)

    def _is_in_log(self, round_: int) -> bool:
        """Whether the admin can get that round's model by applying the entries."""
        plan, recipe, tip = self._state.plan, self._state.membership.recipe, self._log.tip()
        if not recipe.mesh or recipe.own_optimizer or tip.head.round < round_:
            return False
        if self._log.has_model:
            return tip.snapshot.round <= round_
        is_large = 4 * decode_layout(self._state.membership.layout).size() > LARGE_BYTES
        # The admin has to supply the starting model, which no file has if some of it is new.
        return is_large and not (tip.base.round or plan.eager_deposit or plan.start.without)

    def _checked_head(self, name: str) -> pb.Export:
        files, plan = self._files, self._state.plan
        if files.read(name, 0, len(_FORMAT)) != _FORMAT:
            raise PayloadError("an unknown format")
        head = export_head(np.frombuffer(files.read(name, len(_FORMAT), _HEAD_BYTES), np.uint8))
        if head.run != plan.run or (head.in_log and not self._is_in_log(head.round)):
            raise PayloadError("a model of another run, or one that the log cannot give")
        end = files.size(name) - SIGNATURE_BYTES
        signature = files.read(name, max(0, end), SIGNATURE_BYTES)
        digest = sha256(read_blocks(files, name, len(_FORMAT), end, CHUNK_BYTES))
        require_signed(export_signer(head, plan), digest, signature)
        return head
