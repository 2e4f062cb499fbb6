"""The rules that a client must keep at all times, checked on every frame of every case."""

import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.mirror import INDEX, Mirror, Pull, require_close
from beer_flwr.conformance.client.neighbour import Neighbour
from beer_flwr.conformance.script import RUN, Failure, Script, Settings, parse, require, show
from beer_flwr.conformance.streams import Stream
from beer_flwr.errors import PayloadError
from beer_flwr.fleet.bundle import NodeSettings
from beer_flwr.fleet.certificates import identify
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe, digest, encode_layout
from beer_flwr.wire.parcels import CHUNK_BYTES, Assembly, Parcel, Sizes

NAME = "subject"

# Pinned, so that no change of a default changes a case. `none` shows each value of the step.
_RECIPE = {
    "tracking": True,
    "compressor": "none",
    "closing_compressor": "none",
    "rounds": 40,
    "consensus_rounds": 3,
    "gamma": 0.6,
    "lr": 0.1,
    "momentum": 0.7,
    "damping": 0,
    "local_steps": 1,
    "seed": 7,
}
_MAX_EXPORT_BYTES = 1 << 24


class Call(Stream):
    """A stream that the subject has opened."""

    def __init__(self, context: Any) -> None:
        super().__init__(context, pb.RelayFrame)
        self.may_end = True  # until it is welcomed
        self.hello: pb.Hello | None = None
        self.report: pb.Report | None = None
        self.beats: list[float] = []
        self.acknowledged = 0
        self.goodbye = False
        self.assembly: Assembly | None = None
        self.offset = 0


