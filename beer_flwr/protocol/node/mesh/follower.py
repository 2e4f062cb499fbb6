"""A node's place in the log. It checks what its relay sends, and queues that to be applied.

state           it has                                 reported as
ASKING          sent a Follow, or has no stream        BEHIND
FED             the entries on their way               BEHIND, then CAUGHT_UP
FULL            stopped them, until it has room        BEHIND
FETCHING        asked for a snapshot                   BEHIND
WAITING         been told that the log is behind it    AHEAD
STRANDED        no way to the log's head               NEEDS_SNAPSHOT
REJECTING       had an entry that is invalid           INVALID

In any state it may be *astray*: a check has shown that its model is not the leader's. It then asks
without a position, and takes nothing but a snapshot.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from beer_flwr.core.compressors.bits import packed_size
from beer_flwr.core.layout import Payload
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.log.entries import OPENING_BYTES, TERM_SHIFT, LogEntry, Term, order
from beer_flwr.protocol.log.snapshots import TENSOR, SnapshotReader, parse_manifest
from beer_flwr.protocol.node.outbox import Outbox
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import Collector
from beer_flwr.wire.codec import MAX_FRAME_BYTES
from beer_flwr.wire.parcels import Sizes

_QUEUED_MODELS, _LEAST_QUEUE_BYTES = 2, 4 << 20


class Following(Enum):
    ASKING = auto()
    FED = auto()
    FULL = auto()
    FETCHING = auto()
    WAITING = auto()
    STRANDED = auto()
    REJECTING = auto()


_REPORTED = {
    Following.WAITING: pb.Report.FOLLOWING_AHEAD,
    Following.STRANDED: pb.Report.FOLLOWING_NEEDS_SNAPSHOT,
    Following.REJECTING: pb.Report.FOLLOWING_INVALID,
}


@dataclass(frozen=True)
class Place:
    """A position in the log, and its term. That is None before the log's first entry."""

    position: pb.Position
    term: Term | None = None


@dataclass(frozen=True)
class Queued:
    """An entry or a snapshot that has been checked, and the place that it leads to."""

    place: Place
    entry: LogEntry | None = None
    parts: Mapping[str, Payload] | None = None


