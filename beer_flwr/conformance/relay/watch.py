"""The rules that a relay must keep at all times, checked on every frame of every case."""

import secrets
from collections import defaultdict, deque
from copy import copy
from pathlib import Path

from google.protobuf.json_format import ParseDict

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.fleet import CaseFleet
from beer_flwr.conformance.script import (
    RUN,
    VERSION,
    Failure,
    Fields,
    Party,
    Script,
    Settings,
    describe,
    fill,
    parse,
    require,
    require_equal,
    show,
)
from beer_flwr.conformance.streams import ScriptedStream
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.protocol.relay.directory import Directory
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import whole_size

# These are pinned, so that no change of a default changes a case.
_PLAN = {
    "revision": 5,
    "run": RUN,
    "training": {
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
    },
    "gap": 0.2,
    "lmax": 0.9,
    "grace_seconds": 600,
    "stall_seconds": 600,
    "min_nodes": 2,
    "checkpoint_rounds": 10,
}
_MAX_FRAME_BYTES, _SMALL_FRAME_BYTES, _BYTES_A_LINK = 64 << 10, 8 << 10, 128


class StreamParty(Party):
    """A node, the other relay or the admin, with its present stream to the subject."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.stream = ScriptedStream(None, pb.PeerFrame)  # Until it dials, none runs.
        self.due: dict[str, deque[pb.Chunk]] = defaultdict(deque)  # its chunks, by their sender


class PlayedNode(StreamParty):
    """A node's process. The label `a2` is that of another process with the bundle of `a`."""

    trust: Trust  # what the relay has proven on the present stream

    def __init__(self, label: str, fleet: CaseFleet) -> None:
        super().__init__(label)
        self.name, self.session = label.rstrip("0123456789"), 1 + secrets.randbelow(2**64 - 1)
        keys = fleet.keys(self.name, "node")
        self.keyring = Keyring(keys.signer, keys.der)
        self.is_remote = True  # It is at the other relay, until it dials the subject.
        self.hello, self.silence = pb.Hello(), 0.0
        self.run = RUN  # when it dialed. Views of that run may come after the next has begun.
        self.view, self.marked = pb.View(), pb.View()
        self.report: Fields | None = None  # None keeps it from reporting.
        self.serial = 0

    def link_to(self, other: "PlayedNode") -> int:
        link = {entry.name: entry.link for entry in self.view.neighbours}.get(other.name)
        return require(link, None, f"{self.name} to have a link to {other.name}", self.view)

    def describe_view(self) -> Fields:
        """What a step may ask of its view. `same` and `new` compare it with the marked one."""
        view, marked = self.view, self.marked
        links, old_links = ({entry.link for entry in each.neighbours} for each in (view, marked))
        return describe(view) | {
            "member": bool(view.incarnation),
            "neighbours": ",".join(sorted(entry.name for entry in view.neighbours)) or "none",
            "paused": bool(view.paused),
            "leads": view.HasField("leading"),
            "snapshot": bool(view.leading.snapshot),
            "fades": bool(view.leading.fade_until),
            "epoch": "same" if view.epoch == marked.epoch else "new",
            "era": "same" if view.era == marked.era else "new",
            "incarnation": "same" if view.incarnation == marked.incarnation else "new",
            "links": "same" if links <= old_links else "new",
        }