class ClientWatch(Script):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.recipe = json_format.ParseDict(_RECIPE | case.recipe, pb.Recipe())
        self.task = Conformance(NodeInfo(NAME, INDEX, 4, self.recipe.seed, case.options))
        self.mirror = Mirror(self.task, self.recipe, exact="reference-bits" in case.features)
        self.view = pb.View(run=RUN, epoch=5000, version=5000, checkpoint_rounds=1000)
        self.calls: deque[Call] = deque()  # those that no step has answered yet
        self.call: Call | None = None
        self.neighbours: dict[str, Neighbour] = {}
        self.closed_links: set[int] = set()
        self.exports: dict[int, Parcel] = {}
        self.session: int | None = None
        self.past_sessions = {0}
        self.published: dict[int, Parcel] = {}
        self._serial = 0
        node = NodeSettings(
            index=INDEX, count=4, seed=self.recipe.seed, use="conformance", options=case.options
        )
        self.stage.write_bundle(NAME, "node", {"node": node.model_dump()} | case.manifest)

    def check(self) -> None:
        super().check()
        if self.call and self.call.ended and not (self.call.may_end or self.may_exit):
            raise Failure("the stream to stay open", "the client ended it")

    def forget_process(self) -> None:
        self.past_sessions.add(self.session or 0)
        self.session, self._serial = None, 0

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
            elif kind == "goodbye":
                call.goodbye = True
                call.close()

    def _hello(self, call: Call, hello: pb.Hello) -> None:
        require(1 in hello.versions, "V1", "version 1 among the versions", list(hello.versions))
        require(hello.name == NAME, "S1", f"the name {NAME}", repr(hello.name))
        layout = encode_layout(self.task.layout)
        require(hello.layout == layout, "M1", show(layout), hello.layout)
        fresh = hello.session not in self.past_sessions
        require(fresh, "S1", "a nonzero session that no earlier process had", hello.session)
        self.session = self.session or hello.session
        require(hello.session == self.session, "S7", f"the session {self.session}", hello.session)
        call.hello = hello
        self.calls.append(call)

    def _report(self, call: Call, report: pb.Report) -> None:
        call.report = report
        excused = self.closed_links | {n.link for n in self.neighbours.values() if n.broken_rule}
        for complaint in report.complaints:
            require(complaint.link in excused, None, "no complaint of this link", complaint)

    def _chunk(self, call: Call, chunk: pb.Chunk) -> None:
        size = len(chunk.data)
        require(size <= CHUNK_BYTES, "P1", f"a chunk of at most {CHUNK_BYTES} bytes", size)
        if chunk.HasField("header"):
            require(
                chunk.serial > self._serial, "P2", f"a serial above {self._serial}", chunk.serial
            )
            self._serial = chunk.serial
            self._check_sizes(chunk)
            call.assembly, call.offset = Assembly(chunk), 0
        else:
            require(size and call.assembly, "P1", "a header, or more of a parcel", chunk)
        assert call.assembly
        place = {"serial": call.assembly.serial, "offset": call.offset}
        seen = {"serial": chunk.serial, "offset": chunk.offset}
        require(seen == place, "P1", f"a chunk with {show(place)}", seen)
        call.offset += size
        try:
            whole = call.assembly.add(chunk)
        except PayloadError as error:
            raise Failure("a body as long as its sizes", str(error), "P1") from None
        if whole:
            parcel, call.assembly = call.assembly.parcel, None
            if chunk.pull:
                self.exports[chunk.pull] = parcel
            else:
                self._parcel(parcel, list(chunk.links))

    def _check_sizes(self, chunk: pb.Chunk) -> None:
        header = chunk.header
        if chunk.pull:
            export = header.HasField("export") and len(header.sizes) == 1 and not chunk.links
            export = export and header.sizes[0] < _MAX_EXPORT_BYTES
            require(export, "N13", "an Export of one part, along no link", header)
            return
        try:
            Sizes(self.task.layout, decode_recipe(self.recipe)).check(header)
        except PayloadError as error:
            raise Failure("the sizes of section 9", str(error), "P3") from None

    def _parcel(self, parcel: Parcel, links: list[int]) -> None:
        known = {n.link for n in self.neighbours.values()} | self.closed_links
        require(links and known.issuperset(links), "L3", "links that a view has named", links)
        receivers = [n for n in self.neighbours.values() if n.link in links]
        kind = parcel.header.WhichOneof("kind")
        if kind == "delta" and receivers:
            self._delta(parcel, receivers)
        for neighbour in receivers:
            if kind == "sync":
                self._sync(neighbour, parcel.header.sync)
            elif kind == "snapshot":
                self._snapshot(neighbour, parcel)
            elif kind == "model":
                self._model(neighbour, parcel)
            neighbour.inbox.append(parcel)

    def _sync(self, neighbour: Neighbour, sync: pb.Sync) -> None:
        mirror = self.mirror
        if neighbour.subject_offer is not None:
            same = sync.HasField("offer") and sync.offer == neighbour.subject_offer
            require(same, "L2", f"its offer {show(neighbour.subject_offer)}", sync)
        elif sync.HasField("offer"):
            require(mirror.publics, "J1", "no offer from a node without a round", sync)
            offer = neighbour.subject_offer = sync.offer
            require(
                offer.round == mirror.round, "L1", f"an offer of round {mirror.round}", offer.round
            )
            if mirror.known or len(mirror.publics) > 1:
                due = digest([mirror.publics[mirror.round].h])
                rule = "A2" if len(mirror.publics) > 1 else "L1"  # its payloads have moved h
                require(
                    offer.digest == due, rule, f"the digest of its h, {show(due)}", offer.digest
                )
        if sync.HasField("model") and mirror.known and not mirror.publics:
            held = {"trained": digest([mirror.x]), "frozen": digest([mirror.frozen])}
            seen = {"trained": sync.model.trained, "frozen": sync.model.frozen}
            require(seen == held, "J1", f"the digests {show(held)}", seen)

    def _snapshot(self, neighbour: Neighbour, parcel: Parcel) -> None:
        mirror, round_ = self.mirror, parcel.header.snapshot.round
        due = round_ == neighbour.start and round_ in mirror.publics
        require(due, "L6", f"a snapshot at the link's start, {neighbour.start}", f"round {round_}")
        h, g, buffers = (part.view("<f4") for part in parcel.parts)
        same = neighbour.offer == neighbour.subject_offer
        require(h.size or same, "L7", "a snapshot with h, since the offers differ", "no h")
        if h.size and not mirror.known and len(mirror.publics) == 1:
            # It has seeded with a model that the mirror knows only to within rounding.
            require_close(h, mirror.x, "N3", "the h that it seeds with")
            mirror.hold(round_, h, known=True)
            mirror.take_round()
        own = mirror.publics[round_]
        require(g.size or not own.g.any(), "L7", "a snapshot with g, which is not zero", "no g")
        for name, seen, expected in (("h", h, own.h), ("g", g, own.g), ("buffers", buffers, own.b)):
            if seen.size:
                self._require_bits(seen, expected, "A2", f"the {name} of the snapshot")

    def _model(self, neighbour: Neighbour, parcel: Parcel) -> None:
        mirror, round_ = self.mirror, parcel.header.model.round
        offer = neighbour.subject_offer
        require(offer and offer.round == round_, "J2", "a Model of its offer's round", round_)
        own, held = mirror.publics[round_], neighbour.held
        h, buffers, frozen = (part.view("<f4") for part in parcel.parts)
        self._require_bits(buffers, own.b, "J2", "the buffers of the Model")
        if h.size or held.trained != digest([own.h]):
            self._require_bits(h, own.h, "J2", "the h of the Model")
        if frozen.size or held.frozen != digest([mirror.frozen]):
            self._require_bits(frozen, mirror.frozen, "J2", "the frozen values of the Model")

    def _delta(self, parcel: Parcel, receivers: list[Neighbour]) -> None:
        mirror, round_ = self.mirror, parcel.header.delta.round
        counting = [n for _, n in sorted(self.neighbours.items()) if n.counts_in(round_)]
        seen = f"delta {round_} for {sorted(n.name for n in receivers)}"
        require(mirror.publics, "N2", "no delta from a node without a round", seen)
        if earlier := self.published.get(round_):
            same = all(map(np.array_equal, earlier.parts, parcel.parts))
            require(same, "L11", f"delta {round_} again, unchanged", "other bytes")
            require(set(receivers) <= set(counting), "L11", "only links that count in it", seen)
            return
        require(round_ == mirror.round + 1, None, f"delta {mirror.round + 1} next", seen)
        require(not self.view.paused, "N4", "no delta during a pause", seen)
        for n in self.neighbours.values():
            require(
                not n.broken_rule, n.broken_rule, f"a complaint of {n.name}, and no delta", seen
            )
            require(n.start is not None, "L5", f"no delta before the offer of {n.name}", seen)
        for n in counting:
            heard = n.supplied is not None and n.supplied >= round_ - 1
            require(heard, "L8", f"no delta before round {round_ - 1} of {n.name}", seen)
        expected = f"one parcel for {[n.name for n in counting]}"
        require(set(receivers) == set(counting), "L10", expected, seen)
        pulls = [Pull(n.link, n.entry.weight, n.publics[round_ - 1]) for n in counting]
        mirror.follow(parcel, pulls)
        self.published[round_] = parcel

    def _require_bits(self, seen: Any, expected: Any, rule: str, what: str) -> None:
        require(seen.size == expected.size, rule, f"{expected.size} values in {what}", seen.size)
        for i in np.flatnonzero(seen.view("<u4") != expected.view("<u4"))[:1]:
            raise Failure(f"{expected[i]:.9g} at index {i} of {what}", f"{seen[i]:.9g}", rule)
