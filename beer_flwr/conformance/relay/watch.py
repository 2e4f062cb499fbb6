"""The rules that a relay must keep at all times, checked on every frame of every case."""

import secrets
from collections import defaultdict, deque
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.relay.proofs import Proofs
from beer_flwr.conformance.script import (
    RUN,
    VERSION,
    Failure,
    Script,
    Settings,
    parse,
    require,
    show,
)
from beer_flwr.conformance.streams import Omissions, Stream
from beer_flwr.fleet.certificates import public_key
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import whole_size

# Pinned, so that no change of a default changes a case.
_TRAINING = {
    "algorithm": "beer",
    "compressor": "sign",
    "rounds": 1000,
    "lr": 0.125,
    "schedule": "decay",
    "gamma": 0.5,
    "momentum": 0.75,
    "local_steps": 2,
    "weighting": "examples",
    "consensus_rounds": 1,
    "seed": 7,
}
_PLAN = {
    "revision": 5,
    "run": RUN,
    "training": _TRAINING,
    "gap": 0.2,
    "lmax": 0.9,
    "grace_seconds": 600,
    "stall_seconds": 600,
    "min_nodes": 2,
    "checkpoint_rounds": 10,
}
_MAX_FRAME_BYTES, _SMALL_FRAME_BYTES, _BYTES_A_LINK = 64 << 10, 8 << 10, 128


@dataclass(eq=False)
class Party:
    """A node, relay or admin that the runner plays. A node at the other relay has no stream."""

    label: str
    stream: Stream | None = None
    greeted: bool = False
    refusal: pb.Refusal | None = None
    heartbeats: list[pb.Heartbeat] = field(default_factory=list)
    frames: list[Any] = field(default_factory=list)  # those that a step may wait for
    # The chunks that it is owed, by their sender's name.
    due: dict[str, deque[pb.Chunk]] = field(default_factory=lambda: defaultdict(deque))

    def send(self, frame: pb.NodeFrame | pb.PeerFrame | bytes) -> None:
        assert self.stream
        self.stream.send(frame)


@dataclass(eq=False)
class Node(Party):
    name: str = ""
    session: int = field(default_factory=lambda: 1 + secrets.randbelow(2**64 - 1))
    silence: float = 0
    run: str = RUN  # when it dialed. Views of that run may be on their way when the next begins
    view: pb.View | None = None
    marked: pb.View = field(default_factory=pb.View)
    report: pb.Report | None = None  # the fields that a step has set. None keeps it from reporting
    serial: int = 0
    omissions: Omissions = field(default_factory=Omissions)
    credentials: pb.Credentials = field(default_factory=pb.Credentials)
    proofs: Proofs = field(default_factory=Proofs)
    batches: bool = False
    small_frames: bool = False
    examples: int | None = None

    def link_to(self, name: str) -> int:
        links = {entry.name: entry.link for entry in self.view.neighbours} if self.view else {}
        require(name in links, None, f"{self.name} to have a link to {name}", self.view)
        return links[name]


