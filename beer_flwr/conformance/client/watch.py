"""The rules that a client must keep at all times, checked on every frame of every case."""

import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.json_format import ParseDict

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.mirror import Mirror
from beer_flwr.conformance.client.neighbour import Neighbour
from beer_flwr.conformance.client.process import Process
from beer_flwr.conformance.client.recipes import INDEX, NAME, NODES, SEED, recipe_of
from beer_flwr.conformance.script import (
    RUN,
    VERSION,
    Failure,
    Script,
    Settings,
    parse,
    require,
    show,
    valid,
)
from beer_flwr.conformance.streams import Omissions, Pieces, Stream
from beer_flwr.core.compressors import Payload
from beer_flwr.fleet.bundle import NodeSettings
from beer_flwr.fleet.certificates import identify, public_key
from beer_flwr.protocol.keyring import WRAP_BYTES, Peer
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe, encode_layout
from beer_flwr.wire.parcels import Parcel, Sizes
from beer_flwr.wire.seal import decrypt, read
from beer_flwr.wire.signatures import Purpose, is_signed

N = TypeVar("N", bound=Neighbour)

NAMES = ["a", "b", "c", NAME, "z", "Y"]  # As bytes Y is the first, and in any locale it is not.


class Call(Stream):
    """A stream that the subject has opened."""

    def __init__(self, context: Any) -> None:
        super().__init__(context, pb.RelayFrame)
        self.may_end = True  # until it is welcomed
        self.hello = pb.Hello()
        self.reports: list[pb.Report] = []
        self.beats: list[float] = []
        self.acknowledged = 0
        self.answered = 0  # frames that it has read for certain, since it has answered the last
        self.frames: dict[str, Any] = {}  # the last of each kind
        self.introduced: set[int] = set()  # the sessions, under the present plan
        self.omissions, self.pieces = Omissions(), Pieces()

    @property
    def report(self) -> pb.Report:
        return self.reports[-1] if self.reports else pb.Report()


