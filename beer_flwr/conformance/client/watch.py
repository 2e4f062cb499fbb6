"""The rules that a client must keep at all times, checked on every frame of every case."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.mirror import (
    INDEX,
    Mirror,
    frozen_part,
    marks,
    require_bits,
    require_bytes,
)
from beer_flwr.conformance.client.neighbour import Neighbour
from beer_flwr.conformance.client.recipes import NODES, SEED, recipe_of
from beer_flwr.conformance.client.sealing import Process, read, require_signed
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
from beer_flwr.core.layout import Vector
from beer_flwr.errors import PayloadError
from beer_flwr.fleet.bundle import NodeSettings
from beer_flwr.fleet.certificates import identify, public_key
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES, whole_size
from beer_flwr.wire.codec import decode_recipe, digest, encode_layout
from beer_flwr.wire.parcels import Parcel, Sizes
from beer_flwr.wire.signatures import Purpose, is_signed

N = TypeVar("N", bound=Neighbour)

NAME = "subject"

NAMES = ["a", "b", "c", NAME, "z", "Y"]  # As bytes Y is the first, and in any locale it is not.

_MAX_PARCEL_BYTES = 1 << 24


class Call(Stream):
    """A stream that the subject has opened."""

    def __init__(self, context: Any) -> None:
        super().__init__(context, pb.RelayFrame)
        self.may_end = True  # until it is welcomed
        self.hello: pb.Hello | None = None
        self.report: pb.Report | None = None
        self.reports = 0
        self.beats: list[float] = []
        self.acknowledged = 0
        self.answered = 0  # frames that it has read for certain, since it has answered the last
        self.goodbye = False
        self.plan: pb.SignedPlan | None = None  # that it has handed back
        self.introduced: set[int] = set()  # the sessions, under the present plan
        self.omissions = Omissions()
        self.first: pb.Chunk | None = None  # of an unfinished parcel
        self.body = bytearray()


class Traffic:
    """The chunks of links that went one way."""

    def __init__(self) -> None:
        self.data = self.frames = 0

    def add(self, chunk: pb.Chunk) -> None:
        self.data += len(chunk.data)
        self.frames += chunk.ByteSize() + 8


class ClientWatch(Script, Generic[N]):
    """The graph and the mesh each add a mirror, neighbours, and the rules of their parcels."""

    mirror_type: type[Mirror]
    neighbour_type: type[N]

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.task = Conformance(NodeInfo(NAME, INDEX, NODES, SEED, case.options))
        self.recipe = recipe_of(case, self.task.layout)
        exact = "reference-bits" in case.features
        self.mirror = self.mirror_type(self.task, self.recipe, exact=exact)
        self.view = pb.View(run=RUN, epoch=5000, version=5000, checkpoint_rounds=1000)
        self.view.revision = 5
        self.plan = pb.Plan(run=RUN, revision=self.view.revision)
        self.stage.enrol(self.plan, NAMES, [(a, b, 0.1) for a, b in combinations(NAMES, 2)])
        self.processes = {name: Process(self.stage.keys(name, "node")) for name in NAMES}
        self.signer = public_key(self.stage.keys(NAME, "node").certificate)
        self.plain = False  # whether the subject has said that it cannot inflate
        self.wrapping_key = b""  # of the subject's process
        self.secrets: dict[int, bytes] = {}  # that it has granted, by their numbers
        self.readers: dict[int, list[Process]] = {}  # where each link or era has led
        self.forbidden: dict[int, str] = {}  # links of views that it must not follow, by this rule
        self.calls: deque[Call] = deque()  # those that no step has answered yet
        self.call: Call | None = None
        self.neighbours: dict[str, N] = {}
        self.closed_links: set[int] = set()
        self.exports: dict[int, bytes] = {}
        self.session: int | None = None
        self.past_sessions = {0}
        self.published: dict[int, Parcel] = {}
        self.sent, self.delivered = Traffic(), Traffic()
        self._serial = 0
        node = NodeSettings(
            index=INDEX, count=NODES, seed=SEED, use="conformance", options=case.options
        )
        self.stage.write_bundle(NAME, "node", {"node": node.model_dump()} | case.manifest)

    def circumstances(self) -> list[str]:
        return [f"recipe:   {show(self.recipe)}"]

    def check(self) -> None:
        super().check()
        if self.call and self.call.ended and not (self.call.may_end or self.may_exit):
            raise Failure("the stream to stay open", "the client ended it")

    def forget_process(self) -> None:
        self.past_sessions.add(self.session or 0)
        self.session, self._serial, self.secrets = None, 0, {}

    @property
    def sealed_era(self) -> int:
        return self.view.era * self.recipe.mesh

    async def serve(self, context: Any) -> None:
        call = Call(context)
        holder = identify(context.auth_context()["x509_pem_cert"][0]).name
        with self.watching():
            require(holder == NAME, "T1", "the bundle's certificate", f"that of {holder}")
        await call.run(partial(self._receive, call))

    def _receive(self, call: Call, data: bytes) -> None:
        with self.watching():
            frame = parse(pb.NodeFrame, data)
            kind = frame.WhichOneof("kind")
            first = call.received == 1
            require((kind == "hello") == first, "S1", "a Hello first, and only then", frame)
            if first:
                self._hello(call, frame.hello)
            elif call is not self.call:
                return
            elif kind == "heartbeat":
                count = frame.heartbeat.received
                expected = f"`received` from {call.acknowledged} to {call.sent}"
                require(call.acknowledged <= count <= call.sent, "S4", expected, count)
                call.acknowledged = count
                call.beats.append(time.monotonic())
            elif kind == "report":
                self._report(call, frame.report)
            elif kind == "chunk":
                self._chunk(call, frame.chunk)
            elif kind == "plan":
                call.plan = frame.plan
            elif kind == "goodbye":
                call.goodbye = True
                call.close()

    def _hello(self, call: Call, hello: pb.Hello) -> None:
        versions = list(hello.versions)
        require(VERSION in versions, "V1", f"version {VERSION} among the versions", versions)
        require(hello.name == NAME, "S1", f"the name {NAME}", repr(hello.name))
        layout = encode_layout(self.task.layout)
        require(hello.layout == layout, "M1", show(layout), hello.layout)
        fresh = hello.session not in self.past_sessions
        require(fresh, "S1", "a nonzero session that no earlier process had", hello.session)
        same = self.session in (None, hello.session)
        require(same, "S7", f"the session {self.session}", hello.session)
        self._credentials(hello.credentials)
        self.session, call.hello = hello.session, hello
        self.calls.append(call)

    def _credentials(self, credentials: pb.Credentials) -> None:
        key, certificate = credentials.wrapping_key, self.stage.keys(NAME, "node").der
        signed = is_signed(self.signer, Purpose.WRAPPING_KEY, key, credentials.signature)
        right = len(key) == 32 and signed and credentials.certificate == certificate
        require(right, "W1", "a signed wrapping key, and its certificate", credentials)
        lasts = (key == self.wrapping_key) == (self.session is not None)
        require(lasts, "W1", "one new wrapping key for each process", key)
        self.wrapping_key = key

    def _report(self, call: Call, report: pb.Report) -> None:
        call.report, call.reports = report, call.reports + 1
        require(not report.overdue, "N16", "nobody overdue while the pace is 0", report)
        excused = self.closed_links | {n.link for n in self.neighbours.values() if n.broken_rule}
        for complaint in report.complaints:
            require(complaint.link in excused, None, "no complaint of this link", complaint)

    def _chunk(self, call: Call, chunk: pb.Chunk) -> None:
        if not chunk.pull:
            self.sent.add(chunk)
        require(not (chunk.pull and chunk.links), "N13", "an export along no link", chunk.links)
        call.omissions.fill_in(chunk)
        for link in self.forbidden.keys() & set(chunk.links):
            expected = "nothing along a link that the newest plan does not allow"
            raise Failure(expected, f"a chunk along link {link}", self.forbidden[link])
        if chunk.HasField("grant"):
            self._grant(chunk.grant, list(chunk.links))
        elif first := self._assemble(call, chunk):
            if chunk.pull:
                self.exports[chunk.pull] = bytes(call.body)
            elif receivers := self._addressed(list(chunk.links)):
                self._parcel(first, bytes(call.body), receivers)

    def _assemble(self, call: Call, chunk: pb.Chunk) -> pb.Chunk | None:
        """The first chunk of the parcel, once `call.body` is all of it."""
        size = len(chunk.data)
        require(0 < size <= CHUNK_BYTES, "P1", f"a chunk of 1 to {CHUNK_BYTES} bytes", size)
        if not chunk.offset:
            expected = f"a serial above {self._serial}"
            require(chunk.serial > self._serial, "P2", expected, chunk.serial)
            require(chunk.size < _MAX_PARCEL_BYTES, "P3", "a size that fits the model", chunk.size)
            self._serial, call.first, call.body = chunk.serial, chunk, bytearray()
        require(call.first, "P1", "a first chunk", f"the offset {chunk.offset}")
        assert call.first
        place = {"serial": call.first.serial, "offset": len(call.body)}
        seen = {"serial": chunk.serial, "offset": chunk.offset}
        require(seen == place, "P1", f"a chunk with {show(place)}", seen)
        call.body += chunk.data
        whole = whole_size(call.first)
        require(len(call.body) <= whole, "P1", f"a parcel of {whole} bytes", len(call.body))
        if len(call.body) < whole:
            return None
        first, call.first = call.first, None
        return first

    def _grant(self, grant: pb.Grant, links: list[int]) -> None:
        self._addressed(links)
        most = 256 if self.recipe.mesh else 32
        require(len(grant.wraps) <= 68 * most, "Q2", f"at most {most} wraps", len(grant.wraps))
        require_signed(grant, self.wrapping_key, self.signer)
        for process in (each for link in links for each in self.readers.get(link, [])):
            process.accept(grant, self.wrapping_key)
            assert process.subject_key
            secret = process.subject_key[1]
            same = self.secrets.setdefault(grant.key, secret) == secret
            fresh = len(secret) == 16 and len({*self.secrets.values()}) == len(self.secrets)
            require(same and fresh, "Q3", "16 new random bytes for each key number", grant.key)

    def _addressed(self, links: list[int]) -> list[N]:
        known = {n.link for n in self.neighbours.values()} | self.closed_links
        require(links and known.issuperset(links), "L3", "links that a view has named", links)
        return [n for n in self.neighbours.values() if n.link in links]

    def _parcel(self, first: pb.Chunk, body: bytes, receivers: list[N]) -> None:
        texts = {n.process.open(first, body, self.sealed_era) for n in receivers}
        parcel = read(texts.pop())
        header = parcel.header
        try:
            Sizes(self.task.layout, decode_recipe(self.recipe)).check(header)
        except PayloadError as error:
            raise Failure("the sizes of rule P3", str(error), "P3") from None
        for n in () if header.HasField("delta") else receivers:
            named = {n.link, self.sealed_era or n.link} & {*header.links}
            require(named, "Q1", f"link {n.link} in the header", header)
            n.process.owes_grant |= header.sync.ask
            self.plain |= header.sync.plain
        self._judge(parcel, receivers)
        for neighbour in receivers:
            neighbour.inbox.append(parcel)

    def _judge(self, parcel: Parcel, receivers: list[N]) -> None:
        raise NotImplementedError

    def _is_repeat(self, parcel: Parcel, rule: str) -> bool:
        """Whether this delta has been published before. It must then be the same."""
        round_ = parcel.header.delta.round
        if earlier := self.published.get(round_):
            same = all(map(np.array_equal, earlier.parts, parcel.parts))
            require(same, rule, f"delta {round_} again, unchanged", "other bytes")
        return bool(earlier)

    def _require_unpacked(self, parcel: Parcel, sizes: Sequence[int], receivers: list[N]) -> None:
        """`sizes` are the full ones of its payloads."""
        if any(n.plain for n in receivers):
            for part, size in zip(parcel.parts, sizes, strict=False):
                require(part.size in (0, size), "P9", f"a payload of {size} bytes", part.size)

    def _require_free_to_step(self, seen: str) -> None:
        require(not self.view.paused, "N4", "no delta during a pause", seen)
        for n in self.neighbours.values():
            expected = f"a complaint of {n.name}, and no delta"
            require(not n.broken_rule, n.broken_rule, expected, seen)

    def _require_holdings(self, request: Parcel, rule: str) -> None:
        sync, mirror = request.header.sync, self.mirror
        due = {"trained": digest([mirror.x]), "marks": marks(mirror.frozen)}
        seen = {
            "trained": sync.model.trained or sync.replay.trained,
            "marks": request.parts[0].tobytes(),
        }
        require(seen == due, rule, f"the holdings {show(due)}", seen)

    def _require_model(self, to: N, parcel: Parcel, x: Vector, b: Vector, rule: str) -> None:
        trained, buffers, frozen, _ = parcel.parts
        require_bits(buffers.view("<f4"), b, rule, "the buffers of the Model")
        if trained.size or "x" not in to.holds:
            require_bits(trained.view("<f4"), x, rule, "the trained values of the Model")
        if frozen.size or "frozen" not in to.holds:
            due = frozen_part(self.mirror.frozen)
            require_bytes(frozen, due, "P8", "the frozen values of the Model")
