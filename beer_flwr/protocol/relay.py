"""A relay: it admits certificates, hands out views, and forwards chunks along current links."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import count

from beer_flwr.errors import PayloadError
from beer_flwr.protocol.connections import NodeConnection, PeerConnection, Stream
from beer_flwr.protocol.coordinator import Coordinator
from beer_flwr.protocol.directory import Directory
from beer_flwr.protocol.identity import Identity, Refuse, Role, violation
from beer_flwr.protocol.plans import review, silence_seconds
from beer_flwr.protocol.status import fleet_status
from beer_flwr.wire import VERSIONS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout, decode_preferences, printable

log = logging.getLogger(__name__)

# Ids count up from the epoch. From here they take four bytes, and two epochs almost never overlap.
EPOCHS = range(1 << 21, 1 << 27)

_REPLACED = pb.Refusal(code=pb.Refusal.CODE_UNAVAILABLE, reason="a newer stream replaced this one")


class Relay:
    """Methods that take a stream's frames raise Refuse when the stream must end.

    `store` must have made the state durable when it returns.
    """

    def __init__(
        self,
        name: str,
        state: pb.RelayState,
        *,
        store: Callable[[pb.RelayState], None],
        draw_epoch: Callable[[], int],
        now: float,
    ) -> None:
        self.name = name
        self.state = state
        self.nodes: dict[str, NodeConnection] = {}
        self.peers: dict[str, PeerConnection] = {}
        self.coordinator: Coordinator | None = None
        self._store = store
        self._draw_epoch = draw_epoch
        self._stored_checkpoint = state.newest_checkpoint
        self._pull_numbers = count(1)
        self._directory = Directory(copy(state.membership))
        if name == self._coordinator_name:
            self._coordinate(now)

    @property
    def silence_seconds(self) -> float:
        return silence_seconds(self.state.plan.grace_seconds)

    @property
    def _coordinator_name(self) -> str:
        return self.state.plan.relays[0].name

    def tick(self, now: float) -> None:
        """Call this several times a second."""
        if not self.coordinator:
            return
        if membership := self.coordinator.decide(now):
            self._adopt_membership(membership)
        elif self.state.newest_checkpoint != self._stored_checkpoint:
            self._save()

    # Nodes

    def admit_node(
        self, stream: Stream, identity: Identity, frame: pb.NodeFrame, now: float
    ) -> NodeConnection:
        identity.require("node", self.state.plan)
        if not frame.HasField("hello"):
            raise violation("a first frame that is not a hello")
        name, hello = identity.name, frame.hello
        version = _common_version(hello.versions)
        if hello.name != name:
            reason = f"it claims to be {hello.name!r:.80}, but its certificate is that of {name}."
            raise Refuse(pb.Refusal.CODE_IDENTITY, reason)
        with _blaming_the_sender():
            decode_layout(hello.layout)
            decode_preferences(hello.preferences)
        if old := self.nodes.get(name):
            if old.session != hello.session:
                reason = f"another process is connected as {name}. Run each bundle once."
                raise Refuse(pb.Refusal.CODE_DUPLICATE, reason)
            self.drop_node(old, now, refusal=_REPLACED)

        node = self.nodes[name] = NodeConnection(stream, identity, name, hello)
        log.info("%s connected", name)
        welcome = pb.Welcome(version=version, silence_seconds=self.silence_seconds)
        stream.send(pb.RelayFrame(welcome=welcome))
        for peer in self.peers.values():
            self._announce(node, peer)
        self._arrived(self.name, _arrival(node), now)
        if self.nodes.get(name) is node:  # the coordinator may have dismissed it
            self._send_view(node)
        return node

    def from_node(self, node: NodeConnection, frame: pb.NodeFrame, now: float) -> list[Stream]:
        """Returns the streams that a chunk went to. Let them drain before reading on."""
        if self.nodes.get(node.name) is not node:
            return []
        match frame.WhichOneof("kind"):
            case "chunk":
                return self._forward(node, frame.chunk)
            case "report":
                node.report = frame.report
                self._pass_report(node, now)
            case "goodbye":
                self.drop_node(node, now, reason=f"it left: {printable(frame.goodbye.reason)}")
            case "hello":
                raise violation("a second hello")
        return []

    def drop_node(
        self,
        node: NodeConnection,
        now: float,
        *,
        silent: float = 0,
        reason: str = "",
        refusal: pb.Refusal | None = None,
    ) -> None:
        """The node's stream is over. With a `reason` the node gets no grace."""
        if self.nodes.get(node.name) is not node:
            return
        del self.nodes[node.name]
        if refusal and refusal.code != pb.Refusal.CODE_UNAVAILABLE:
            log.warning("refused %s: %s", node.name, printable(refusal.reason))
            reason = f"it was refused: {refusal.reason}"
        else:
            log.info("%s disconnected%s", node.name, f": {reason}" if reason else "")
        gone = pb.Refusal(code=pb.Refusal.CODE_UNAVAILABLE, reason=f"{node.name} disconnected")
        node.stream.close(refusal or gone)
        for admin in node.pulls.values():
            admin.close(gone)
        departure = pb.Departure(
            name=node.name,
            session=node.session,
            silent_seconds=silent,
            reason=reason,
            violation=bool(refusal and refusal.code == pb.Refusal.CODE_VIOLATION),
        )
        for peer in self.peers.values():
            peer.stream.send(pb.PeerFrame(departure=departure))
        if self.coordinator:
            self.coordinator.departed(self.name, departure, now)

    def _send_view(self, node: NodeConnection) -> None:
        if self.state.membership.run:  # else the coordinator has not been heard from yet
            interval = self.state.plan.checkpoint_rounds
            view = self._directory.view(node.name, node.session, interval)
            node.stream.send(pb.RelayFrame(view=view))

    def _pass_report(self, node: NodeConnection, now: float) -> None:
        if not node.report:
            return
        if self.coordinator:
            self.coordinator.reported(node.name, node.session, node.report, now)
        elif peer := self.peers.get(self._coordinator_name):
            report = pb.NodeReport(name=node.name, session=node.session, report=node.report)
            peer.stream.send(pb.PeerFrame(report=report))

    # Chunks

    def _forward(self, node: NodeConnection, chunk: pb.Chunk) -> list[Stream]:
        node.follow(chunk)
        chunk.DiscardUnknownFields()  # they would get around the limits on size
        if chunk.pull:
            admin = node.pulls.get(chunk.pull)
            if admin:
                admin.send(pb.RelayFrame(chunk=chunk))
            return [admin] if admin else []

        directory = self._directory
        routes = {}
        for link in directory.addressed(chunk.links, node.name):
            if receiver := directory.far_end(link, node.name):
                routes[link] = receiver
            elif link in directory.ends:
                a, b = directory.ends[link]
                raise violation(f"a message for a non-neighbour, along the link of {a} and {b}")
        # A link that has just closed, or that the node heard of first, is nobody's fault.
        if not routes or not directory.sizes or not directory.member(node.name, node.session):
            return []
        try:
            directory.sizes.check(node.header)  # on every chunk: the first may have gone nowhere
        except PayloadError as error:
            raise violation(error) from None

        streams = self._deliver(chunk, routes)
        for peer in self.peers.values():
            if links := [link for link, receiver in routes.items() if receiver in peer.nodes]:
                chunk.links[:] = links
                peer.stream.send(pb.PeerFrame(forward=pb.Forward(sender=node.name, chunk=chunk)))
                streams.append(peer.stream)
        return streams

    def _deliver(self, chunk: pb.Chunk, routes: dict[int, str]) -> list[Stream]:
        frame = pb.RelayFrame(chunk=chunk)
        links, streams = frame.chunk.links, []
        for link, name in routes.items():
            node = self.nodes.get(name)
            if node and self._directory.member(name, node.session):
                links[:] = [link]
                node.stream.send(frame)
                streams.append(node.stream)
        return streams

    # Other relays

    def admit_peer(
        self, stream: Stream, identity: Identity, frame: pb.PeerFrame, now: float
    ) -> PeerConnection:
        identity.require("relay", self.state.plan)
        _common_version(frame.hello.versions)
        if old := self.peers.get(identity.name):
            self.drop_peer(old, now, refusal=_REPLACED)
        peer = self.peers[identity.name] = PeerConnection(stream, identity, identity.name)
        log.info("peering with %s", peer.name)
        if self.coordinator:
            stream.send(pb.PeerFrame(plan=self.state.plan))
            stream.send(pb.PeerFrame(membership=self.state.membership))
        for node in self.nodes.values():
            self._announce(node, peer)
            if peer.name == self._coordinator_name:
                self._pass_report(node, now)
        return peer

    def from_peer(self, peer: PeerConnection, frame: pb.PeerFrame, now: float) -> list[Stream]:
        if self.peers.get(peer.name) is not peer:
            return []
        kind = frame.WhichOneof("kind")
        if kind in ("plan", "membership", "dismissal") and peer.name != self._coordinator_name:
            raise violation(f"a {kind}, which only the coordinator may")
        match kind:
            case "forward":
                sender, chunk = frame.forward.sender, frame.forward.chunk
                ends = {link: self._directory.far_end(link, sender) for link in chunk.links}
                return self._deliver(chunk, {link: end for link, end in ends.items() if end})
            case "arrival":
                peer.nodes[frame.arrival.name] = frame.arrival.session
                self._resync_neighbours_of(frame.arrival.name)
                with _blaming_the_sender():
                    self._arrived(peer.name, frame.arrival, now)
            case "departure":
                peer.nodes.pop(frame.departure.name, None)
                if self.coordinator:
                    self.coordinator.departed(peer.name, frame.departure, now)
            case "report" if self.coordinator:
                report = frame.report
                self.coordinator.reported(report.name, report.session, report.report, now)
            case "plan" if frame.plan.revision > self.state.plan.revision:
                self._adopt_plan(frame.plan, now)
            case "membership":
                with _blaming_the_sender():
                    self._adopt_membership(frame.membership)
            case "dismissal":
                self._dismiss(self.name, frame.dismissal, now)
        return []

    def drop_peer(
        self,
        peer: PeerConnection,
        now: float,
        *,
        silent: float = 0,
        refusal: pb.Refusal | None = None,
    ) -> None:
        if self.peers.get(peer.name) is not peer:
            return
        del self.peers[peer.name]
        log.warning("lost %s%s", peer.name, f": {printable(refusal.reason)}" if refusal else "")
        peer.stream.close(refusal or pb.Refusal(code=pb.Refusal.CODE_UNAVAILABLE))
        if self.coordinator:
            for name, session in peer.nodes.items():
                departure = pb.Departure(name=name, session=session, silent_seconds=silent)
                self.coordinator.departed(peer.name, departure, now)

    def _announce(self, node: NodeConnection, peer: PeerConnection) -> None:
        arrival = _arrival(node)
        if peer.name != self._coordinator_name:
            arrival = pb.Arrival(name=arrival.name, session=arrival.session)
        peer.stream.send(pb.PeerFrame(arrival=arrival))

    def _resync_neighbours_of(self, name: str) -> None:
        """Until now there was no route to `name`, so what its neighbours here sent is lost."""
        for neighbour in self._directory.neighbours.get(name, []):
            if node := self.nodes.get(neighbour.name):
                node.stream.send(pb.RelayFrame(resync=pb.Resync(links=[neighbour.link])))

    # The admin

    def status(self, identity: Identity, now: float) -> pb.StatusResponse:
        return fleet_status(self._for_admin(identity), [self.name, *self.peers], now)

    def apply(self, identity: Identity, request: pb.ApplyRequest, now: float) -> pb.ApplyResponse:
        self._for_admin(identity)
        if changes := review(request, self.state):
            log.info("plan %d: %s", request.plan.revision, "; ".join(changes))
            self._adopt_plan(request.plan, now)
        return pb.ApplyResponse(changes=changes)

    def start_pull(self, identity: Identity, name: str, admin: Stream) -> Callable[[], object]:
        """Has the node's model sent to `admin`. Call the result when the admin has gone."""
        identity.require("admin", self.state.plan)
        node = self.nodes.get(name)
        if not node:
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, f"{name!r:.80} is not connected here.")
        number = next(self._pull_numbers)
        node.pulls[number] = admin
        node.stream.send(pb.RelayFrame(export_wanted=pb.ExportWanted(pull=number)))
        return lambda: node.pulls.pop(number)

    def _for_admin(self, identity: Identity) -> Coordinator:
        identity.require("admin", self.state.plan)
        if not self.coordinator:
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, f"ask {self._coordinator_name}.")
        return self.coordinator

    # The plan and the membership

    def _coordinate(self, now: float) -> None:
        """Takes up the plan's run: the stored one, or else a new one."""
        if self.state.membership.run != self.state.plan.run:
            epoch = self._draw_epoch()
            self.state.newest_checkpoint = 0
            run, task = self.state.plan.run, self.state.plan.task_digest
            self._adopt_membership(
                pb.Membership(run=run, task_digest=task, epoch=epoch, version=epoch)
            )
        self.coordinator = Coordinator(self.state, self._dismiss, now)
        for node in list(self.nodes.values()):  # they come back with the new run's model
            self.drop_node(node, now)
        for peer in list(self.peers.values()):
            self.drop_peer(peer, now)

    def _arrived(self, relay: str, arrival: pb.Arrival, now: float) -> None:
        if self.coordinator and arrival.name in self.state.plan.nodes:
            self.coordinator.arrived(relay, arrival, now)

    def _dismiss(self, relay: str, dismissal: pb.Dismissal, now: float) -> None:
        node = self.nodes.get(dismissal.name)
        if relay != self.name:
            self.peers[relay].stream.send(pb.PeerFrame(dismissal=dismissal))
        elif node and node.session == dismissal.session:
            self.drop_node(node, now, refusal=dismissal.refusal)

    def _adopt_plan(self, plan: pb.Plan, now: float) -> None:
        self.state.plan.CopyFrom(plan)
        self._save()
        for node in list(self.nodes.values()):
            if refusal := self._struck_off(node.identity, "node"):
                self.drop_node(node, now, refusal=refusal)
        for peer in list(self.peers.values()):
            if refusal := self._struck_off(peer.identity, "relay"):
                self.drop_peer(peer, now, refusal=refusal)
            elif self.coordinator:
                peer.stream.send(pb.PeerFrame(plan=plan))
        if self.coordinator and plan.run != self.state.membership.run:
            self._coordinate(now)
        elif self.coordinator:
            self.coordinator.plan_changed()

    def _struck_off(self, identity: Identity, role: Role) -> pb.Refusal | None:
        try:
            identity.require(role, self.state.plan)
        except Refuse as error:
            return error.refusal
        return None

    def _adopt_membership(self, membership: pb.Membership) -> None:
        new_era = membership.era != self._directory.membership.era
        self._directory = Directory(membership)
        self.state.membership.CopyFrom(membership)
        self._save()
        if self.name == self._coordinator_name:
            for peer in self.peers.values():
                peer.stream.send(pb.PeerFrame(membership=membership))
        # Offers that came from a third relay before we knew their era have gone nowhere.
        lagging = membership.recipe.mesh and new_era and self.name != self._coordinator_name
        for node in self.nodes.values():
            self._send_view(node)
            if lagging and (entries := self._directory.neighbours[node.name]):
                node.stream.send(pb.RelayFrame(resync=pb.Resync(links=[n.link for n in entries])))

    def _save(self) -> None:
        self._store(self.state)
        self._stored_checkpoint = self.state.newest_checkpoint


@contextmanager
def _blaming_the_sender() -> Iterator[None]:
    try:
        yield
    except PayloadError as error:
        raise violation(error) from None


def _arrival(node: NodeConnection) -> pb.Arrival:
    layout, preferences = node.hello.layout, node.hello.preferences
    return pb.Arrival(name=node.name, session=node.session, layout=layout, preferences=preferences)


def _common_version(offered: Sequence[int]) -> int:
    if common := set(offered) & set(VERSIONS):
        return max(common)
    older = "the relay" if max(offered, default=0) > max(VERSIONS) else "this machine"
    reason = (
        f"the relay speaks version {max(VERSIONS)} of the protocol. Upgrade beer-flwr on {older}."
    )
    raise Refuse(pb.Refusal.CODE_VERSION, reason)
