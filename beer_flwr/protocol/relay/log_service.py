"""A relay's part in the log: it takes the leader's entries, and copies the other relays'.

Relays tell each other their tips. Each follows the one that has the leader, or else the one whose
log has come furthest, so all come to hold the log of the highest term.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from beer_flwr.errors import PayloadError
from beer_flwr.protocol.connections import NodeConnection, PeerConnection
from beer_flwr.protocol.log.entries import OPENING_BYTES, LogEntry, order
from beer_flwr.protocol.log.store import INCOMING, LogStore
from beer_flwr.protocol.relay.directory import Directory
from beer_flwr.protocol.relay.log_feed import Feed
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import chunks
from beer_flwr.wire.chunks import whole_size

log = logging.getLogger(__name__)

Connection = NodeConnection | PeerConnection


@dataclass
class _Incoming:
    """A snapshot on its way in."""

    sender: Connection
    size: int = 0
    arrived: int = 0


class LogService:
    """Handles the log's frames. Its methods raise PayloadError if a sender breaks a rule."""

    def __init__(self, store: LogStore, peers: Mapping[str, PeerConnection]) -> None:
        self.store, self._peers = store, peers
        self.directory = Directory(pb.Membership())
        self._feeds: dict[Connection, Feed] = {}
        self._source: PeerConnection | None = None  # This relay takes entries from that one.
        self._incoming: _Incoming | None = None

    def feed(self, to: Connection) -> Feed:
        if to not in self._feeds:
            small = isinstance(to, NodeConnection) and to.small_frames
            size = chunks.SMALL_CHUNK_BYTES if small else chunks.CHUNK_BYTES
            self._feeds[to] = Feed(self.store, to.stream, to.send_log, size)
        return self._feeds[to]

    def drop(self, connection: Connection) -> None:
        if feed := self._feeds.pop(connection, None):
            feed.follow(pb.Follow(stop=True))
        if self._incoming and self._incoming.sender is connection:
            self._incoming = None

    def begin_run(self, run: str) -> None:
        self.store.clear(run)
        self._source = self._incoming = None
        self._pump()

    def receive(self, sender: Connection, frame: pb.LogFrame) -> bool:
        """Handles a frame, and returns whether that has added to the log."""
        is_leader = isinstance(sender, NodeConnection) and self._is_leader(sender)
        match frame.WhichOneof("kind"):
            case "follow":
                self.feed(sender).follow(frame.follow)
            case "fetch":
                self.feed(sender).fetch(frame.fetch)
            case "tip" if isinstance(sender, PeerConnection):
                self._hear_tip(sender, frame.tip)
            case "entry" | "snapshot" if not self.directory.most_bytes:
                self._source = self._incoming = None  # It asks anew when it has a recipe again.
            case "entry" if is_leader or sender is self._source:
                self._take_entry(sender, frame.entry)
                return True
            case "snapshot" if is_leader or isinstance(sender, PeerConnection):
                return self._take_snapshot(sender, frame.snapshot)
        return False

    def tick(self) -> None:
        """Tells the other relays of this log, and fetches from them what it lacks."""
        if not (self._peers and self.directory.most_bytes):  # Without a recipe, no size is known.
            return
        tip = self.store.tip()
        tip.run = self.store.run
        for peer in self._peers.values():
            if (peer.told_tip or pb.Tip(run=tip.run)) != tip:
                peer.told_tip = tip
                peer.send_log(pb.LogFrame(tip=tip))
        tips = {peer: peer.tip for peer in self._peers.values() if peer.tip.run == tip.run}
        self._choose_source(tips)
        sender = self._incoming and self._incoming.sender
        if isinstance(sender, NodeConnection) and not self._is_leader(sender):
            self._incoming = None  # A leader that was replaced never sends the rest.
        for peer, theirs in tips.items():
            is_newer = (order(theirs.snapshot), theirs.ticket) > (order(tip.snapshot), tip.ticket)
            if is_newer and theirs.snapshot in self.store and not self._incoming:
                self._incoming = _Incoming(peer)
                peer.send_log(pb.LogFrame(fetch=pb.Fetch(ticket=theirs.ticket, all=True)))

    def _is_leader(self, node: NodeConnection) -> bool:
        membership = self.directory.membership
        is_named = (membership.leader, membership.run) == (node.name, self.store.run)
        return is_named and bool(self.directory.member(node.name, node.session))

    # Following another relay

    def _choose_source(self, tips: Mapping[PeerConnection, pb.Tip]) -> None:
        """Follows the relay that has the leader, or else the one with the longest log."""
        head, leader = self.store.head, self.directory.membership.leader
        fit = [peer for peer, tip in tips.items() if tip.head.term >= max(1, head.term)]
        ahead = [peer for peer in fit if order(tips[peer].head) > order(head)]
        term = max((tips[peer].head.term for peer in fit), default=0)
        leading = [peer for peer in fit if leader in peer.nodes and tips[peer].head.term == term]
        standing = self._source if self._source in fit else None
        furthest = max(ahead, key=lambda peer: order(tips[peer].head), default=standing)
        source = leading[0] if leading else furthest
        if source is not self._source:
            self._tell_source(pb.Follow(stop=True))
            self._source = source
            self._ask_source()

    def _ask_source(self) -> None:
        self._tell_source(pb.Follow(position=self.store.head, entries_only=True))

    def _tell_source(self, follow: pb.Follow) -> None:
        if self._source:
            self._source.send_log(pb.LogFrame(follow=follow))
        if self._incoming and self._incoming.sender is self._source:
            self._incoming = None  # A Follow ends a download, so the next tick fetches anew.

    def _hear_tip(self, peer: PeerConnection, tip: pb.Tip) -> None:
        if not tip.advice:
            if self._incoming and self._incoming.sender is peer and peer.tip.ticket != tip.ticket:
                self._incoming = None  # It has replaced the snapshot that it was sending.
            peer.tip = tip
        elif peer is self._source and tip.advice in (tip.ADVICE_SNAPSHOT, tip.ADVICE_NONE):
            if order(tip.head) <= order(self.store.head):
                self._source = None
                return
            self.store.go_on_from(tip.base)
            self._ask_source()
            self._pump()

    # Writing

    def _take_entry(self, sender: Connection, chunk: pb.Chunk) -> None:
        if (data := sender.entry.add(chunk, self.directory.most_bytes + OPENING_BYTES)) is None:
            return
        entry = LogEntry.parse(data.tobytes())
        if isinstance(sender, NodeConnection):
            self._take_from_leader(sender, entry)
        elif not self.store.append(entry):
            self._source = None  # The next tick asks anew, from the head.
        self._pump()

    def _take_from_leader(self, leader: NodeConnection, entry: LogEntry) -> None:
        """Stores an entry. One of another term, or a repeat, is quietly dropped."""
        store, term, opening = self.store, self.directory.membership.era, entry.opening
        previous = store.head
        if opening and previous.term < term:
            previous = pb.Position(hash=opening.previous, round=entry.message.round)
        if not (position := entry.after(previous)) or position.term != term:
            return
        entry.require_signed(position, leader.signer)
        if opening:
            log.info("%s leads from round %d on", leader.name, previous.round)
            store.go_on_from(previous)
            self.feed(leader).resume_at(previous)
        store.append(entry)

    def _take_snapshot(self, sender: Connection, chunk: pb.Chunk) -> bool:
        files, is_leader = self.store.files, isinstance(sender, NodeConnection)
        if is_leader and not chunk.offset:
            self._incoming = _Incoming(sender)
        incoming = self._incoming
        if not incoming or incoming.sender is not sender:
            return False
        if not chunk.offset:
            incoming.size, incoming.arrived = whole_size(chunk), 0
            files.truncate(INCOMING, 0)
        if chunk.offset != incoming.arrived:
            return False
        incoming.arrived += len(chunk.data)
        if not incoming.arrived <= incoming.size <= self.directory.most_snapshot_bytes:
            raise PayloadError("a snapshot that is longer than the model allows")
        files.append(INCOMING, chunk.data)
        if is_leader:
            sender.send_log(pb.LogFrame(arrived=incoming.arrived))
        if incoming.arrived == incoming.size:
            self._incoming = None
            self.store.adopt_snapshot()
            self._pump()
        return True

    def _pump(self) -> None:
        for feed in self._feeds.values():
            feed.pump()
