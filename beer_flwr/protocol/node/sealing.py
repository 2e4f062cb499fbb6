"""The seal around a node's exchange: it grants keys, and opens what comes along the links.

A parcel that cannot be opened counts as lost, so the link is repaired as after a broken stream.
If parcels keep failing, the coordinator is asked to open the link afresh.
"""

from collections.abc import Iterable, Mapping

from beer_flwr.errors import PayloadError
from beer_flwr.protocol.keyring import Peer
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.protocol.node.exchange import Exchange
from beer_flwr.protocol.node.outbox import Outbox
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import seal
from beer_flwr.wire.chunks import Assembly
from beer_flwr.wire.parcels import Parcel

# Against a link's budget, where a parcel counts 1.
_SMALL = 0.01  # Each reconnect takes a grant and a Sync, however little is to be repaired.
_BROKEN = 10


class _Broken(PayloadError):
    """A parcel did not open. Nothing shows whether the sender or a relay is at fault."""


class Sealing:
    def __init__(self, trust: Trust, outbox: Outbox) -> None:
        self._trust, self._keyring, self._outbox = trust, trust.keyring, outbox
        self._peers: Mapping[str, Peer] = {}
        self._owed: set[str] = set()  # These neighbours may lack our key.

    def follow(self, view: pb.View, peers: Mapping[str, Peer]) -> None:
        self._peers = peers
        if self._keyring.keep_for(peers.values(), view.revision):
            self._owed = set(peers)
        self._outbox.key = self._keyring.key

    def greet(self, exchange: Exchange, links: Iterable[int], *, repair: bool) -> None:
        links = exchange.links.keys() & set(links)
        if repair:
            self._owed |= {exchange.links[link].peer for link in links}
        self._grant(exchange)
        exchange.greet(links, repair=repair)

    def receive(self, exchange: Exchange, link: Channel, chunk: pb.Chunk) -> None:
        """Takes a chunk, and hands any whole parcel on. Raises PayloadError for a violation."""
        try:
            parcel = self._open(exchange, link, chunk)
        except _Broken as error:
            self._trust.reject(f"{error}, in the name of {link.peer}")
            link.assembly = None
            link.charge_unproven(_BROKEN)
            self.greet(exchange, [link.id], repair=True)
            return
        if parcel:
            exchange.sizes.check(parcel.header)
            link.charge(
                _SMALL if parcel.header.WhichOneof("kind") in ("sync", "probe", "receipt") else 1
            )
            if parcel.header.sync.ask:
                self._owed.add(link.peer)
                self._grant(exchange)
            exchange.receive(link.id, parcel)

    def _grant(self, exchange: Exchange) -> None:
        routes = self._outbox.routes or ()
        due = [n for n in exchange.links.values() if n.peer in self._owed and n.id in routes]
        for link in due:
            for grant in self._keyring.grants([self._peers[link.peer]]):
                self._outbox.put_grant(grant, link.id)
        self._owed -= {link.peer for link in due}

    def _open(self, exchange: Exchange, link: Channel, chunk: pb.Chunk) -> Parcel | None:
        peer = self._peers[link.peer]
        is_grant = chunk.HasField("grant")
        if is_grant:
            link.charge_unproven(_SMALL)
        elif not chunk.offset and not self._may_begin(exchange, link, chunk):
            return None
        try:
            if is_grant:
                self._keyring.accept(peer, chunk.grant)
                return None
            if not chunk.offset:
                link.assembly = Assembly(chunk, exchange.sizes.most_bytes + seal.MOST_SEAL_BYTES)
            if not (peer.key and link.assembly and link.assembly.add(chunk)):
                return None
            body, link.assembly = link.assembly.body, None
            text = seal.decrypt(body, peer.key.secret, chunk.serial)
        except PayloadError as error:
            raise _Broken(error) from None
        parcel = seal.read(text)
        if not parcel.header.HasField("delta") and link.id not in parcel.header.links:
            raise _Broken("a parcel that was sent along another link")
        peer.serials.append(chunk.serial)
        return parcel

    def _may_begin(self, exchange: Exchange, link: Channel, first: pb.Chunk) -> bool:
        peer = self._peers[link.peer]
        fresh = first.serial > peer.serials[-1]
        if fresh and peer.key and first.key == peer.key.number:
            link.charge_unproven(bool(link.assembly))  # It leaves a parcel unfinished.
            return True
        link.charge_unproven(1 if first.size else _SMALL)
        if not fresh and peer.is_replay(first.serial):
            self._trust.reject(f"a parcel of {link.peer} for the second time")
        elif fresh and link.missing_key != first.key:
            link.missing_key = first.key
            self.greet(exchange, [link.id], repair=True)
        return False