class RelayWatch(Script):
    """The fleet around the subject, and the handlers of the frames that the subject sends it."""

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.task = Conformance(NodeInfo("", 0, 1, options=case.options))
        self.edges = [] if case.mesh else case.edges
        self.layout, self.plan = self.task.layout, self._make_plan()
        self.nodes: dict[str, PlayedNode] = {}
        self.peer, self.admin = StreamParty("peer"), StreamParty("admin")
        self.membership = pb.Membership()  # as the other relay knows it
        self.recipes: dict[str, pb.Recipe] = {}  # the first of each run
        self._wrapping_keys: dict[int, bytes] = {}  # by session
        self._facts: dict[tuple[int, str], object] = {}  # by epoch and name. None may change.
        self.fleet.write_bundle(case.subject, "relay", case.manifest, self.plan)

    def _make_plan(self) -> pb.Plan:
        plan = ParseDict(self.case.plan, ParseDict(_PLAN, pb.Plan()))
        for key in self.case.unset:
            plan.training.ClearField(key)  # type: ignore[arg-type]
        if self.case.mesh:
            plan.training.algorithm = "beer-mesh"
            plan.training.ClearField("gamma")
        names = self.case.mesh or sorted({name for a, b, _ in self.edges for name in (a, b)})
        self.fleet.enrol(plan, names, self.edges)
        return plan

    @property
    def parties(self) -> dict[str, StreamParty]:
        return {**self.nodes, "peer": self.peer, "admin": self.admin}

    def new_node(self, label: str) -> PlayedNode:
        node = self.nodes[label] = PlayedNode(label, self.fleet)
        self._wrapping_keys[node.session] = node.keyring.credentials.wrapping_key
        return node

    def circumstances(self) -> list[str]:
        return [f"recipe:   {show(recipe)}" for recipe in self.recipes.values()]

    def check(self) -> None:
        super().check()
        for label, party in self.parties.items():
            if party.stream.ended and not party.stream.may_end:
                seen = next(map(show, party.stream.frames["refusal"]), "it ended")
                raise Failure(f"the stream of {label} to stay open", seen)

    def send_report(self, node: PlayedNode) -> None:
        """Reports for a node. By default a member has a round and waits, and any other joins."""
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
            self.peer.stream.send(
                report=pb.NodeReport(name=node.name, session=node.session, report=report)
            )
        elif not node.stream.may_end:  # gRPC may lose a Refusal to a write that fails.
            node.stream.send(report=report)

    # Frames

    def to_node(self, node: PlayedNode, stream: ScriptedStream, data: bytes) -> None:
        if stream is not node.stream:
            return
        frame, small = parse(pb.RelayFrame, data), node.hello.small_frames
        if frame.HasField("batch"):
            flat = not any(inner.HasField("batch") for inner in frame.batch.frames)
            allowed = node.hello.batches and not small and flat and stream.received > 1
            require(allowed, "S13", f"no such Batch for {node.label}", "one")
        for inner in frame.batch.frames or [frame]:
            self._on_node_frame(node, inner)
        rule, most = ("S15", _SMALL_FRAME_BYTES) if small else ("S14", _MAX_FRAME_BYTES)
        most += _BYTES_A_LINK * len(node.view.neighbours)
        require(len(data) <= most, rule, f"a frame of at most {most} bytes", len(data))

    def _on_node_frame(self, node: PlayedNode, frame: pb.RelayFrame) -> None:
        trust = node.trust
        match node.stream.keep(frame, "welcome", "S2"):
            case "welcome":
                require_equal(frame.welcome.version, VERSION, "V2", "version")
                node.silence = frame.welcome.silence_seconds
                require(node.silence > 0, "S4", "a silence above 0", frame.welcome)
                node.stream.beating = not node.stream.may_end
            case "plan":
                rule = "U4" if trust.offer(frame.plan) < 0 else "U1"
                require(not trust.rejected, rule, "the admin's newest plan", trust.rejection)
            case "introduction":
                trust.introduce(frame.introduction)
                require(not trust.rejected, "U3", "what the plan bears out", trust.rejection)
            case "view":
                self._require_proven(frame.view, trust)
                self.take_view(node, frame.view)
            case "chunk":
                senders = (n.name for n in node.view.neighbours if n.link in frame.chunk.links[:1])
                _on_chunk(node, next(senders, ""), frame.chunk, "R2")
            case "log":
                _on_log(node.stream, frame.log)

    def to_peer(self, stream: ScriptedStream, data: bytes) -> None:
        if stream is not self.peer.stream:
            return
        frame = parse(pb.PeerFrame, data)
        match stream.keep(frame, "hello", "X1"):
            case "hello":
                require(VERSION in frame.hello.versions, "V2", f"version {VERSION}", frame.hello)
                stream.beating = not stream.may_end
            case "forward":
                _on_chunk(self.peer, frame.forward.sender, frame.forward.chunk, "X4")
            case "log":
                _on_log(stream, frame.log)
            case "membership":
                self.take_membership(frame.membership)

    def to_admin(self, admin: StreamParty, data: bytes) -> None:
        frame = parse(pb.RelayFrame, data)
        if frame.HasField("chunk"):
            _on_chunk(admin, "", frame.chunk, "D4")
        elif frame.HasField("refusal"):
            admin.stream.frames["refusal"].append(frame.refusal)

    # Views

    def view_of(self, node: PlayedNode) -> pb.View:
        """The view that rule R1 makes of the membership."""
        return Directory(self.membership).view(node.name, node.session, self.plan)

    def take_membership(self, membership: pb.Membership) -> None:
        """Serves the nodes at the other relay from the subject's membership."""
        self.membership = membership
        for node in self.nodes.values():
            if node.is_remote:
                self.take_view(node, self.view_of(node))

    def take_view(self, node: PlayedNode, view: pb.View) -> None:
        """Checks a node's new view against the plan and all earlier views, and follows it."""
        old, node.view = node.view, view
        require(view.run in (node.run, self.plan.run), "R1", f"the run {self.plan.run}", view)
        require(view.epoch, "K1", "a nonzero epoch", view)
        if old.epoch == view.epoch and _standing(old) != _standing(view):
            require(view.version > old.version, "K1", f"a version above {old.version}", view)
        if view.HasField("recipe"):
            first = self.recipes.setdefault(view.run, view.recipe)
            require_equal(_lasting(view.recipe), _lasting(first), "K4", "the same recipe,")
        if view.incarnation:
            require(view.HasField("recipe"), "R1", "a recipe for a member", view)
            self._require_fixed(view, f"session of incarnation {view.incarnation}", node.session)
        else:
            require(not view.neighbours and not view.seed, "R1", "no links for a non-member", view)
        if view.ended:
            require(not view.neighbours, "K16", "no links once the run has ended", view)
        elif view.incarnation and not view.recipe.mesh:
            self._check_era(node, old, view)
        for entry in view.neighbours:
            self._check_link(node, view, entry)
        if (old.epoch, old.incarnation) != (view.epoch, view.incarnation):
            self.send_report(node)

    def _require_proven(self, view: pb.View, trust: Trust) -> None:
        due = trust.charter.run, trust.charter.revision
        require_equal((view.run, view.revision), due, "U1", "a View of the last plan sent,")
        peers = trust.neighbours(view) or {}
        require(not trust.rejected, "U3", "a View of introduced neighbours", trust.rejection)
        for entry in view.neighbours:
            true = peers[entry.name].wrapping_key == self._wrapping_keys.get(entry.session)
            require(true, "U3", f"the present process of {entry.name}", "another")

    def _check_era(self, node: PlayedNode, old: pb.View, view: pb.View) -> None:
        links = sorted((entry.link, entry.kin) for entry in view.neighbours)
        what = f"incarnation and links of {node.name} in era {view.era}"
        self._require_fixed(view, what, (view.incarnation, links), "K17")
        least = old.era if old.epoch == view.epoch else 1
        fresh = view.era >= least and view.era not in dict(links)
        require(fresh, "K17", f"an era from {least} on, which is no link's id", view)

    def _check_link(self, node: PlayedNode, view: pb.View, entry: pb.Neighbour) -> None:
        ends, link = sorted((node.name, entry.name)), entry.link
        if planned := next((weight for *pair, weight in self.edges if pair == ends), None):
            require_equal(entry.weight, planned, "K5", "the weight")
        else:
            require(self.plan.bridge or self.case.mesh, "K5", f"no link between {ends}", view)
        require(link, "K1", "a nonzero id for each link", view)
        self._require_fixed(view, f"ends and weight of link {link}", (ends, entry.weight))
        self._require_fixed(view, f"incarnation of {node.name} on link {link}", view.incarnation)

    def _require_fixed(self, view: pb.View, what: str, seen: object, rule: str = "K1") -> None:
        """All the views of one epoch must agree on this."""
        first = self._facts.setdefault((view.epoch, what), seen)
        require_equal(seen, first, rule, f"the {what} to stay")


