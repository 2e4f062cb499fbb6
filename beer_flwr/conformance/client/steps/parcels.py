"""Steps in which a neighbour sends a parcel, or waits for one."""

import zlib
from copy import copy
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.neighbour import Neighbour, golden
from beer_flwr.conformance.client.steps.stream import StreamSteps
from beer_flwr.conformance.script import QUIET_SECONDS, Settings, describe, matches, show
from beer_flwr.conformance.streams import cut
from beer_flwr.core.compressors import Payload
from beer_flwr.core.compressors.packing import deflate_start
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, digest, encode_vector
from beer_flwr.wire.parcels import Parcel, encode_delta

Kind = Literal["sync", "model", "snapshot", "delta"]
Packing = Literal["huffman", "fixed", "whole"]
_STRATEGIES = {
    "huffman": zlib.Z_HUFFMAN_ONLY,
    "fixed": zlib.Z_FIXED,
    "whole": zlib.Z_DEFAULT_STRATEGY,
}


class ParcelSteps(StreamSteps):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self._serials = count(2)  # 1 is kept for a stale one

    def do_offer(
        self, name: str, round: int | None = None, same: bool = False, need: str = "none"
    ) -> None:
        """By default of the subject's round. With `same`, of the subject's h too."""
        neighbour, mirror = self.neighbours[name], self.mirror
        if same:
            h = mirror.publics[mirror.round].h if mirror.publics else mirror.x
            neighbour.first = replace(neighbour.first, h=h)
        round_ = mirror.round if round is None else round
        neighbour.offer = pb.Offer(round=round_, digest=digest([neighbour.first.h]))
        if round_ > mirror.last_round:
            neighbour.broken_rule = "L14"
        self.do_sync(name, need)

    def do_sync(
        self, name: str, need: str = "none", ask: bool = False, holds: bool = False
    ) -> None:
        """`need` is `model`, `snapshot` or a round. `holds`: the model that it needs."""
        neighbour, mirror = self.neighbours[name], self.mirror
        sync = pb.Sync(offer=neighbour.offer, ask=ask)
        if need == "model":
            own = [mirror.publics[mirror.round].h, mirror.frozen]
            trained, frozen = (digest([vector + np.float32(not holds)]) for vector in own)
            neighbour.held = pb.Holdings(trained=trained, frozen=frozen)
            sync.model.CopyFrom(neighbour.held)
        elif need == "snapshot":
            sync.snapshot = True
        elif need != "none":
            sync.delta = int(need)
        neighbour.inbox.clear()
        self._post(neighbour, Parcel.of(pb.Header(sync=sync)))

    def do_model(self, name: str, fault: Literal["", "unasked", "digest"] = "") -> None:
        """What the joiner holds already is left out."""
        neighbour, mirror = self.neighbours[name], self.mirror
        assert neighbour.offer
        own, frozen = neighbour.first, neighbour.noise(mirror.frozen.size)
        h = encode_vector(own.h + np.float32(1) if fault == "digest" else own.h)
        h = NOTHING if own.h is mirror.x else h
        header = pb.Header(model=pb.Model(round=neighbour.offer.round))
        self._post(neighbour, Parcel.of(header, h, encode_vector(own.b), encode_vector(frozen)))
        if fault == "digest":
            neighbour.broken_rule = "J5"
        elif not fault:
            mirror.hold(neighbour.offer.round, own.h, known=True)
            mirror.b, mirror.frozen = own.b, frozen
            mirror.take_round()

    def do_snapshot(
        self, name: str, bare: bool = False, fault: Literal["", "no-h", "nan"] = ""
    ) -> None:
        """A `bare` one leaves out h and g."""
        neighbour = self.neighbours[name]
        assert neighbour.start is not None
        own = neighbour.first
        if bare:
            own = replace(own, g=np.zeros_like(own.g))
        h = NOTHING if bare or fault == "no-h" else encode_vector(own.h)
        g = NOTHING if bare else encode_vector(own.g * np.float32("nan" if fault == "nan" else 1))
        header = pb.Header(snapshot=pb.Snapshot(round=neighbour.start))
        self._post(neighbour, Parcel.of(header, h, g, encode_vector(own.b)))
        neighbour.publics[neighbour.start], neighbour.supplied = own, neighbour.start
        neighbour.broken_rule = "L14" if fault else None

    def do_golden(self, name: str) -> None:
        """From now on its payloads are the golden vectors of the recipe's compressor."""
        self.neighbours[name].use_golden()

    def do_delta(
        self,
        name: str,
        tracker: bool = True,
        checksum: Literal["right", "wrong", "none"] = "right",
        packed: Packing | None = None,
    ) -> None:
        """Its next one."""
        neighbour = self.neighbours[name]
        assert neighbour.supplied is not None
        neighbour.supplied += 1
        parcel = neighbour.delta(neighbour.supplied, tracker=tracker)
        header = copy(parcel.header)
        if checksum == "wrong":
            header.delta.checksum ^= 1
            neighbour.broken_rule = "L13"
        elif checksum == "none":
            header.delta.ClearField("checksum")
        *payloads, buffers = parcel.parts
        if packed:
            payloads = [self._pack(payload, packed) for payload in payloads]
        self._post(neighbour, Parcel.of(header, *payloads, buffers))

    def do_repeat(self, name: str, round: int) -> None:
        """A delta that it has sent before, as a new parcel."""
        self._post(self.neighbours[name], self.neighbours[name].delta(round))

    def do_stray(
        self,
        name: str,
        kind: Literal["delta", "snapshot"],
        round: int,
        serial: int | None = None,
        link: int | None = None,
    ) -> None:
        """A well-formed parcel of other values, which the subject has to drop."""
        neighbour = self.neighbours[name]
        parcel = encode_delta(neighbour.invent(round))
        if kind == "snapshot":
            own = neighbour.first
            parts = (encode_vector(neighbour.noise(v.size)) for v in (own.h, own.g, own.b))
            parcel = Parcel.of(pb.Header(snapshot=pb.Snapshot(round=round)), *parts)
        for chunk in parcel.chunks(serial or next(self._serials)):
            self._deliver(link or neighbour.link, chunk)

    def do_forge(self, name: str, fault: str) -> None:
        """Its next delta, spoiled. Any fault not named here is an invalid golden vector."""
        neighbour = self.neighbours[name]
        assert neighbour.supplied is not None
        neighbour.supplied += 1
        delta, excess = neighbour.invent(neighbour.supplied), b""
        match fault:
            case "long":
                delta = replace(delta, q_h=np.append(delta.q_h, np.uint8(0)))
            case "packed-short":
                delta = replace(delta, q_h=self._pack(delta.q_h[:-1], "huffman"))
            case "packed-long":
                delta = replace(delta, q_h=self._pack(np.append(delta.q_h, np.uint8(0)), "huffman"))
            case "packed-damaged":  # a block of the type that RFC 1951 reserves
                delta = replace(delta, q_h=np.full(delta.q_h.size - 1, 0xFF, np.uint8))
            case "overlong":
                excess = b"\0"
            case "nan-buffers":
                delta = replace(delta, buffers=delta.buffers * np.float32("nan"))
            case "early":
                pass
            case _:
                delta = replace(delta, q_h=golden(self.recipe.compressor, valid=False)[fault])
        neighbour.broken_rule = "L14"
        [chunk] = encode_delta(delta).chunks(next(self._serials))
        chunk.data += excess
        self._deliver(neighbour.link, chunk)

    def do_cut(self, name: str, pieces: int) -> None:
        """Prepares its next delta as a new parcel of this many chunks."""
        neighbour = self.neighbours[name]
        assert neighbour.supplied is not None
        parcel = neighbour.delta(neighbour.supplied + 1)
        neighbour.pieces = cut(parcel, next(self._serials), pieces)
        neighbour.due_pieces.clear()
        neighbour.due_pieces.extend(range(pieces))

    def do_piece(self, name: str, *indices: int) -> None:
        neighbour = self.neighbours[name]
        assert neighbour.supplied is not None
        for index in indices:
            self._deliver(neighbour.link, neighbour.pieces[index])
            if neighbour.due_pieces and neighbour.due_pieces[0] == index:
                neighbour.due_pieces.popleft()
                neighbour.supplied += not neighbour.due_pieces

    async def do_expect(self, name: str, kind: Kind, **wanted: str) -> None:
        """A parcel that has come since this neighbour's last Sync. Earlier ones of its kind go."""
        inbox = self.neighbours[name].inbox

        def seen() -> list[dict[str, object]]:
            return [_describe(p.header) for p in inbox if p.header.HasField(kind)]

        await self.until(
            lambda: any(matches(fields, wanted) for fields in seen()),
            f"a {kind.title()} for {name} {show(wanted)}".strip(),
            lambda: "; ".join(map(show, seen())) or f"no {kind.title()}",
        )
        for parcel in [p for p in inbox if p.header.HasField(kind)]:
            inbox[:] = [other for other in inbox if other is not parcel]
            if matches(_describe(parcel.header), wanted):
                return

    async def do_hold(self) -> None:
        """Gives the subject time to take a round that it must not take."""
        for name, neighbour in self.neighbours.items():
            if not neighbour.broken_rule:  # an answer shows that it has read all before it
                self.do_sync(name, ask=True)
                await self.do_expect(name, "sync")
        await self.do_wait()

    async def do_wait(self) -> None:
        await self.within(QUIET_SECONDS)

    def _pack(self, payload: Payload, how: Packing) -> Payload:
        compressor = self.mirror.compressor(1)
        length = payload.size if how == "whole" else compressor.scale_bytes
        packed = deflate_start(payload, length, _STRATEGIES[how])
        assert packed.size < compressor.size, "the case needs a larger model"
        return packed

    def _post(self, neighbour: Neighbour, parcel: Parcel) -> None:
        for chunk in parcel.chunks(next(self._serials)):
            self._deliver(neighbour.link, chunk)

    def _deliver(self, link: int, chunk: pb.Chunk) -> None:
        chunk.links[:] = [link]
        self._send(pb.RelayFrame(chunk=chunk))


def _describe(header: pb.Header) -> dict[str, object]:
    if not header.HasField("sync"):
        return describe(getattr(header, header.WhichOneof("kind") or ""))
    sync = header.sync
    need = sync.WhichOneof("need") or "none"
    return {
        "offer": sync.offer.round if sync.HasField("offer") else "none",
        "need": sync.delta if need == "delta" else need,
        "ask": sync.ask,
    }