class Follower:
    """Follows the log from `place`.

    `marks` returns the mark of each piece of the node's model, so that it fetches only those
    pieces of a snapshot that differ.
    """

    def __init__(
        self,
        place: Place,
        trust: Trust,
        outbox: Outbox,
        sizes: Sizes,
        marks: Callable[[], Mapping[str, bytes]],
    ) -> None:
        self.applied = place
        self.queue: deque[Queued] = deque()
        self.state = Following.ASKING
        self.head = pb.Position()  # The log's, when the relay last told it.
        self.least = pb.Position()  # A log or a snapshot before this is of no use.
        self.checked: pb.Position | None = None  # The model last matched the leader's here.
        self.is_astray = False  # The node's model is not that of `applied`.
        self.was_forked = False  # It has applied entries that the log has dropped.
        self.lacking = b""  # What it needed and the last snapshot left out, as in a Report.
        self.leads = False  # As the leader, it takes no snapshot.
        self.awaits: LogEntry | None = None  # A leader takes back only this, its own entry.
        self._trust, self._outbox, self._sizes, self._marks = trust, outbox, sizes, marks
        self._queued_bytes, self._has_caught_up = 0, False
        self._entry, self._download = Collector(), Collector("downloading the fleet's snapshot")
        self._reader: SnapshotReader | None = None
        self._wanted: list[int] = []  # It has asked for these parts of the snapshot.
        self._ticket = 0  # Of the snapshot that it last asked for.

    @property
    def tip(self) -> Place:
        """The place that the queue leads to."""
        return self.queue[-1].place if self.queue else self.applied

    @property
    def reported(self) -> "pb.Report.Following.ValueType":
        if self.state in _REPORTED and not self.queue:
            return _REPORTED[self.state]
        return pb.Report.FOLLOWING_CAUGHT_UP if self.is_caught_up else pb.Report.FOLLOWING_BEHIND

    @property
    def next_round(self) -> int:
        return self.tip.position.round + 1

    @property
    def is_checked(self) -> bool:
        """Whether the node's present model is known to be the leader's."""
        return self.applied.position == self.checked

    @property
    def is_caught_up(self) -> bool:
        """Whether it has reached the log's head. A mere reconnect does not change that."""
        return self._has_caught_up and self.state in (Following.FED, Following.ASKING)

    @property
    def expects_more(self) -> bool:
        """Whether it has yet to get or apply what the log had when it last asked."""
        if self.state is Following.FED and not self.queue:
            tip, head = self.tip.position, self.head
            return order(tip) <= order(head) and tip.hash != head.hash
        return bool(self.queue) or self.state not in _REPORTED

    def ask(self) -> None:
        """Asks the relay for what follows the tip."""
        self.state = Following.ASKING
        position = None if self.is_astray else self.tip.position
        self._send(follow=pb.Follow(position=position, least=self.least, entries_only=self.leads))

    def receive(self, frame: pb.LogFrame) -> None:
        try:
            match frame.WhichOneof("kind"):
                case "tip":
                    self._hear(frame.tip)
                case "entry" if self.state is Following.FED or self.awaits:
                    self._take_entry(frame.entry)
                case "snapshot" if self.state is Following.FETCHING:
                    self._take_snapshot(frame.snapshot)
        except PayloadError as error:
            self._trust.reject(error)
            self.state = Following.STRANDED if frame.HasField("snapshot") else Following.REJECTING

    def done(self) -> None:
        """Notes that the first item of the queue has been applied."""
        first = self.queue.popleft()
        self.applied = first.place
        self._queued_bytes -= len(first.entry.data) if first.entry else 0
        self._note_progress()
        if self.state is Following.FULL and not self.queue:
            self.ask()

    def _drop_queue(self) -> None:
        self.queue.clear()
        self._queued_bytes = 0

    def reject(self, error: PayloadError) -> None:
        """Notes that the first item of the queue cannot be applied, and drops the queue."""
        self._trust.reject(error)
        self.state = Following.REJECTING if self.queue[0].entry else Following.STRANDED
        self._drop_queue()

    def go_astray(self) -> None:
        """Asks for a snapshot from here on, since the node's model is not the leader's."""
        self.is_astray, self.least, self._has_caught_up = True, self.applied.position, False
        self._drop_queue()
        self.ask()

    def _hear(self, tip: pb.Tip) -> None:
        self.head, is_repeat = tip.head, tip.ticket == self._ticket
        if any(each.parts is not None for each in self.queue):
            self.state = Following.FULL  # It asks anew once that snapshot is in place.
            return
        match tip.advice:
            case tip.ADVICE_ENTRIES if not self.is_astray:
                self.state = Following.FED
                self._note_progress()
                return
            case tip.ADVICE_SNAPSHOT if self.state is Following.FETCHING and is_repeat:
                pass  # It answers an earlier Fetch. To ask again would bring the manifest twice.
            case tip.ADVICE_SNAPSHOT if not self.leads:
                own = self.tip.position
                self.was_forked |= tip.base.round <= own.round and own.round >= tip.snapshot.round
                self._drop_queue()
                self.state, self._reader, self._ticket = Following.FETCHING, None, tip.ticket
                self._send(fetch=pb.Fetch(ticket=tip.ticket))
            case tip.ADVICE_WAIT:
                self.state = Following.WAITING
            case _:
                self.state = Following.STRANDED
        self._has_caught_up = False

    def _take_entry(self, chunk: pb.Chunk) -> None:
        if (data := self._entry.add(chunk, self._sizes.most_bytes + OPENING_BYTES)) is None:
            return
        entry = LogEntry.parse(data.tobytes())
        position = entry.after(self.tip.position)
        if not position or (self.awaits and entry.data != self.awaits.data):
            return
        term = self._trust.term(entry.opening) if entry.opening else self.tip.term
        assert term
        entry.require_signed(position, term.leader)
        if self.awaits:
            self.state, self.head, self.awaits = Following.FED, position, None
        self.queue.append(Queued(Place(position, term), entry))
        self._queued_bytes += len(entry.data)
        room = max(_QUEUED_MODELS * self._sizes.model_bytes, _LEAST_QUEUE_BYTES)
        if self._queued_bytes > room and not self.leads:
            self.state, self._has_caught_up = Following.FULL, False
            self._send(follow=pb.Follow(stop=True))

    def _take_snapshot(self, chunk: pb.Chunk) -> None:
        most = self._sizes.most_snapshot_bytes if self._reader else MAX_FRAME_BYTES
        if (body := self._download.add(chunk, most)) is None:
            return
        if reader := self._reader:
            place = Place(reader.manifest.position, reader.term)
            self.queue.append(Queued(place, parts=reader.open(self._wanted, body)))
            self.state = Following.FULL
            return
        manifest = parse_manifest(head := body.tobytes())
        reader = SnapshotReader.check(head, self._trust.term(manifest.opening), self._trust.salt)
        has_older_plan = manifest.position.term >> TERM_SHIFT < self.tip.position.term >> TERM_SHIFT
        if order(manifest.position) < order(self.least) or has_older_plan:
            raise PayloadError("a snapshot that is outdated")
        own = self._marks()
        if [part.name for part in manifest.parts if part.name.startswith(TENSOR)] != [*own]:
            raise PayloadError("a snapshot of another model")
        self._wanted = [
            n for n, part in enumerate(manifest.parts) if own.get(part.name) != part.mark
        ]
        if left_out := sum(1 << n for n in self._wanted if not manifest.parts[n].size):
            self.state = Following.STRANDED
            self.lacking = left_out.to_bytes(packed_size(len(manifest.parts)), "little")
        else:
            self._reader = reader
            self._send(fetch=pb.Fetch(ticket=manifest.ticket, parts=self._wanted))

    def _note_progress(self) -> None:
        if self.state is Following.FED and order(self.applied.position) >= order(self.head):
            self._has_caught_up = True

    def _send(self, follow: pb.Follow | None = None, fetch: pb.Fetch | None = None) -> None:
        self._outbox.put_log([pb.LogFrame(follow=follow, fetch=fetch)])
