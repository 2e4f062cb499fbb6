"""Sending the log to one follower, as fast as its stream takes it.

A feed's state is its advice, which it tells the follower whenever that changes.

    advice      the follower's position             the feed
    ENTRIES     is in this log                      sends the entries after it
    SNAPSHOT    is not, or is far behind            sends the parts that are fetched
    WAIT        is beyond the log's head            sends nothing
    NONE        is not, and no snapshot will do     sends nothing
"""

from collections.abc import Callable, Iterator
from itertools import chain

from beer_flwr.protocol.connections import Stream
from beer_flwr.protocol.files import read_blocks
from beer_flwr.protocol.log.entries import order
from beer_flwr.protocol.log.store import SNAPSHOT, LogStore
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import chunks_of

QUEUE_BYTES = 256 << 10  # Well below the point where a stream holds back those who send to it.


class Feed:
    """Serves one follower. Entries go before a snapshot's bytes, so a download delays no round."""

    def __init__(
        self, log: LogStore, stream: Stream, send: Callable[[pb.LogFrame], None], chunk_bytes: int
    ) -> None:
        self._log, self._stream, self._send, self._chunk_bytes = log, stream, send, chunk_bytes
        self._follow: pb.Follow | None = None
        self._told: object = None  # The last advice, and the snapshot that it was about.
        self._entry: Iterator[pb.Chunk] = iter(())
        self._download: Iterator[pb.Chunk] = iter(())
        self._ticket = 0  # Of the snapshot in that download.
        stream.on_room = self.pump

    def follow(self, follow: pb.Follow) -> None:
        self._follow, self._told, self._entry = None if follow.stop else follow, None, iter(())
        self._ticket, self._download = 0, iter(())
        self.pump()

    def resume_at(self, position: pb.Position) -> None:
        """Goes on from where a leader has opened its term. It has ignored later entries."""
        self._follow, self._told = pb.Follow(position=position), pb.Tip.ADVICE_ENTRIES

    def fetch(self, fetch: pb.Fetch) -> None:
        self._ticket = fetch.ticket
        if self._log.manifest and self._log.ticket == fetch.ticket:
            self._download = self._read(self._log.snapshot_ranges(fetch))
        self.pump()

    def tell(self) -> None:
        """Gives the advice again."""
        self._told = None
        self.pump()

    def pump(self) -> None:
        """Sends what is due, while the stream has room. Call it whenever the log has changed."""
        log = self._log
        if self._ticket and self._ticket != log.ticket:
            self._ticket, self._download, self._told = 0, iter(()), None
        feeds = self._advise()
        while self._stream.queued_bytes < QUEUE_BYTES:
            if chunk := next(self._entry, None):
                self._send(pb.LogFrame(entry=chunk))
            elif feeds and self._follow and (found := log.next_after(self._follow.position)):
                self._follow.position.CopyFrom(found[0])
                self._entry = chunks_of([found[1]], len(found[1]), self._chunk_bytes)
            elif chunk := next(self._download, None):
                self._send(pb.LogFrame(snapshot=chunk))
            else:
                return

    def _advise(self) -> bool:
        """Tells the follower any new advice. Returns whether entries are due to it."""
        if not (follow := self._follow):
            return False
        if self._told == pb.Tip.ADVICE_ENTRIES and follow.position in self._log:
            return True
        tip = self._log.tip()
        tip.advice = advice = self._advice(follow, tip)
        told = (advice, tip.ticket) if advice == tip.ADVICE_SNAPSHOT else advice
        if told != self._told:
            self._told = told
            self._send(pb.LogFrame(tip=tip))
        return advice == tip.ADVICE_ENTRIES

    def _advice(self, follow: pb.Follow, tip: pb.Tip) -> "pb.Tip.Advice.ValueType":
        log, position = self._log, follow.position
        if not tip.head.term or order(tip.head) < order(follow.least):
            return tip.ADVICE_WAIT
        has_snapshot = bool(tip.ticket) and order(tip.snapshot) >= order(follow.least)
        if position not in log:
            if order(position) > order(tip.head):
                return tip.ADVICE_WAIT
            return tip.ADVICE_SNAPSHOT if has_snapshot else tip.ADVICE_NONE
        saved = has_snapshot and log.bytes_after(position) - log.bytes_after(tip.snapshot)
        is_shorter = saved > log.files.size(SNAPSHOT) and not follow.entries_only
        return tip.ADVICE_SNAPSHOT if is_shorter else tip.ADVICE_ENTRIES

    def _read(self, ranges: list[tuple[int, int]]) -> Iterator[pb.Chunk]:
        files, step = self._log.files, self._chunk_bytes
        blocks = (read_blocks(files, SNAPSHOT, at, at + size, step) for at, size in ranges)
        return chunks_of(chain.from_iterable(blocks), sum(size for _, size in ranges), step)
