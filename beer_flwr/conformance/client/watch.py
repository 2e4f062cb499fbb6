"""The rules that a client must keep at all times, checked on every frame of every case."""

import time
from abc import abstractmethod
from collections import defaultdict, deque
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.json_format import ParseDict

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.mirror import Mirror
from beer_flwr.conformance.client.neighbour import PlayedNeighbour
from beer_flwr.conformance.client.process import Process
from beer_flwr.conformance.client.recipes import INDEX, NAME, NODES, SEED, recipe_of
from beer_flwr.conformance.script import (
    RUN,
    VERSION,
    Script,
    Settings,
    parse,
    require,
    require_equal,
    show,
    valid,
)
from beer_flwr.conformance.streams import ScriptedStream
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

N = TypeVar("N", bound=PlayedNeighbour)

NAMES = ["a", "b", "c", NAME, "z", "Y"]  # As bytes Y is the first, and in any locale it is not.


class Call(ScriptedStream):
    """A stream that the subject has opened."""

    def __init__(self, context: Any) -> None:
        super().__init__(context, pb.RelayFrame)
        self.may_end = True  # until it is welcomed
        self.hello, self.report = pb.Hello(), pb.Report()  # the last
        self.beats: list[float] = []  # the times of its heartbeats
        self.answered = 0  # frames that it has read for certain, since it has answered the last
        self.introduced: set[int] = set()  # the sessions, under the present plan
        self.batch: pb.Batch | None = None  # While there is one, the frames go into it.
        self.suffix = b""  # goes behind each frame, and behind the message in it
        self._links: list[int] = []  # of its last chunk
        self._serial = 0

    def send(self, **kind: Any) -> None:
        frame = pb.RelayFrame(**kind)
        if self.batch is None:
            getattr(frame, *kind).MergeFromString(self.suffix)
            self.send_bytes(frame.SerializeToString() + self.suffix)
        else:
            self.batch.frames.append(frame)

    def fill_in(self, chunk: pb.Chunk) -> None:
        """Completes a chunk of the subject, as rule R9 has a relay do."""
        if not chunk.pull:
            self._links = chunk.links[:] = list(chunk.links) or self._links
        if not chunk.HasField("grant"):
            self._serial = chunk.serial = chunk.serial or self._serial + (not chunk.offset)


