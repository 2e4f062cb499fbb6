"""The other relays, and what this one tells them: the plan, and its own nodes' news."""

import logging
from collections.abc import Iterable

from beer_flwr.protocol.connections import NodeConnection, PeerConnection
from beer_flwr.protocol.identity import coordinator_of
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)


class PeerRelays:
    """Keeps the connected relays informed.

    Only the coordinator gets a node's reports and its whole arrival. The others get its name.
    """

    def __init__(self, state: pb.RelayState, nodes: Iterable[NodeConnection]) -> None:
        """`nodes` is a live view of those that are connected here."""
        self.connected: dict[str, PeerConnection] = {}
        self._state, self._nodes = state, nodes

    def add(self, peer: PeerConnection, *, coordinating: bool) -> None:
        self.connected[peer.name] = peer
        log.info("peering with %s", peer.name)
        self._pass_plan(peer)
        if coordinating:
            peer.stream.send(pb.PeerFrame(membership=self._state.membership))
        self._announce_all(peer)

    def tell_all(self, frame: pb.PeerFrame) -> None:
        for peer in self.connected.values():
            peer.stream.send(frame)

    def announce(self, node: NodeConnection) -> None:
        for peer in self.connected.values():
            self._announce(node, peer)

    def pass_report(self, node: NodeConnection) -> None:
        if node.report.ByteSize() and (peer := self._coordinator):
            report = pb.NodeReport(name=node.name, session=node.session, report=node.report)
            peer.stream.send(pb.PeerFrame(report=report))

    def plan_changed(self, *, anew: bool) -> None:
        """Passes the new plan on. With `anew`, its coordinator is told of all nodes here."""
        for peer in self.connected.values():
            self._pass_plan(peer)
        if anew and (coordinator := self._coordinator):
            self._announce_all(coordinator)

    @property
    def _coordinator(self) -> PeerConnection | None:
        return self.connected.get(coordinator_of(self._state.plan))

    def _pass_plan(self, peer: PeerConnection) -> None:
        if peer.revision < self._state.plan.revision:
            peer.revision = self._state.plan.revision
            peer.stream.send(pb.PeerFrame(plan=self._state.signed))

    def _announce_all(self, peer: PeerConnection) -> None:
        for node in self._nodes:
            self._announce(node, peer)
            if peer is self._coordinator:
                self.pass_report(node)

    def _announce(self, node: NodeConnection, peer: PeerConnection) -> None:
        brief = pb.Arrival(name=node.name, session=node.session)
        peer.stream.send(pb.PeerFrame(arrival=node.arrival if peer is self._coordinator else brief))
