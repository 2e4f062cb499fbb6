"""The rules that a relay must keep at all times, checked on every frame of every case."""

import secrets
from collections import defaultdict, deque
from copy import copy
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.script import (
    RUN,
    VERSION,
    Failure,
    Script,
    Settings,
    fill,
    parse,
    require,
    show,
)
from beer_flwr.conformance.stage import Stage
from beer_flwr.conformance.streams import Omissions, Pieces, Stream
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.protocol.relay.directory import Directory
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


class Party:
    """A node, relay or admin that the runner plays."""

    def __init__(self, label: str, stream: Stream) -> None:
        self.label, self.stream = label, stream
        self.greeted = False
        self.frames: list[Any] = []  # those that a step may wait for
        self.due: dict[str, deque[pb.Chunk]] = defaultdict(deque)  # the chunks, by their sender
        self.pieces = {"entry": Pieces(), "snapshot": Pieces()}
        self.collected: dict[str, list[bytes]] = {"entry": [], "snapshot": []}

    def got(self, kind: str) -> list[Any]:
        return [getattr(frame, kind) for frame in self.frames if frame.HasField(kind)]


class Node(Party):
    trust: Trust  # what the relay has proven on the present stream

    def __init__(self, label: str, stage: Stage) -> None:
        """`a2` is another process with the bundle of `a`."""
        super().__init__(label, Stream(None, pb.NodeFrame))
        self.name, self.session = label.rstrip("0123456789"), 1 + secrets.randbelow(2**64 - 1)
        keys = stage.keys(self.name, "node")
        self.keyring = Keyring(keys.signer, keys.der)
        self.is_remote = True  # It is at the other relay, until it dials the subject.
        self.hello, self.silence = pb.Hello(), 0.0
        self.run = (
            RUN  # when it dialed. Views of that run may be on their way when the next begins.
        )
        self.view, self.marked = pb.View(), pb.View()
        self.report: dict[str, str] | None = None  # a step's fields. None keeps it from reporting
        self.serial, self.omissions = 0, Omissions()

    def link_to(self, name: str) -> int:
        links = {entry.name: entry.link for entry in self.view.neighbours}
        return require(links.get(name), None, f"{self.name} to have a link to {name}", self.view)


