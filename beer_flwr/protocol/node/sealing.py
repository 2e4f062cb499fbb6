"""The seal around a node's exchange: it grants keys, and opens what comes along the links.

A parcel that cannot be opened counts as lost, so the link is repaired as after a broken stream.
If parcels keep failing, the coordinator is asked to open the link afresh.
"""

from collections.abc import Iterable, Mapping

from beer_flwr.core.layout import Payload
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.keyring import Peer
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.protocol.node.exchange import Exchange
from beer_flwr.protocol.node.outbox import Outbox
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import seal

# These count towards a link's limit on floods, where an ordinary parcel counts 1.
_SMALL = 0.01  # Each reconnect takes a grant and a Sync, however little is to be repaired.
_BROKEN = 10


class Sealing:
    """Stands between a node's stream and its exchange, which sees only parcels in the clear."""

    def __init__(self, trust: Trust, outbox: Outbox) -> None:
        self._trust, self._keyring, self._outbox = trust, trust.keyring, outbox
        self._peers: Mapping[str, Peer] = {}
        self._owed: set[str] = set()  # These neighbours may lack our key.

    def follow(self, view: pb.View, peers: Mapping[str, Peer]) -> None:
        """Takes up a view's neighbours. If they or the plan are new, so is the node's key."""
        self._peers = peers
        if self._keyring.keep_for(peers.values(), view.revision):
            self._owed = set(peers)
        self._outbox.key = self._keyring.key

    def greet(self, exchange: Exchange, links: Iterable[int], *, repair: bool) -> None:
        """Grants the node's key where that is due, and then has the exchange greet these links."""
        links = exchange.links.keys() & set(links)
        if repair:
            self._owed |= {exchange.links[link].peer for link in links}
        self._grant(exchange)
        exchange.greet(links, repair=repair)

    def receive(self, exchange: Exchange, link: Channel, chunk: pb.Chunk) -> None:
        """Takes a chunk, and hands any whole parcel on. Raises PayloadError for a violation."""
        try:
            text = self._decrypt(exchange, link, chunk)
        except PayloadError as error:
            self._count_as_lost(exchange, link, str(error))
            return
        if text is None:
            return
        parcel = seal.read(text)
        header = parcel.header
        if not header.HasField("delta") and link.id not in header.links:
            self._count_as_lost(exchange, link, "a parcel that was sent along another link")
            return
        self._peers[link.peer].serials.append(chunk.serial)
        exchange.sizes.check(header)
        link.charge(_SMALL if header.WhichOneof("kind") in ("sync", "probe", "receipt") else 1)
        if header.sync.ask:
            self._owed.add(link.peer)
            self._grant(exchange)
        exchange.receive(link.id, parcel)

    def _grant(self, exchange: Exchange) -> None:
        routes = self._outbox.routes or ()
        for link in exchange.links.values():
            if link.peer in self._owed and link.id in routes:
                self._owed.remove(link.peer)
                for grant in self._keyring.grants([self._peers[link.peer]]):
                    self._outbox.put_grant(grant, link.id)

    def _decrypt(self, exchange: Exchange, link: Channel, chunk: pb.Chunk) -> Payload | None:
        """Takes a grant or a piece of a parcel, and returns the plaintext once that is whole."""
        peer = self._peers[link.peer]
        if chunk.HasField("grant"):
            link.charge_unproven(_SMALL)
            self._keyring.accept(peer, chunk.grant)
        elif (chunk.offset or self._may_begin(exchange, link, chunk)) and peer.key:
            body = link.incoming.add(chunk, exchange.sizes.most_bytes + seal.MOST_SEAL_BYTES)
            if body is not None:
                return seal.decrypt(body, peer.key.secret, chunk.serial)
        return None

    def _count_as_lost(self, exchange: Exchange, link: Channel, what: str) -> None:
        """Repairs the link. Nothing shows whether the sender or a relay is at fault."""
        self._trust.reject(f"{what}, in the name of {link.peer}")
        link.incoming.unfinished = None
        link.charge_unproven(_BROKEN)
        self.greet(exchange, [link.id], repair=True)

    def _may_begin(self, exchange: Exchange, link: Channel, first: pb.Chunk) -> bool:
        """Whether a parcel is new and under the key that we hold. A missing key is asked for."""
        peer = self._peers[link.peer]
        fresh = first.serial > peer.serials[-1]
        if fresh and peer.key and first.key == peer.key.number:
            link.charge_unproven(0 if link.incoming.unfinished is None else 1)
            return True
        link.charge_unproven(1 if first.size else _SMALL)
        if not fresh and peer.is_replay(first.serial):
            self._trust.reject(f"a parcel of {link.peer} for the second time")
        elif fresh and link.missing_key != first.key:
            link.missing_key = first.key
            self.greet(exchange, [link.id], repair=True)
        return False