class ClientWatch(Script, Generic[N]):
    """Each profile adds a mirror, neighbours, and the rules of its parcels."""

    mirror_type: type[Mirror]

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        task = Conformance(NodeInfo(NAME, INDEX, NODES, SEED, case.options))
        self.layout, self.recipe = task.layout, recipe_of(case, task.layout)
        exact = "reference-bits" in case.features
        self.mirror = self.mirror_type(task, decode_recipe(self.recipe), exact=exact)
        self.view = pb.View(run=RUN, epoch=5000, version=5000, revision=5, checkpoint_rounds=1000)
        self.plan = pb.Plan(run=RUN, revision=self.view.revision)
        self.stage.enrol(ParseDict(case.plan, self.plan), NAMES, [])
        self.processes = {name: Process(self.stage.keys(name, "node")) for name in NAMES}
        self.own = Peer(b"", public_key(self.stage.keys(NAME, "node").certificate))
        self.sessions = [0]  # The last one is that of the running process, if it has called.
        self.plain = False  # whether the subject has said that it cannot inflate
        self.secrets: dict[int, bytes] = {}  # that it has granted, by their numbers
        self.readers: dict[int, Process] = {}  # where each link has led, open or closed
        self.forbidden: dict[int, str] = {}  # links of views that it must not follow, by this rule
        self.calls: deque[Call] = deque()  # those that no step has answered yet
        self.call = Call(None)  # Until the subject calls, frames go nowhere.
        self.neighbours: dict[str, N] = {}
        self.exports: dict[int, Payload] = {}
        self.published: dict[int, Parcel] = {}  # its deltas, by round
        self.traffic: dict[str, list[pb.Chunk | pb.LogFrame]] = {
            "bytes_sent": [],
            "bytes_received": [],
        }
        self._serial = 0
        node = NodeSettings(
            index=INDEX, count=NODES, seed=SEED, use="conformance", options=case.options
        )
        self.stage.write_bundle(NAME, "node", {"node": node.model_dump()} | case.manifest)

    def circumstances(self) -> list[str]:
        return [f"recipe:   {show(self.recipe)}"]

    def check(self) -> None:
        super().check()
        if self.call.ended and not (self.call.may_end or self.may_exit):
            raise Failure("the stream to stay open", "the client ended it")

    def forget_process(self) -> None:
        self.sessions.append(0)
        self._serial, self.secrets = 0, {}

    async def serve(self, context: Any) -> None:
        call = Call(context)
        holder = identify(context.auth_context()["x509_pem_cert"][0]).name
        with self.watching():
            require(holder == NAME, "T1", "the bundle's certificate", f"that of {holder}")
        await call.run(partial(self._receive, call))

    def _receive(self, call: Call, data: bytes) -> None:
        with self.watching():
            frame = parse(pb.NodeFrame, data)
            kind, first = frame.WhichOneof("kind") or "", call.received == 1
            require((kind == "hello") == first, "S1", "a Hello first, and only then", frame)
            if first:
                self._on_hello(call, frame.hello)
            elif kind and call is self.call:
                call.frames[kind] = getattr(frame, kind)
                getattr(self, f"_on_{kind}", bool)(call.frames[kind])

    def _on_hello(self, call: Call, hello: pb.Hello) -> None:
        layout, credentials, running = (
            encode_layout(self.layout),
            hello.credentials,
            self.sessions[-1],
        )
        require(VERSION in hello.versions, "V1", f"version {VERSION} among them", hello.versions)
        require(hello.name == NAME, "S1", f"the name {NAME}", repr(hello.name))
        require(hello.layout == layout, "M1", show(layout), hello.layout)
        if running:
            require(hello.session == running, "S7", f"the session {running}", hello.session)
        else:
            require(hello.session not in self.sessions, "S1", "a new session", hello.session)
        key = credentials.wrapping_key
        require(
            len(key) == 32
            and is_signed(self.own.signer, Purpose.WRAPPING_KEY, key, credentials.signature)
            and credentials.certificate == self.stage.keys(NAME, "node").der,
            "W1",
            "a signed wrapping key, and its certificate",
            credentials,
        )
        same = key == self.own.wrapping_key
        require(same == bool(running), "W1", "one new wrapping key for each process", key)
        self.sessions.append(hello.session)
        self.own.wrapping_key, call.hello = key, hello
        self.calls.append(call)

    def _on_heartbeat(self, heartbeat: pb.Heartbeat) -> None:
        call, count = self.call, heartbeat.received
        expected = f"`received` from {call.acknowledged} to {call.sent}"
        require(call.acknowledged <= count <= call.sent, "S4", expected, count)
        call.acknowledged = count
        call.beats.append(time.monotonic())

    def _on_goodbye(self, _: pb.Goodbye) -> None:
        self.call.close()

    def _on_report(self, report: pb.Report) -> None:
        self.call.reports.append(report)
        excused = self.readers.keys() - {
            n.link for n in self.neighbours.values() if not n.broken_rule
        }
        for complaint in report.complaints:
            require(complaint.link in excused, None, "no complaint of this link", complaint)

    def _on_chunk(self, chunk: pb.Chunk) -> None:
        if chunk.pull:
            require(not chunk.links, "N13", "an export along no link", chunk.links)
        else:
            self.traffic["bytes_sent"].append(chunk)
        self.call.omissions.fill_in(chunk)
        links = set(chunk.links)
        for link in self.forbidden.keys() & links:
            expected = "nothing along a link that the newest plan does not allow"
            raise Failure(expected, f"a chunk along link {link}", self.forbidden[link])
        named = chunk.pull or (links and links <= self.readers.keys())
        require(named, "L3", "links that a view has named", chunk.links)
        if chunk.HasField("grant"):
            self._on_grant(chunk.grant, links)
            return
        if not chunk.offset:
            require(
                chunk.serial > self._serial, "P2", f"a serial above {self._serial}", chunk.serial
            )
            self._serial = chunk.serial
        body = self.call.pieces.add(chunk)
        receivers = [n for n in self.neighbours.values() if n.link in links]
        if body is not None and chunk.pull:
            self.exports[chunk.pull] = body
        elif body is not None and receivers:
            self._open(self.call.pieces.first, body, receivers)

    def _on_grant(self, grant: pb.Grant, links: set[int]) -> None:
        wraps = len(grant.wraps) / WRAP_BYTES
        require(wraps <= 32, "Q2", "at most 32 wraps", wraps)
        for link in links:
            secret = self.readers[link].accept(grant, self.own).secret
            same = self.secrets.setdefault(grant.key, secret) == secret
            fresh = len(secret) == 16 and len({*self.secrets.values()}) == len(self.secrets)
            require(same and fresh, "Q3", "16 new random bytes for each key number", grant.key)

    def _open(self, first: pb.Chunk, body: Payload, receivers: list[N]) -> None:
        for n in receivers:
            key = n.process.subject_key
            granted = key and key.number == first.key
            require(granted, "Q4", f"a grant of key {first.key} before a parcel under it", "none")
        with valid("Q1", f"a parcel that opens with key {first.key}"):
            parcel = read(decrypt(body, self.secrets[first.key], first.serial))
        header = parcel.header
        with valid("P3", "a parcel of a kind and of sizes that the run allows"):
            Sizes(self.layout, self.mirror.recipe).check(header)
        self.plain |= header.sync.plain
        for n in receivers:
            named = n.link in header.links or header.HasField("delta")
            require(named, "Q1", f"link {n.link} in the header", header)
            n.process.owes_grant |= header.sync.ask
        with valid(None, "a valid parcel"):
            self._judge(parcel, receivers)
        for n in receivers:
            n.inbox.append(parcel)

    def _judge(self, parcel: Parcel, receivers: list[N]) -> None:
        """Checks a parcel of the subject against the profile's rules."""
        raise NotImplementedError

    def _require_free_to_step(self, seen: str) -> None:
        require(not self.view.paused, "N4", "no delta during a pause", seen)
        for n in self.neighbours.values():
            require(
                not n.broken_rule, n.broken_rule, f"a complaint of {n.name}, and no delta", seen
            )


def require_unchanged(earlier: Parcel, parcel: Parcel, rule: str) -> None:
    same = all(map(np.array_equal, earlier.parts, parcel.parts))
    require(same, rule, f"the same bytes when it sends {show(earlier.header)} again", "others")