def _on_chunk(party: StreamParty, sender: str, chunk: pb.Chunk, rule: str) -> None:
    """The chunk must be the next one that is due from this sender."""
    if not (queue := party.due[sender]):
        raise Failure(f"no chunk for {party.label}", _brief(chunk))
    due, length = queue.popleft(), len(chunk.data)
    chunk.links.sort()
    if isinstance(party, PlayedNode) and party.hello.small_frames and 0 < length < len(due.data):
        # The relay may cut it anywhere. The rest is then the next one due.
        rest = pb.Chunk(links=due.links, serial=due.serial, offset=due.offset + length)
        due.size = 0 if due.offset else whole_size(due)
        due.data, rest.data = due.data[:length], due.data[length:]
        queue.appendleft(rest)
    if chunk != due:
        raise Failure(f"for {party.label}, {_brief(due)}", _brief(chunk), rule)


def _on_log(stream: ScriptedStream, frame: pb.LogFrame) -> None:
    """Files a frame of the log under its own kind, and an entry or a snapshot once it is whole."""
    kind = frame.WhichOneof("kind") or ""
    if kind not in ("entry", "snapshot"):
        stream.frames[kind].append(frame.tip if kind == "tip" else frame)
    elif body := stream.pieces[kind].add(getattr(frame, kind)):
        stream.frames[kind].append(body)


def _lasting(recipe: pb.Recipe) -> pb.Recipe:
    """The recipe without what a plan may change within a run."""
    recipe = copy(recipe)
    recipe.ClearField("rounds")
    recipe.ClearField("phases")
    return recipe


def _standing(view: pb.View) -> object:
    """What cannot change in a view without a higher version."""
    return view.incarnation, sorted(entry.link for entry in view.neighbours), view.ended


def _brief(chunk: pb.Chunk) -> str:
    head = copy(chunk)
    head.ClearField("data")
    return f"{show(head)} and {len(chunk.data)} bytes {show(chunk.data[:8])}"