class ClientWatch(Script, Generic[N]):
    """The fleet around the subject, and the handlers of the frames that the subject sends.

    Each profile adds a mirror, neighbours of the type N, and the rules of its parcels.
    """

    mirror_type: type[Mirror]

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        task = Conformance(NodeInfo(NAME, INDEX, NODES, SEED, case.options))
        self.layout, self.recipe = task.layout, recipe_of(case, task.layout)
        exact = "reference-bits" in case.features
        self.mirror = self.mirror_type(task, decode_recipe(self.recipe), exact=exact)
        self.view = pb.View(run=RUN, epoch=5000, version=5000, revision=5, checkpoint_rounds=1000)
        self.plan = ParseDict(case.plan, pb.Plan(run=RUN, revision=self.view.revision))
        self.fleet.enrol(self.plan, NAMES, [])
        self.processes = {name: Process(name, self.fleet.keys(name, "node")) for name in NAMES}
        self.neighbours: dict[str, N] = {}
        self.readers: dict[int, Process] = {}  # where each link has led, open or closed
        self.forbidden: dict[int, str] = {}  # links of views that it must not follow, by this rule
        self.calls: deque[Call] = deque()  # those that no step has answered yet
        self.call = Call(None)  # Until the subject calls, frames go nowhere.
        self.own = Peer(b"", public_key(self.fleet.keys(NAME, "node").certificate))
        self.sessions = {0}  # that a new process must not have
        self.plain = False  # whether the subject has said that it cannot inflate
        self.exports: dict[int, bytes] = {}  # by their `pull`
        self.traffic: dict[str, list[Any]] = defaultdict(list)  # by the count in a Report
        self.forget_process()
        node = NodeSettings(
            index=INDEX, count=NODES, seed=SEED, use="conformance", options=case.options
        )
        self.fleet.write_bundle(NAME, "node", {"node": node.model_dump()} | case.manifest)

    def forget_process(self) -> None:
        """The next Hello will be that of a new process."""
        self._session = self._serial = 0
        self.secrets: dict[int, bytes] = {}  # that it has granted, by their numbers

    @property
    def parties(self) -> dict[str, N]:
        return self.neighbours

    def circumstances(self) -> list[str]:
        return [f"recipe:   {show(self.recipe)}"]

    def check(self) -> None:
        super().check()
        fine = not self.call.ended or self.call.may_end or self.may_exit
        require(fine, None, "the stream to stay open", "the client ended it")

    async def serve(self, context: Any) -> None:
        """Handles a call of Join."""
        holder = identify(context.auth_context()["x509_pem_cert"][0]).name
        self.watch(require_equal, holder, NAME, "T1", "the certificate of")
        call = Call(context)
        await call.run(partial(self.watch, self._receive, call))

    def _receive(self, call: Call, data: bytes) -> None:
        frame = parse(pb.NodeFrame, data)
        match call.keep(frame, "hello", "S1"):
            case "hello":
                self._on_hello(call, frame.hello)
            case _ if call is not self.call:
                pass
            case "heartbeat":
                call.beats.append(time.monotonic())
            case "goodbye":
                call.close()
            case "report":
                self._on_report(frame.report)
            case "chunk":
                self._on_chunk(frame.chunk)
            case "log":
                self._on_log(frame.log)

    def _on_hello(self, call: Call, hello: pb.Hello) -> None:
        require(VERSION in hello.versions, "V1", f"version {VERSION} among them", hello.versions)
        require_equal(hello.name, NAME, "S1", "the name")
        require_equal(hello.layout, encode_layout(self.layout), "M1", "the layout")
        if self._session:
            require_equal(hello.session, self._session, "S7", "the session")
        else:
            require(hello.session not in self.sessions, "S1", "a new session", hello.session)
        key = hello.credentials.wrapping_key
        require(
            len(key) == 32
            and is_signed(self.own.signer, Purpose.WRAPPING_KEY, key, hello.credentials.signature)
            and hello.credentials.certificate == self.fleet.keys(NAME, "node").der,
            "W1",
            "a signed wrapping key, and its certificate",
            hello.credentials,
        )
        same = key == self.own.wrapping_key
        require(same == bool(self._session), "W1", "one new wrapping key for each process", key)
        self._session, self.own.wrapping_key, call.hello = hello.session, key, hello
        self.sessions.add(hello.session)
        self.calls.append(call)

    def _on_report(self, report: pb.Report) -> None:
        self.call.report = report
        blameless = {n.link for n in self.neighbours.values() if not n.broken_rule}
        for complaint in report.complaints:
            excused = complaint.link in self.readers.keys() - blameless
            require(excused, None, "no complaint of this link", complaint)

    def _on_chunk(self, chunk: pb.Chunk) -> None:
        if chunk.pull:
            require(not chunk.links, "N13", "an export along no link", chunk.links)
        else:
            self.traffic["bytes_sent"].append(chunk)
        self.call.fill_in(chunk)
        require(chunk.pull or chunk.links, "L3", "links that a view has named", "none")
        for link in chunk.links:
            rule = self.forbidden.get(link, "L3")
            expected = "links of views that the newest plan allows"
            require(link in self.readers, rule, expected, f"a chunk along link {link}")
        if chunk.HasField("grant"):
            self._on_grant(chunk)
        else:
            self._on_piece(chunk)

    def _on_grant(self, chunk: pb.Chunk) -> None:
        wraps = len(chunk.grant.wraps) / WRAP_BYTES
        require(wraps <= 32, "Q2", "at most 32 wraps", wraps)
        for link in chunk.links:
            key = self.readers[link].accept(chunk.grant, self.own)
            same = self.secrets.setdefault(key.number, key.secret) == key.secret
            fresh = len(key.secret) == 16 and len({*self.secrets.values()}) == len(self.secrets)
            require(same and fresh, "Q3", "16 new random bytes for each key number", key.number)

    def _on_piece(self, chunk: pb.Chunk) -> None:
        if not chunk.offset:
            last, self._serial = self._serial, chunk.serial
            require(chunk.serial > last, "P2", f"a serial above {last}", chunk.serial)
        body = self.call.pieces["parcel"].add(chunk)
        receivers = [n for n in self.neighbours.values() if n.link in chunk.links]
        if body and chunk.pull:
            self.exports[chunk.pull] = body
        elif body and receivers:
            self._open(self.call.pieces["parcel"].first, body, receivers)

    def _open(self, first: pb.Chunk, body: bytes, receivers: list[N]) -> None:
        for n in receivers:
            granted = n.process.subject_key and n.process.subject_key.number == first.key
            require(granted, "Q4", f"a grant of key {first.key} before a parcel under it", "none")
        with valid("Q1", f"a parcel that opens with key {first.key}"):
            sealed = np.frombuffer(body, np.uint8).copy()
            parcel = read(decrypt(sealed, self.secrets[first.key], first.serial))
        header = parcel.header
        with valid("P3", "a parcel of a kind and of sizes that the run allows"):
            Sizes(self.layout, self.mirror.recipe).check(header)
        self.plain |= header.sync.plain
        for n in receivers:
            named = n.link in header.links or header.HasField("delta")
            require(named, "Q1", f"link {n.link} in the header", header)
            n.process.owes_grant |= header.sync.ask
            n.inbox[header.WhichOneof("kind") or ""].append(header)
        with valid(None, "a valid parcel"):
            self._on_parcel(parcel, receivers)

    @abstractmethod
    def _on_parcel(self, parcel: Parcel, receivers: list[N]) -> None:
        """Checks a parcel of the subject against the profile's rules."""

    def _on_log(self, frame: pb.LogFrame) -> None:
        """Checks a frame about the log, which only a profile of the mesh allows."""


def require_unchanged(earlier: Parcel, parcel: Parcel, rule: str) -> None:
    same = all(map(np.array_equal, earlier.parts, parcel.parts))
    require(same, rule, f"the same bytes when it sends {show(earlier.header)} again", "others")
