"""A relay: it admits nodes and other relays, and keeps them up with the plan and the membership."""

import logging
import math
from collections.abc import Callable, Sequence
from copy import deepcopy

from beer_flwr.core.step.settings import MESH
from beer_flwr.protocol.charter import Roll, open_charter
from beer_flwr.protocol.connections import NodeConnection, PeerConnection, Stream
from beer_flwr.protocol.coordinator.coordinator import Coordinator
from beer_flwr.protocol.coordinator.graph_coordinator import GraphCoordinator
from beer_flwr.protocol.coordinator.mesh_coordinator import MeshCoordinator
from beer_flwr.protocol.coordinator.steering import is_change_due
from beer_flwr.protocol.files import Files
from beer_flwr.protocol.identity import (
    Identity,
    Refuse,
    blaming_the_sender,
    coordinator_of,
    duplicate,
    violation,
)
from beer_flwr.protocol.log.store import LogStore
from beer_flwr.protocol.plans import silence_seconds
from beer_flwr.protocol.relay.directory import Directory
from beer_flwr.protocol.relay.forwarder import Forwarder
from beer_flwr.protocol.relay.log_service import LogService
from beer_flwr.protocol.relay.peers import PeerRelays
from beer_flwr.protocol.relay.result_store import ResultStore
from beer_flwr.protocol.results import BEST, FINAL
from beer_flwr.wire import VERSIONS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout, decode_preferences, printable
from beer_flwr.wire.signatures import PublicKey

log = logging.getLogger(__name__)

# Ids count up from the epoch. From here they take four bytes, and two epochs almost never overlap.
EPOCHS = range(1 << 21, 1 << 27)

# Nodes keep a plan up to this size, which is that of about 200 nodes, for a relay that loses it.
_KEPT_PLAN_BYTES = 32 << 10
_SHORT_TEXT = 256  # A node that has asked for small frames gets so much of a view's words.

_REPLACED = pb.Refusal(code=pb.Refusal.CODE_UNAVAILABLE, reason="a newer stream replaced this one")


