"""A relay: it admits certificates, hands out views, and forwards chunks along current links."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import count

from beer_flwr.errors import PayloadError
from beer_flwr.protocol import small_frames
from beer_flwr.protocol.attendance import Attendance
from beer_flwr.protocol.charter import Roll, open_charter, open_plan
from beer_flwr.protocol.connections import NodeConnection, PeerConnection, Stream
from beer_flwr.protocol.coordinator import Coordinator
from beer_flwr.protocol.directory import Directory
from beer_flwr.protocol.identity import Identity, Refuse, Role, coordinator_of, duplicate, violation
from beer_flwr.protocol.plans import review, silence_seconds
from beer_flwr.protocol.status import fleet_status
from beer_flwr.wire import VERSIONS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout, decode_preferences, printable
from beer_flwr.wire.signatures import PublicKey

log = logging.getLogger(__name__)

# Ids count up from the epoch. From here they take four bytes, and two epochs almost never overlap.
EPOCHS = range(1 << 21, 1 << 27)

# Nodes keep a plan up to this size, which is that of about 200 nodes, for a relay that loses it.
_KEPT_PLAN_BYTES = 32 << 10
_MAX_CHALLENGE_BYTES = 32

_REPLACED = pb.Refusal(code=pb.Refusal.CODE_UNAVAILABLE, reason="a newer stream replaced this one")


class Relay:
    """Methods that take a stream's frames raise Refuse when the stream must end.

    `store` must have made the state durable when it returns. `earlier` is the plan of a run that
    the state's would end unasked, if that run turns out to have devices.
    """

    def __init__(
        self,
        name: str,
        state: pb.RelayState,
        *,
        authority: PublicKey,
        store: Callable[[pb.RelayState], None],
        draw_epoch: Callable[[], int],
        now: float,
        earlier: pb.SignedPlan | None = None,
    ) -> None:
        self.name = name
        self.state = state
        self.nodes: dict[str, NodeConnection] = {}
        self.peers: dict[str, PeerConnection] = {}
        self.coordinator: Coordinator | None = None
        self._authority, self._roll = authority, Roll(state.plan)
        self._store, self._earlier = store, earlier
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
        return coordinator_of(self.state.plan)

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
        if not (credentials := self._roll.vouch(name, hello.credentials)):
            reason = f"its wrapping key is not signed by the key that the plan has for {name}."
            raise Refuse(pb.Refusal.CODE_IDENTITY, reason)
        self._spare_earlier_run(name, hello.revision, now)
        if old := self.nodes.get(name):
            if old.session != hello.session:
                raise duplicate(name)
            self.drop_node(old, now, refusal=_REPLACED)

        node = self.nodes[name] = NodeConnection(stream, identity, name, hello, credentials)
        log.info("%s connected", name)
        welcome = pb.Welcome(version=version, silence_seconds=self.silence_seconds)
        stream.send(pb.RelayFrame(welcome=welcome))
        self._send_plan(node)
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
            case "plan":
                self._hear_plan(frame.plan, node.name, now)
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

    def _send_plan(self, node: NodeConnection) -> None:
        signed, is_new = self.state.signed, node.hello.revision < self.state.plan.revision
        fits = len(signed.plan) <= _KEPT_PLAN_BYTES and not node.hello.small_frames
        kept = signed.plan if is_new and fits else b""
        plan = pb.SignedPlan(charter=signed.charter, signature=signed.signature, plan=kept)
        node.stream.send(pb.RelayFrame(plan=plan))
        node.introduced.clear()

    def _send_view(self, node: NodeConnection) -> None:
        if self.state.membership.revision != self.state.plan.revision:
            return  # the coordinator has yet to decide under this plan
        for introduction in self._directory.introductions(node, self._roll):
            node.stream.send(pb.RelayFrame(introduction=introduction))
        rounds = self.state.plan.checkpoint_rounds
        view = self._directory.view(node.name, node.session, rounds, self._roll)
        if node.hello.small_frames:
            small_frames.shorten(view)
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
        if not routes or not directory.member(node.name, node.session):
            return []
        # On every chunk, since the first may have gone nowhere.
        if node.size > directory.most_bytes and not chunk.HasField("grant"):
            most = directory.most_bytes
            raise violation(f"a parcel of {node.size} bytes, where the model allows {most}")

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
                if node.hello.small_frames:
                    degree = len(self._directory.neighbours[name])
                    for piece in small_frames.frames_of(frame.chunk, degree):
                        node.stream.send(piece)
                else:
                    node.stream.send(frame)
                streams.append(node.stream)
        return streams

    # Other relays

    def admit_peer(
        self, stream: Stream, identity: Identity, frame: pb.PeerFrame, now: float
    ) -> PeerConnection:
        identity.require("relay", self.state.plan)
        _common_version(frame.hello.versions)
        self._spare_earlier_run(identity.name, frame.hello.revision, now)
        if old := self.peers.get(identity.name):
            self.drop_peer(old, now, refusal=_REPLACED)
        peer = PeerConnection(stream, identity, identity.name, frame.hello.revision)
        self.peers[peer.name] = peer
        log.info("peering with %s", peer.name)
        self._pass_plan(peer)
        if self.coordinator:
            stream.send(pb.PeerFrame(membership=self.state.membership))
        self._announce_all(peer, now)
        return peer

    def from_peer(self, peer: PeerConnection, frame: pb.PeerFrame, now: float) -> list[Stream]:
        if self.peers.get(peer.name) is not peer:
            return []
        # Another relay may still take itself for the coordinator, until it reads our plan.
        in_charge = peer.name == self._coordinator_name
        match frame.WhichOneof("kind"):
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
            case "plan":
                peer.revision = max(peer.revision, self._revision_of(frame.plan))
                self._hear_plan(frame.plan, peer.name, now)
            case "membership" if (
                in_charge and frame.membership.revision == self.state.plan.revision
            ):
                with _blaming_the_sender():
                    self._adopt_membership(frame.membership)
            case "dismissal" if in_charge:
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

    def peer_hello(self) -> pb.PeerFrame:
        hello = pb.PeerHello(versions=VERSIONS, revision=self.state.plan.revision)
        return pb.PeerFrame(hello=hello)

    def _pass_plan(self, peer: PeerConnection) -> None:
        if peer.revision < self.state.plan.revision:
            peer.revision = self.state.plan.revision
            peer.stream.send(pb.PeerFrame(plan=self.state.signed))

    def _announce_all(self, peer: PeerConnection, now: float) -> None:
        for node in self.nodes.values():
            self._announce(node, peer)
            if peer.name == self._coordinator_name:
                self._pass_report(node, now)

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

    def status(
        self, identity: Identity, request: pb.StatusRequest, now: float
    ) -> pb.StatusResponse:
        identity.require("admin", self.state.plan)
        status = self.standing(now)
        if request.with_plan:
            status.plan.CopyFrom(self.state.signed)
        return status

    def standing(self, now: float) -> pb.StatusResponse:
        """The fleet, as far as this relay knows it."""
        relays = [self.name, *self.peers]
        if self.coordinator:
            return fleet_status(self.state, self.coordinator.attendance, relays, now)
        known = {
            name: Attendance(session, now, now, relays={peer.name})
            for peer in self.peers.values()
            for name, session in peer.nodes.items()
        }
        for name, node in self.nodes.items():
            known[name] = Attendance(node.session, now, now, relays={self.name}, report=node.report)
        return fleet_status(self.state, known, relays, now)

    def apply(self, identity: Identity, request: pb.ApplyRequest, now: float) -> pb.ApplyResponse:
        identity.require("admin", self.state.plan)
        with _blaming_the_sender():
            if request.dry_run:
                plan = pb.Plan.FromString(request.plan.plan)
            else:
                plan = open_plan(request.plan, self._authority)
        changes = review(plan, self.state, replace_run=request.replace_run)
        if not request.dry_run:
            self._earlier = None
        if changes and not request.dry_run:
            log.info("plan %d: %s", plan.revision, "; ".join(changes))
            self._adopt_plan(request.plan, now)
        return pb.ApplyResponse(changes=changes)

    def start_pull(
        self, identity: Identity, request: pb.PullRequest, admin: Stream
    ) -> Callable[[], object]:
        """Has the node's model sent to `admin`. Call the result when the admin has gone."""
        identity.require("admin", self.state.plan)
        node = self.nodes.get(name := request.node)
        if not node:
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, f"{name!r:.80} is not connected here.")
        number = next(self._pull_numbers)
        node.pulls[number] = admin
        wanted = pb.ExportWanted(pull=number, challenge=request.challenge[:_MAX_CHALLENGE_BYTES])
        wanted.round = request.round
        node.stream.send(pb.RelayFrame(export_wanted=wanted))
        return lambda: node.pulls.pop(number)

    # The plan and the membership

    def _coordinate(self, now: float) -> None:
        """Takes up the plan's run: where it left off, from another coordinator, or anew."""
        plan, stored = self.state.plan, self.state.membership
        if (stored.run, stored.term) != (plan.run, plan.term):
            new = copy(stored)
            if stored.run != plan.run:
                new = pb.Membership(run=plan.run, task_digest=plan.task_digest)
            # What the last coordinator decided may be news to us, so no id of its is used again.
            del new.members[:], new.links[:]
            new.epoch = new.version = self._draw_epoch()
            new.era, new.term, new.revision = 0, plan.term, plan.revision
            self._adopt_membership(new)
        self.coordinator = Coordinator(self.state, self._roll, self._dismiss, now)
        for node in list(self.nodes.values()):
            self._arrived(self.name, _arrival(node), now)
            self._pass_report(node, now)

    def _arrived(self, relay: str, arrival: pb.Arrival, now: float) -> None:
        # A peer with an older plan may have let it in, or may not know that we coordinate.
        if self.coordinator and self._roll.vouch(arrival.name, arrival.credentials):
            self.coordinator.arrived(relay, arrival, now)

    def _dismiss(self, relay: str, dismissal: pb.Dismissal, now: float) -> None:
        node = self.nodes.get(dismissal.name)
        if relay != self.name:
            self.peers[relay].stream.send(pb.PeerFrame(dismissal=dismissal))
        elif node and node.session == dismissal.session:
            self.drop_node(node, now, refusal=dismissal.refusal)

    def _revision_of(self, signed: pb.SignedPlan) -> int:
        with _blaming_the_sender():
            return open_charter(signed, self._authority).revision

    def _hear_plan(self, signed: pb.SignedPlan, sender: str, now: float) -> None:
        revision = self._revision_of(signed)
        if revision > self.state.plan.revision and signed.plan:
            log.info("plan %d has come from %s", revision, sender)
            self._adopt_plan(signed, now)
        elif self.coordinator:
            self.coordinator.heard_of(revision)

    def _spare_earlier_run(self, name: str, revision: int, now: float) -> None:
        begun = self.state.membership.HasField("recipe")
        if self._earlier and not begun and 0 < revision < self.state.plan.revision:
            log.warning("the bundle's plan waits for `beer apply`: %s is in an earlier run.", name)
            for peer in list(self.peers.values()):  # each was told of the later revision
                self.drop_peer(peer, now)
            self._adopt_plan(self._earlier, now)
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, "it has gone back to the fleet's plan.")

    def _adopt_plan(self, signed: pb.SignedPlan, now: float) -> None:
        old, plan, self._earlier = copy(self.state.plan), self.state.plan, None
        self.state.signed.CopyFrom(signed)
        plan.ParseFromString(signed.plan)
        self._roll = Roll(plan)
        self._save()
        if anew := (plan.run, plan.term) != (old.run, old.term):
            self.coordinator = None
        for node in list(self.nodes.values()):
            if refusal := self._struck_off(node.identity, "node"):
                self.drop_node(node, now, refusal=refusal)
            else:
                self._send_plan(node)
        # One that we have dialed has shown no certificate, only the name that we asked for.
        renewed = {r.name for r in plan.relays if r.renewals and r.renewals[-1] > old.revision}
        for peer in list(self.peers.values()):
            refusal = self._struck_off(peer.identity, "relay")
            if refusal or (peer.name in renewed and not peer.identity.fingerprint):
                self.drop_peer(peer, now, refusal=refusal)
                continue
            self._pass_plan(peer)
            if anew and peer.name == self._coordinator_name:
                self._announce_all(peer, now)
        if self.coordinator:
            self.coordinator.plan_changed(self._roll)
        elif self.name == self._coordinator_name:
            log.info("%s coordinates run %s", self.name, plan.run)
            self._coordinate(now)

    def _struck_off(self, identity: Identity, role: Role) -> pb.Refusal | None:
        try:
            identity.require(role, self.state.plan)
        except Refuse as error:
            return error.refusal
        return None

    def _adopt_membership(self, membership: pb.Membership) -> None:
        new_era = membership.era != self._directory.membership.era
        self._directory = Directory(membership)
        if membership.run != self.state.membership.run:
            self.state.newest_checkpoint = 0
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
    return pb.Arrival(
        name=node.name,
        session=node.session,
        layout=node.hello.layout,
        preferences=node.hello.preferences,
        credentials=node.credentials,
    )


def _common_version(offered: Sequence[int]) -> int:
    if common := set(offered) & set(VERSIONS):
        return max(common)
    older = "the relay" if max(offered, default=0) > max(VERSIONS) else "this machine"
    reason = (
        f"the relay speaks version {max(VERSIONS)} of the protocol. Upgrade beer-flwr on {older}."
    )
    raise Refuse(pb.Refusal.CODE_VERSION, reason)