class RelayWatch(Script):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.layout = Conformance(NodeInfo("", 0, 1, options=case.options)).layout
        self.plan = self._make_plan()
        self.nodes: dict[str, Node] = {}
        self.peer: Party | None = None
        self.admin: Party | None = None
        self.membership: pb.Membership | None = None  # as the other relay knows it
        self._wrapping_keys: dict[int, bytes] = {}  # by session
        self._recipes: dict[str, pb.Recipe] = {}
        self._incarnations: dict[tuple[int, int], int] = {}
        self._links: dict[tuple[int, int], dict[str, object]] = defaultdict(dict)
        self._eras: dict[tuple[int, int, str], object] = {}
        self.stage.write_bundle(case.subject, "relay", case.manifest, self.plan)

    def _make_plan(self) -> pb.Plan:
        plan = json_format.ParseDict(self.case.plan, json_format.ParseDict(_PLAN, pb.Plan()))
        for key in self.case.unset:
            plan.training.ClearField(key)  # type: ignore[arg-type]
        names = sorted({name for a, b, _ in self.case.edges for name in (a, b)})
        self.stage.enrol(plan, names, self.case.edges)
        return plan

    def new_node(self, label: str) -> Node:
        """`a2` is another process with the bundle of `a`."""
        name = label.rstrip("0123456789")
        keys = self.stage.keys(name, "node")
        node = Node(label, name=name, credentials=Keyring(keys.signer, keys.der).credentials)
        self.nodes[label], self._wrapping_keys[node.session] = node, node.credentials.wrapping_key
        return node

    def circumstances(self) -> list[str]:
        return [f"recipe:   {show(recipe)}" for recipe in self._recipes.values()]

    def check(self) -> None:
        super().check()
        for party in filter(None, [*self.nodes.values(), self.peer, self.admin]):
            if party.stream and party.stream.ended and not party.stream.may_end:
                seen = f"the Refusal {show(party.refusal)}" if party.refusal else "it ended"
                raise Failure(f"the stream of {party.label} to stay open", seen)

    def send_report(self, node: Node) -> None:
        """By default a member has a round and waits, and any other node is joining."""
        if node.view is None or node.report is None or node.name not in self.plan.nodes:
            return
        member = bool(node.view.incarnation)
        usual = 10 * (1 + self.plan.nodes[:].index(node.name))
        report = pb.Report(
            run=node.view.run,
            incarnation=node.view.incarnation,
            activity=pb.Report.ACTIVITY_WAITING if member else pb.Report.ACTIVITY_JOINING,
            has_round=member,
            era=node.view.era,
            version=node.view.version,
            examples=usual if node.examples is None else node.examples,
        )
        report.MergeFrom(node.report)
        if node.stream:
            if not node.stream.may_end:  # gRPC may lose a Refusal to a write that fails
                node.send(pb.NodeFrame(report=report))
        elif self.peer:
            passed = pb.NodeReport(name=node.name, session=node.session, report=report)
            self.peer.send(pb.PeerFrame(report=passed))

    def to_node(self, node: Node, stream: Stream, data: bytes) -> None:
        if stream is not node.stream:
            return
        with self.watching():
            frame = parse(pb.RelayFrame, data)
            if frame.HasField("batch"):
                flat = not any(inner.HasField("batch") for inner in frame.batch.frames)
                allowed = node.batches and not node.small_frames and flat and stream.received > 1
                require(allowed, "S13", f"no such Batch for {node.label}", "one")
            for inner in frame.batch.frames or [frame]:
                self._node_frame(node, stream, inner)
            most = _SMALL_FRAME_BYTES if node.small_frames else _MAX_FRAME_BYTES
            most += _BYTES_A_LINK * len(node.view.neighbours if node.view else [])
            rule = "S15" if node.small_frames else "S14"
            require(len(data) <= most, rule, f"a frame of at most {most} bytes", len(data))

    def _node_frame(self, node: Node, stream: Stream, frame: pb.RelayFrame) -> None:
        kind = frame.WhichOneof("kind")
        if kind != "refusal":
            expected = "a Welcome first, and only then"
            require((kind == "welcome") == (stream.received == 1), "S2", expected, frame)
        if kind == "welcome":
            require(frame.welcome.version == VERSION, "V2", f"version {VERSION}", frame.welcome)
            node.silence = frame.welcome.silence_seconds
            require(node.silence > 0, "S4", "a silence above 0", frame.welcome)
            node.greeted, stream.beating = True, not stream.may_end
        elif kind == "plan":
            node.proofs.take_plan(frame.plan, public_key(self.stage.authority.certificate))
            node.frames.append(frame)
        elif kind == "introduction":
            node.proofs.take_introduction(frame.introduction, node.name)
        elif kind == "view":
            node.proofs.require_for(frame.view, self._wrapping_keys)
            self.take_view(node, frame.view)
        elif kind == "chunk":
            ends = {entry.link: entry.name for entry in (node.view or pb.View()).neighbours}
            sender = ends.get(frame.chunk.links[0], "") if frame.chunk.links else ""
            self._chunk(node, sender, frame.chunk, "R2")
        else:
            self._other(node, frame)

    def to_peer(self, peer: Party, data: bytes) -> None:
        with self.watching():
            assert peer.stream
            frame = parse(pb.PeerFrame, data)
            kind = frame.WhichOneof("kind")
            if kind != "refusal":
                expected = "a PeerHello first, and only then"
                require((kind == "hello") == (peer.stream.received == 1), "X1", expected, frame)
            if kind == "hello":
                spoken = VERSION in frame.hello.versions
                require(spoken, "V2", f"version {VERSION} among them", frame.hello)
                peer.greeted, peer.stream.beating = True, not peer.stream.may_end
            elif kind == "forward":
                self._chunk(peer, frame.forward.sender, frame.forward.chunk, "X4")
            else:
                self._other(peer, frame)
            if kind == "membership":
                self.membership = frame.membership
                for node in self.nodes.values():
                    if not node.stream:
                        self.take_view(node, self.view_of(node))

    def to_admin(self, admin: Party, data: bytes) -> None:
        with self.watching():
            frame = parse(pb.RelayFrame, data)
            if frame.HasField("chunk"):
                self._chunk(admin, "", frame.chunk, "D4")
            else:
                self._other(admin, frame)

    def view_of(self, node: Node) -> pb.View:
        """Rule R1."""
        fleet = self.membership
        assert fleet
        view = pb.View(
            run=fleet.run,
            epoch=fleet.epoch,
            version=fleet.version,
            recipe=fleet.recipe if fleet.HasField("recipe") else None,
            paused=fleet.paused,
            notice=fleet.notices.get(node.name, ""),
            ended=fleet.ended,
            era=fleet.era,
            pace=fleet.pace,
            task_digest=fleet.task_digest,
            revision=fleet.revision,
            checkpoint_rounds=self.plan.checkpoint_rounds,
        )
        sessions = {member.name: member.session for member in fleet.members}
        for member in fleet.members:
            if (member.name, member.session) == (node.name, node.session):
                view.incarnation, view.seed = member.incarnation, member.seed
                for link in fleet.links:
                    for own, far in ((link.a, link.b), (link.b, link.a)):
                        if own == node.name:
                            kin = {far: "KIN_PARENT", own: "KIN_CHILD"}.get(link.parent)
                            view.neighbours.add(link=link.id, name=far, weight=link.weight, kin=kin)
                            view.neighbours[-1].session = sessions[far]
        return view

    def take_view(self, node: Node, view: pb.View) -> None:
        old, node.view = node.view, view
        require(view.run in (node.run, self.plan.run), "R1", f"the run {self.plan.run}", view)
        require(view.epoch, "K1", "a nonzero epoch", view)
        if old and old.epoch == view.epoch and _standing(old) != _standing(view):
            require(view.version > old.version, "K1", f"a version above {old.version}", view)
        if view.HasField("recipe"):
            recipe = self._recipes.setdefault(view.run, view.recipe)
            same = _lasting(view.recipe) == _lasting(recipe)
            require(same, "K4", f"the same recipe, {show(recipe)}", view.recipe)
        if view.incarnation:
            require(view.HasField("recipe"), "R1", "a recipe for a member", view)
            holder = self._incarnations.setdefault((view.epoch, view.incarnation), node.session)
            require(holder == node.session, "K1", "an incarnation that no other has had", view)
            self._era(node, old, view)
        else:
            require(not view.neighbours and not view.seed, "R1", "no links for a non-member", view)
        for entry in view.neighbours:
            self._link(node, view, entry)
        if not old or (old.epoch, old.incarnation) != (view.epoch, view.incarnation):
            self.send_report(node)

    def _era(self, node: Node, old: pb.View | None, view: pb.View) -> None:
        if view.ended:
            require(not view.neighbours, "K16", "no links once the run has ended", view)
            return
        links = sorted((entry.link, entry.kin) for entry in view.neighbours)
        known = self._eras.setdefault((view.epoch, view.era, node.name), (view.incarnation, links))
        require(known == (view.incarnation, links), "K17", "a new era for other links", view)
        least = old.era if old and old.epoch == view.epoch else 1
        fresh = view.era >= least and view.era not in dict(links)
        require(fresh, "K17", f"an era from {least} on, which is no link's id", view)

    def _link(self, node: Node, view: pb.View, entry: pb.Neighbour) -> None:
        ends = sorted((node.name, entry.name))
        weights = {(a, b): weight for a, b, weight in self.case.edges}
        if (planned := weights.get((ends[0], ends[1]))) is not None:
            require(entry.weight == planned, "K5", f"the weight {planned}", entry)
        else:
            require(self.plan.bridge, "K5", f"no link between {ends[0]} and {ends[1]}", view)
        facts = {
            "ends": ends,
            "weight": entry.weight,
            f"incarnation of {node.name}": view.incarnation,
        }
        known = self._links[view.epoch, entry.link]
        if view.recipe.mesh:
            era = known.setdefault("era", view.era)
            require(era == view.era, "K19", "new links in a new era", f"link {entry.link} again")
        same = all(known.setdefault(key, value) == value for key, value in facts.items())
        require(entry.link and same, "K1", f"link {entry.link} to keep {show(known)}", facts)

    def _chunk(self, party: Party, sender: str, chunk: pb.Chunk, rule: str) -> None:
        queue = party.due[sender]
        require(queue, None, f"no chunk for {party.label}", _brief(chunk))
        due = queue.popleft()
        chunk.links.sort()
        if isinstance(party, Node) and party.small_frames and not chunk.HasField("grant"):
            due = _cut_like(due, chunk, queue)
        require(chunk == due, rule, f"for {party.label}, {_brief(due)}", _brief(chunk))

    def _other(self, party: Party, frame: pb.RelayFrame | pb.PeerFrame) -> None:
        assert party.stream
        if frame.HasField("refusal"):
            party.refusal = frame.refusal
        elif frame.HasField("heartbeat"):
            count, sent = frame.heartbeat.received, party.stream.sent
            require(count <= sent + 1, "S4", f"`received` of at most {sent}", count)
            party.heartbeats.append(frame.heartbeat)
        else:
            party.frames.append(frame)


def _lasting(recipe: pb.Recipe) -> pb.Recipe:
    """Without what a plan may change within a run."""
    recipe = copy(recipe)
    recipe.ClearField("rounds")
    recipe.ClearField("phases")
    return recipe


def _standing(view: pb.View) -> object:
    return view.incarnation, sorted(entry.link for entry in view.neighbours), view.ended


def _cut_like(due: pb.Chunk, seen: pb.Chunk, queue: deque[pb.Chunk]) -> pb.Chunk:
    """The start of a chunk that the relay may cut anywhere. The rest is then the next one due."""
    length = len(seen.data)
    if not 0 < length < len(due.data):
        return due
    rest = pb.Chunk(links=due.links, serial=due.serial, offset=due.offset + length)
    due.size = 0 if due.offset else whole_size(due)
    due.data, rest.data = due.data[:length], due.data[length:]
    queue.appendleft(rest)
    return due


def _brief(chunk: pb.Chunk) -> str:
    head = copy(chunk)
    head.ClearField("data")
    return f"{show(head)} and {len(chunk.data)} bytes {show(chunk.data[:8])}"