class Relay:
    """A relay's state machine. Methods that take a stream's frames raise Refuse to end it.

    `store` must have made the state durable when it returns. `earlier` is the plan that the state's
    own has replaced without the admin's word. The relay goes back to it if a device shows that its
    run is under way.
    """

    def __init__(
        self,
        name: str,
        state: pb.RelayState,
        *,
        authority: PublicKey,
        store: Callable[[pb.RelayState], None],
        draw_epoch: Callable[[], int],
        files: Files,
        now: float,
        earlier: pb.SignedPlan | None = None,
    ) -> None:
        self.name, self.state, self.authority, self.earlier = name, state, authority, earlier
        self.nodes: dict[str, NodeConnection] = {}
        self._others = PeerRelays(state, self.nodes.values())
        self.peers = self._others.connected
        self.log = LogService(LogStore(files, state.plan.run), self.peers)
        self.results = ResultStore(files, state, self.log.store)
        self.coordinator: Coordinator | None = None
        self.roll, self._store, self._draw_epoch = Roll(state.plan), store, draw_epoch
        self._stored_checkpoint = state.newest_checkpoint
        self._index(deepcopy(state.membership))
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
        self.log.tick()
        if self.results.tick(self.nodes, self.peers, now):
            for node in self.nodes.values():
                self._send_view(node)
        if not self.coordinator:
            self._send_away_stranded(now)
        elif membership := self.coordinator.decide(now):
            self._adopt_membership(membership)
        elif self.state.newest_checkpoint != self._stored_checkpoint:
            self._save()

    # Nodes

    @blaming_the_sender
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
        decode_layout(hello.layout)
        decode_preferences(hello.preferences)
        if not (credentials := self.roll.vouch(name, hello.credentials)):
            reason = f"its wrapping key is not signed by the key that the plan has for {name}."
            raise Refuse(pb.Refusal.CODE_IDENTITY, reason)
        self._spare_earlier_run(name, hello.revision, now)
        # Else it could be refused for good, for a model that only the next run has.
        if hello.task_revision > max(hello.revision, self.state.plan.revision):
            reason = f"{name} has a newer task than the fleet, and waits for `beer apply`."
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, reason)
        if old := self.nodes.get(name):
            if old.session != hello.session:
                raise duplicate(name)
            self.drop_node(old, now, refusal=_REPLACED)

        signer = self.roll.signer(name, credentials)
        node = self.nodes[name] = NodeConnection(stream, identity, name, hello, credentials, signer)
        log.info("%s connected", name)
        welcome = pb.Welcome(version=version, silence_seconds=self.silence_seconds)
        stream.send(pb.RelayFrame(welcome=welcome))
        if self.state.membership.ended:
            self.results.check(now)
        self._send_plan(node)
        self._others.announce(node)
        self._arrived(self.name, node.arrival, now)
        if self.nodes.get(name) is node:  # The coordinator may have dismissed it.
            self._send_view(node)
        return node

    @blaming_the_sender
    def from_node(self, node: NodeConnection, frame: pb.NodeFrame, now: float) -> list[Stream]:
        """Handles a frame, and returns the streams that must drain before the next is read."""
        if self.nodes.get(node.name) is not node:
            return []
        match frame.WhichOneof("kind"):
            case "chunk" if frame.chunk.pull in (FINAL, BEST):
                node.follow(frame.chunk)
                self.results.take(frame.chunk.pull, frame.chunk, node)
                return [node.stream]
            case "chunk":
                return self._forwarder.from_node(node, frame.chunk)
            case "log":
                return [node.stream] if self.log.receive(node, frame.log) else []
            case "report":
                node.report = frame.report
                self._pass_report(node, now)
            case "goodbye":
                self.drop_node(node, now, reason=f"it left: {printable(frame.goodbye.reason)}")
            case "plan":
                self._hear_plan(frame.plan, node, now)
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
        """Ends the node's stream. With a `reason`, the node is evicted without any grace."""
        if self.nodes.get(node.name) is not node:
            return
        del self.nodes[node.name]
        self.log.drop(node)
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
        self._others.tell_all(pb.PeerFrame(departure=departure))
        if self.coordinator:
            self.coordinator.departed(self.name, departure, now)

    def _send_away_stranded(self, now: float) -> None:
        """Ends the streams of nodes that cannot train here, so that they try the next relay.

        That is while another relay is out of reach, and with it a neighbour or the coordinator.
        """
        plan, directory = self.state.plan, self._directory
        cut = len(self.peers) < len(plan.relays) - 1 and not directory.membership.ended
        reached = set(self.nodes).union(*(peer.nodes for peer in self.peers.values()))
        alone = self._coordinator_name not in self.peers
        for node in list(self.nodes.values()):
            member = directory.member(node.name, node.session)
            needed = {n.name for n in directory.neighbours[node.name]}
            lacks = cut and not needed | {directory.membership.leader or node.name} <= reached
            if not (lacks if member else cut and alone):
                node.stranded_at = math.inf
                continue
            node.stranded_at = min(node.stranded_at, now)
            # A coordinator that is in reach gets its time to evict a neighbour that is gone.
            patience = self.silence_seconds + (0 if alone and member else plan.grace_seconds)
            if now - node.stranded_at > patience:
                self.drop_node(node, now)

    def _send_plan(self, node: NodeConnection) -> None:
        signed, is_new = self.state.signed, node.hello.revision < self.state.plan.revision
        fits = len(signed.plan) <= _KEPT_PLAN_BYTES and not node.small_frames
        key = self.roll.log_key(node.name, signed)
        plan = pb.SignedPlan(charter=signed.charter, signature=signed.signature, log_key=key)
        if is_new and fits:
            plan.plan, plan.log_keys = signed.plan, signed.log_keys
        node.stream.send(pb.RelayFrame(plan=plan))
        node.introduced.clear()

    def _send_view(self, node: NodeConnection) -> None:
        if self.state.membership.revision != self.state.plan.revision:
            return  # The coordinator has yet to decide under this plan.
        for introduction in self._directory.introductions(node, self.roll):
            node.stream.send(pb.RelayFrame(introduction=introduction))
        view = self._directory.view(node.name, node.session, self.state.plan)
        if view.ended:
            view.results.CopyFrom(self.results.describe(self.roll, node))
        if node.small_frames:
            view.paused, view.notice = view.paused[:_SHORT_TEXT], view.notice[:_SHORT_TEXT]
        if view.recipe.mesh and not view.HasField("leading"):  # Most changes concern few members.
            last, node.view = node.view, deepcopy(view)
            node.view.version = 0
            if last == node.view:
                return
        else:
            node.view = None
        node.stream.send(pb.RelayFrame(view=view))

    def _pass_report(self, node: NodeConnection, now: float) -> None:
        if self.coordinator:
            self.coordinator.reported(node.name, node.session, node.report, now)
        else:
            self._others.pass_report(node)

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
        self._others.add(peer, coordinating=bool(self.coordinator))
        return peer

    @blaming_the_sender
    def from_peer(self, peer: PeerConnection, frame: pb.PeerFrame, now: float) -> list[Stream]:
        if self.peers.get(peer.name) is not peer:
            return []
        # Another relay may still take itself for the coordinator, until it reads our plan.
        in_charge = peer.name == self._coordinator_name
        match frame.WhichOneof("kind"):
            case "forward":
                return self._forwarder.from_peer(frame.forward.sender, frame.forward.chunk)
            case "log":
                self.log.receive(peer, frame.log)
            case "arrival":
                peer.nodes[frame.arrival.name] = frame.arrival.session
                self._forwarder.resync_neighbours_of(frame.arrival.name)
                self._arrived(peer.name, frame.arrival, now)
            case "departure":
                peer.nodes.pop(frame.departure.name, None)
                if self.coordinator:
                    self.coordinator.departed(peer.name, frame.departure, now)
            case "report" if self.coordinator:
                report = frame.report
                self.coordinator.reported(report.name, report.session, report.report, now)
            case "plan":
                self._hear_plan(frame.plan, peer, now)
            case "membership" if (
                in_charge and frame.membership.revision == self.state.plan.revision
            ):
                if self._end_stands(self.state.membership, frame.membership):
                    peer.stream.send(pb.PeerFrame(membership=self.state.membership))
                else:
                    self._adopt_membership(frame.membership)
            case "membership" if self.coordinator and self._end_stands(
                frame.membership, self.state.membership
            ):
                log.info("run %s had ended at %s already", frame.membership.run, peer.name)
                self._coordinate(now, frame.membership)
                for each in list(self.peers.values()):  # They announce their nodes on returning.
                    self.drop_peer(each, now)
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
        self.log.drop(peer)
        log.warning("lost %s%s", peer.name, f": {printable(refusal.reason)}" if refusal else "")
        peer.stream.close(refusal or pb.Refusal(code=pb.Refusal.CODE_UNAVAILABLE))
        if self.coordinator:
            for name, session in peer.nodes.items():
                departure = pb.Departure(name=name, session=session, silent_seconds=silent)
                self.coordinator.departed(peer.name, departure, now)

    def peer_hello(self) -> pb.PeerFrame:
        hello = pb.PeerHello(versions=VERSIONS, revision=self.state.plan.revision)
        return pb.PeerFrame(hello=hello)

    # The plan and the membership

    def _end_stands(self, earlier: pb.Membership, present: pb.Membership) -> bool:
        """Whether a former coordinator has ended the run, unknown to the one that replaced it."""
        return (
            earlier.ended
            and not present.ended
            and earlier.run == present.run
            and earlier.term < present.term
            and earlier.recipe.rounds >= present.recipe.rounds
            and not is_change_due(self.state.plan, earlier)
        )

    def _coordinate(self, now: float, stored: pb.Membership | None = None) -> None:
        """Takes up the plan's run: where it left off, from another coordinator, or anew."""
        plan, stored = self.state.plan, stored or self.state.membership
        if (stored.run, stored.term) != (plan.run, plan.term):
            blank = pb.Membership(run=plan.run, task_digest=plan.task_digest)
            new = deepcopy(stored) if stored.run == plan.run else blank
            # What the last coordinator decided may be news to us, so no id of its is used again.
            del new.members[:], new.links[:]
            new.epoch = new.version = self._draw_epoch()
            new.leader = ""
            new.era, new.term, new.revision = 0, plan.term, plan.revision
            self._adopt_membership(new)
        arguments = self.state, self.roll, self._dismiss, now
        if plan.training.algorithm == MESH:
            self.coordinator = MeshCoordinator(*arguments, self.log.store)
        else:
            self.coordinator = GraphCoordinator(*arguments)
        for node in list(self.nodes.values()):
            self._arrived(self.name, node.arrival, now)
            self._pass_report(node, now)

    def _arrived(self, relay: str, arrival: pb.Arrival, now: float) -> None:
        # A peer with an older plan may have let it in, or may not know that we coordinate.
        if self.coordinator and self.roll.vouch(arrival.name, arrival.credentials):
            self.coordinator.arrived(relay, arrival, now)

    def _dismiss(self, relay: str, dismissal: pb.Dismissal, now: float) -> None:
        node = self.nodes.get(dismissal.name)
        if relay != self.name:
            self.peers[relay].stream.send(pb.PeerFrame(dismissal=dismissal))
        elif node and node.session == dismissal.session:
            self.drop_node(node, now, refusal=dismissal.refusal)

    def _hear_plan(
        self, signed: pb.SignedPlan, sender: NodeConnection | PeerConnection, now: float
    ) -> None:
        revision = open_charter(signed, self.authority).revision
        if isinstance(sender, PeerConnection):  # It is not sent its own plan back.
            sender.revision = max(sender.revision, revision)
        if revision > self.state.plan.revision and signed.plan:
            log.info("plan %d has come from %s", revision, sender.name)
            self.adopt_plan(signed, now)
        elif self.coordinator:
            self.coordinator.heard_of(revision)

    def _spare_earlier_run(self, name: str, revision: int, now: float) -> None:
        """Goes back to the `earlier` plan if the caller is still in that plan's run."""
        begun = self.state.membership.HasField("recipe")
        if self.earlier and not begun and 0 < revision < self.state.plan.revision:
            log.warning("the bundle's plan waits for `beer apply`: %s is in an earlier run.", name)
            for peer in list(self.peers.values()):  # Each was told of the later revision.
                self.drop_peer(peer, now)
            self.adopt_plan(self.earlier, now)
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, "it has gone back to the fleet's plan.")

    def adopt_plan(self, signed: pb.SignedPlan, now: float) -> None:
        old, plan, self.earlier = deepcopy(self.state.plan), self.state.plan, None
        self.state.signed.CopyFrom(signed)
        self.state.signed.log_key = b""  # A node's own, if the plan has come from one.
        plan.ParseFromString(signed.plan)
        self.roll = Roll(plan)
        self._save()
        if plan.run != old.run:
            self.log.begin_run(plan.run)
        if anew := (plan.run, plan.term) != (old.run, old.term):
            self.coordinator = None
        for node in list(self.nodes.values()):
            if refusal := node.identity.refusal("node", plan):
                self.drop_node(node, now, refusal=refusal)
            else:
                self._send_plan(node)
        # One that we have dialed has shown no certificate, only the name that we asked for.
        renewed = {r.name for r in plan.relays if r.renewals and r.renewals[-1] > old.revision}
        for peer in list(self.peers.values()):
            refusal = peer.identity.refusal("relay", plan)
            if refusal or (peer.name in renewed and not peer.identity.fingerprint):
                self.drop_peer(peer, now, refusal=refusal)
        self._others.plan_changed(anew=anew)
        if self.coordinator:
            self.coordinator.register.plan_changed(self.roll)
        elif self.name == self._coordinator_name:
            log.info("%s coordinates run %s", self.name, plan.run)
            self._coordinate(now)

    def _adopt_membership(self, membership: pb.Membership) -> None:
        new_era = membership.era != self._directory.membership.era
        self._index(membership)
        if membership.run != self.state.membership.run:
            self.state.newest_checkpoint = 0
        self.state.membership.CopyFrom(membership)
        self._save()
        if self.name == self._coordinator_name:
            self._others.tell_all(pb.PeerFrame(membership=membership))
        if new_era and (leader := self.nodes.get(membership.leader)):
            self.log.feed(leader).tell()  # It sends again what came before we knew of its term.
        for node in self.nodes.values():
            self._send_view(node)

    def _index(self, membership: pb.Membership) -> None:
        self._directory = self.log.directory = Directory(membership)
        self._forwarder = Forwarder(self._directory, self.nodes, self.peers)

    def _save(self) -> None:
        self._store(self.state)
        self._stored_checkpoint = self.state.newest_checkpoint


def _common_version(offered: Sequence[int]) -> int:
    if common := set(offered) & set(VERSIONS):
        return max(common)
    older = "the relay" if max(offered, default=0) > max(VERSIONS) else "this machine"
    reason = (
        f"the relay speaks version {max(VERSIONS)} of the protocol. Upgrade beer-flwr on {older}."
    )
    raise Refuse(pb.Refusal.CODE_VERSION, reason)