class RelayWatch(Script):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.task = Conformance(NodeInfo("", 0, 1, options=case.options))
        self.edges = [] if case.mesh else case.edges
        self.layout, self.plan = self.task.layout, self._make_plan()
        self.nodes: dict[str, Node] = {}
        self.peer, self.admin = (Party(n, Stream(None, pb.PeerFrame)) for n in ("peer", "admin"))
        self.membership = pb.Membership()  # as the other relay knows it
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
        if self.case.mesh:
            plan.training.algorithm = "beer-mesh"
            plan.training.ClearField("gamma")
        names = self.case.mesh or sorted({name for a, b, _ in self.edges for name in (a, b)})
        self.stage.enrol(plan, names, self.edges)
        return plan

    @property
    def parties(self) -> dict[str, Party]:
        return {**self.nodes, "peer": self.peer, "admin": self.admin}

    def new_node(self, label: str) -> Node:
        node = self.nodes[label] = Node(label, self.stage)
        self._wrapping_keys[node.session] = node.keyring.credentials.wrapping_key
        return node

    def circumstances(self) -> list[str]:
        return [f"recipe:   {show(recipe)}" for recipe in self._recipes.values()]

    def check(self) -> None:
        super().check()
        for label, party in self.parties.items():
            if party.stream.ended and not party.stream.may_end:
                seen = next(map(show, party.got("refusal")), "it ended")
                raise Failure(f"the stream of {label} to stay open", seen)

    def send_report(self, node: Node) -> None:
        """By default a member has a round and waits, and any other node is joining."""
        view = node.view
        if not view.epoch or node.report is None or node.name not in self.plan.nodes:
            return
        report = pb.Report(
            run=view.run,
            incarnation=view.incarnation,
            activity=pb.Report.ACTIVITY_WAITING if view.incarnation else pb.Report.ACTIVITY_JOINING,
            has_round=bool(view.incarnation),
            era=view.era,
            version=view.version,
            examples=10 * (1 + self.plan.nodes[:].index(node.name)),
            following=pb.Report.FOLLOWING_CAUGHT_UP,
        )
        fill(report, node.report)
        if node.is_remote:
            passed = pb.NodeReport(name=node.name, session=node.session, report=report)
            self.peer.stream.send(pb.PeerFrame(report=passed))
        elif not node.stream.may_end:  # gRPC may lose a Refusal to a write that fails.
            node.stream.send(pb.NodeFrame(report=report))

    def to_node(self, node: Node, stream: Stream, data: bytes) -> None:
        if stream is not node.stream:
            return
        with self.watching():
            frame, small = parse(pb.RelayFrame, data), node.hello.small_frames
            if frame.HasField("batch"):
                flat = not any(inner.HasField("batch") for inner in frame.batch.frames)
                allowed = node.hello.batches and not small and flat and stream.received > 1
                require(allowed, "S13", f"no such Batch for {node.label}", "one")
            for inner in frame.batch.frames or [frame]:
                self._node_frame(node, inner)
            rule, most = ("S15", _SMALL_FRAME_BYTES) if small else ("S14", _MAX_FRAME_BYTES)
            most += _BYTES_A_LINK * len(node.view.neighbours)
            require(len(data) <= most, rule, f"a frame of at most {most} bytes", len(data))

    def _node_frame(self, node: Node, frame: pb.RelayFrame) -> None:
        kind, trust = frame.WhichOneof("kind"), node.trust
        self._keep(node, frame, "welcome", "S2")
        if kind == "welcome":
            require(frame.welcome.version == VERSION, "V2", f"version {VERSION}", frame.welcome)
            node.silence = frame.welcome.silence_seconds
            require(node.silence > 0, "S4", "a silence above 0", frame.welcome)
        elif kind == "plan":
            rule = "U4" if trust.offer(frame.plan) < 0 else "U1"
            require(not trust.rejected, rule, "the admin's newest plan", trust.rejection)
        elif kind == "introduction":
            trust.introduce(frame.introduction)
            require(not trust.rejected, "U3", "what the plan bears out", trust.rejection)
        elif kind == "view":
            self._require_proven(frame.view, trust)
            self.take_view(node, frame.view)
        elif kind == "chunk":
            senders = (n.name for n in node.view.neighbours if [n.link] == frame.chunk.links[:1])
            self._chunk(node, next(senders, ""), frame.chunk, "R2")

    def _require_proven(self, view: pb.View, trust: Trust) -> None:
        due, seen = (trust.charter.run, trust.charter.revision), (view.run, view.revision)
        require(seen == due, "U1", f"a View of the last plan sent, {due}", seen)
        peers = trust.neighbours(view) or {}
        require(
            not trust.rejected, "U3", "a View whose neighbours were introduced", trust.rejection
        )
        for entry in view.neighbours:
            true = peers[entry.name].wrapping_key == self._wrapping_keys.get(entry.session)
            require(true, "U3", f"the present process of {entry.name}", "another")

    def to_peer(self, peer: Party, data: bytes) -> None:
        with self.watching():
            frame = parse(pb.PeerFrame, data)
            self._keep(peer, frame, "hello", "X1")
            if frame.HasField("hello"):
                require(VERSION in frame.hello.versions, "V2", f"version {VERSION}", frame.hello)
            elif frame.HasField("forward"):
                self._chunk(peer, frame.forward.sender, frame.forward.chunk, "X4")
            elif frame.HasField("membership"):
                self.membership = frame.membership
                for node in self.nodes.values():
                    if node.is_remote:
                        self.take_view(node, self.view_of(node))

    def to_admin(self, admin: Party, data: bytes) -> None:
        with self.watching():
            admin.frames.append(frame := parse(pb.RelayFrame, data))
            if frame.HasField("chunk"):
                self._chunk(admin, "", frame.chunk, "D4")

    def view_of(self, node: Node) -> pb.View:
        """The view that rule R1 makes of the membership."""
        return Directory(self.membership).view(node.name, node.session, self.plan)

    def take_view(self, node: Node, view: pb.View) -> None:
        old, node.view = node.view, view
        require(view.run in (node.run, self.plan.run), "R1", f"the run {self.plan.run}", view)
        require(view.epoch, "K1", "a nonzero epoch", view)
        if old.epoch == view.epoch and _standing(old) != _standing(view):
            require(view.version > old.version, "K1", f"a version above {old.version}", view)
        if view.HasField("recipe"):
            recipe = self._recipes.setdefault(view.run, view.recipe)
            same = _lasting(view.recipe) == _lasting(recipe)
            require(same, "K4", f"the same recipe, {show(recipe)}", view.recipe)
        if view.incarnation:
            require(view.HasField("recipe"), "R1", "a recipe for a member", view)
            holder = self._incarnations.setdefault((view.epoch, view.incarnation), node.session)
            require(holder == node.session, "K1", "an incarnation that no other has had", view)
        else:
            require(not view.neighbours and not view.seed, "R1", "no links for a non-member", view)
        if view.ended:
            require(not view.neighbours, "K16", "no links once the run has ended", view)
        elif view.incarnation and not view.recipe.mesh:
            self._era(node, old, view)
        for entry in view.neighbours:
            self._link(node, view, entry)
        if (old.epoch, old.incarnation) != (view.epoch, view.incarnation):
            self.send_report(node)

    def _era(self, node: Node, old: pb.View, view: pb.View) -> None:
        links = sorted((entry.link, entry.kin) for entry in view.neighbours)
        known = self._eras.setdefault((view.epoch, view.era, node.name), (view.incarnation, links))
        require(known == (view.incarnation, links), "K17", "a new era for other links", view)
        least = old.era if old.epoch == view.epoch else 1
        fresh = view.era >= least and view.era not in dict(links)
        require(fresh, "K17", f"an era from {least} on, which is no link's id", view)

    def _link(self, node: Node, view: pb.View, entry: pb.Neighbour) -> None:
        ends = sorted((node.name, entry.name))
        planned = next((weight for *pair, weight in self.edges if pair == ends), None)
        if planned:
            require(entry.weight == planned, "K5", f"the weight {planned}", entry)
        else:
            require(
                self.plan.bridge or self.case.mesh,
                "K5",
                f"no link between {ends[0]} and {ends[1]}",
                view,
            )
        facts = {
            "ends": ends,
            "weight": entry.weight,
            f"incarnation of {node.name}": view.incarnation,
        }
        known = self._links[view.epoch, entry.link]
        same = all(known.setdefault(key, value) == value for key, value in facts.items())
        require(entry.link and same, "K1", f"link {entry.link} to keep {show(known)}", facts)

    def _chunk(self, party: Party, sender: str, chunk: pb.Chunk, rule: str) -> None:
        queue = require(party.due[sender], None, f"no chunk for {party.label}", _brief(chunk))
        due = queue.popleft()
        chunk.links.sort()
        if isinstance(party, Node) and party.hello.small_frames and not chunk.HasField("grant"):
            due = _cut_like(due, chunk, queue)
        require(chunk == due, rule, f"for {party.label}, {_brief(due)}", _brief(chunk))

    def _keep(self, party: Party, frame: Any, greeting: str, rule: str) -> None:
        """Checks what holds on any stream, and keeps the frame for the steps."""
        stream, kind = party.stream, frame.WhichOneof("kind")
        in_place = kind == "refusal" or (kind == greeting) == (stream.received == 1)
        require(in_place, rule, f"a {greeting} first, and only then", frame)
        count = frame.heartbeat.received
        require(count <= stream.sent + 1, "S4", f"`received` of at most {stream.sent}", count)
        if kind == greeting:
            party.greeted, stream.beating = True, not stream.may_end
        if (part := frame.log.WhichOneof("kind")) in party.pieces:
            if (body := party.pieces[part].add(getattr(frame.log, part))) is not None:
                party.collected[part].append(body.tobytes())
        elif kind not in ("chunk", "forward"):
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
