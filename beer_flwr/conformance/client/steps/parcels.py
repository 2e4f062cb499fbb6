"""Steps in which a neighbour sends a parcel, or waits for one, on a graph and on the mesh."""

import zlib
from dataclasses import replace
from typing import Literal

import numpy as np

from beer_flwr.conformance.client.mirror import frozen_part, marks
from beer_flwr.conformance.client.neighbour import golden
from beer_flwr.conformance.client.sealing import plaintext
from beer_flwr.conformance.client.sizes import NOT_FINITE, code_of
from beer_flwr.conformance.client.steps.stream import StreamSteps
from beer_flwr.conformance.client.watch import N
from beer_flwr.conformance.script import QUIET_SECONDS, describe, matches, show
from beer_flwr.core.compressors import Compressor, Payload
from beer_flwr.core.compressors.packing import deflate_start
from beer_flwr.core.layout import Vector
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import cut_small
from beer_flwr.wire.codec import NOTHING, digest, encode_vector
from beer_flwr.wire.parcels import Parcel

Kind = Literal["sync", "model", "snapshot", "delta", "mean", "replay", "probe"]
Packing = Literal["huffman", "fixed", "whole"]
_STRATEGIES = {
    "huffman": zlib.Z_HUFFMAN_ONLY,
    "fixed": zlib.Z_FIXED,
    "whole": zlib.Z_DEFAULT_STRATEGY,
}


class ParcelSteps(StreamSteps[N]):
    def do_sync(self, name: str, need: str = "none", ask: bool = False, holds: str = "") -> None:
        """`need` is `model`, `replay`, `snapshot` or a round. It `holds` the `x` and `frozen`."""
        neighbour = self.neighbours[name]
        sync, parts = pb.Sync(offer=neighbour.offer, ask=ask, plain=neighbour.plain), []
        if need in ("model", "replay"):
            neighbour.holds = set(holds.split(","))
            x = self._donated() + np.float32("x" not in neighbour.holds)
            frozen = self.mirror.frozen + np.float32("frozen" not in neighbour.holds)
            getattr(sync, need).trained = digest([x])
            parts = [np.frombuffer(marks(frozen), np.uint8)]
        elif need == "snapshot":
            sync.snapshot = True
        elif need != "none":
            sync.delta = int(need)
        neighbour.inbox.clear()
        self._post(neighbour, Parcel.of(pb.Header(sync=sync), *parts))

    def do_examples(self, name: str, count: float) -> None:
        """What it counts for in its next deltas."""
        self.neighbours[name].examples = count

    def do_plain(self, name: str) -> None:
        """Its Syncs will say that it cannot inflate."""
        self.neighbours[name].plain = True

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
        delta = neighbour.delta(neighbour.supplied, tracker=tracker)
        if checksum == "wrong":
            delta = replace(delta, checksum=(delta.checksum or 0) ^ 1)
            neighbour.broken_rule = "A19" if self.recipe.mesh else "L13"
        elif checksum == "none":
            delta = replace(delta, checksum=None)
        if packed and not self.plain:
            q_g = self._pack(delta.q_g, packed) if delta.q_g.size else NOTHING
            delta = replace(delta, q=self._pack(delta.q, packed), q_g=q_g)
        self._post(neighbour, delta.parcel())

    def do_repeat(self, name: str, round: int) -> None:
        """A delta that it has sent before, as a new parcel."""
        self._post(self.neighbours[name], self.neighbours[name].delta(round).parcel())

    def do_stray(
        self,
        name: str,
        kind: Literal["delta", "snapshot"],
        round: int,
        serial: int | None = None,
        link: int | None = None,
    ) -> None:
        """A well-formed parcel of other values, which the subject has to drop."""
        neighbour, mirror = self.neighbours[name], self.mirror
        parcel = neighbour.invent(round).parcel()
        if kind == "snapshot":
            parts = (encode_vector(neighbour.noise(v.size)) for v in (mirror.x, mirror.x, mirror.b))
            parcel = Parcel.of(pb.Header(snapshot=pb.Snapshot(round=round)), *parts)
        self._deliver(link or neighbour.link, *self._seal(neighbour, parcel, serial=serial))

    def do_forge(self, name: str, fault: str) -> None:
        """Its next delta, spoiled. Any fault not named here is an invalid golden vector."""
        neighbour = self.neighbours[name]
        assert neighbour.supplied is not None
        neighbour.supplied += 1
        delta = neighbour.invent(neighbour.supplied)
        match fault:
            case "long":
                delta = replace(delta, q=np.append(delta.q, np.uint8(0)))
            case "packed-short":
                delta = replace(delta, q=self._pack(delta.q[:-1], "huffman"))
            case "packed-long":
                delta = replace(delta, q=self._pack(np.append(delta.q, np.uint8(0)), "huffman"))
            case "packed-damaged":  # a block of the type that RFC 1951 reserves
                delta = replace(delta, q=np.full(delta.q.size - 1, 0xFF, np.uint8))
            case "nan-buffers":
                delta = replace(delta, b=delta.b * np.float32("nan"))
            case "negative-weight":
                delta = replace(delta, n=-1)
            case "infinite-size":
                delta = replace(delta, size=NOT_FINITE)
            case "short-length":
                delta = replace(delta, length=code_of(1))
            case "early" | "kind" | "header":
                pass
            case _:
                delta = replace(delta, q=golden(self.recipe.compressor, valid=False)[fault])
        neighbour.broken_rule = "G6" if fault == "short-length" else "L14"
        parcel = delta.parcel()
        if fault == "kind":
            parcel.header.ClearField("delta")
        text = plaintext(parcel, neighbour.link) + b"\xff\0\1" * (fault == "header")
        self._grant_if_owed(neighbour)
        self._deliver(neighbour.link, *neighbour.process.seal(text, self.sealed_era))

    def do_cut(self, name: str, pieces: int) -> None:
        """Prepares its next delta as a new parcel of this many chunks."""
        neighbour = self.neighbours[name]
        assert neighbour.supplied is not None
        parcel = neighbour.delta(neighbour.supplied + 1).parcel()
        neighbour.pieces = self._seal(neighbour, parcel, pieces=pieces)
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

    async def do_probe(self) -> None:
        """The answers to these Syncs show that the subject has read all before them."""
        for name, neighbour in self.neighbours.items():
            if not neighbour.broken_rule:
                self.do_sync(name, ask=True)
                frames = self._stream.sent
                await self.do_expect(name, "sync")
                self._stream.answered = frames

    async def do_hold(self) -> None:
        """Gives the subject time to take a step that it must not take."""
        await self.do_probe()
        await self.do_wait()

    async def do_wait(self) -> None:
        await self.within(QUIET_SECONDS)

    def _donated(self) -> Vector:
        """The trained values that the subject would give a joiner."""
        return self.mirror.x

    def _model_parcel(self, round_: int, x: Vector, b: Vector, frozen: Vector) -> Parcel:
        """What the subject holds already is left out."""
        trained = NOTHING if x is self.mirror.x else encode_vector(x)
        differing = NOTHING if frozen is self.mirror.frozen else frozen_part(frozen)
        header = pb.Header(model=pb.Model(round=round_))
        return Parcel.of(header, trained, encode_vector(b), differing, NOTHING)

    async def _await_delta(self, round_: int) -> None:
        await self.until(
            lambda: round_ in self.published,
            f"delta {round_}",
            lambda: f"no delta. Its last report: {show(self._stream.report)}",
        )

    def _supply(self, round_: int) -> None:
        for name, neighbour in self.neighbours.items():
            if neighbour.supplied is not None and neighbour.supplied < round_:
                self.do_delta(name)

    def _pack(self, payload: Payload, how: Packing) -> Payload:
        compressor = self.mirror.codec
        assert isinstance(compressor, Compressor)
        length = payload.size if how == "whole" else compressor.scale_bytes
        packed = deflate_start(payload, length, _STRATEGIES[how])
        assert packed.size < compressor.size, "the case needs a larger model"
        return packed

    def _post(self, neighbour: N, parcel: Parcel) -> None:
        neighbour.last_chunks = self._seal(neighbour, parcel)
        self._deliver(neighbour.link, *neighbour.last_chunks)

    def _seal(
        self, neighbour: N, parcel: Parcel, *, serial: int | None = None, pieces: int | None = None
    ) -> list[pb.Chunk]:
        """On the mesh, a bare offer is sealed as a broadcast."""
        self._grant_if_owed(neighbour)
        sync, era = parcel.header.sync, self.sealed_era
        to_all = era and sync.HasField("offer") and not (sync.ask or sync.WhichOneof("need"))
        text = plaintext(parcel, era if to_all else neighbour.link)
        return neighbour.process.seal(text, era, serial=serial, pieces=pieces)

    def _grant_if_owed(self, neighbour: N) -> None:
        if neighbour.process.owes_grant:
            neighbour.process.owes_grant = False
            grant = neighbour.process.grant(self.wrapping_key, self.plan.revision)
            self._deliver(neighbour.link, pb.Chunk(grant=grant))

    def _deliver(self, link: int, *chunks: pb.Chunk) -> None:
        small = self._stream.hello and self._stream.hello.small_frames
        for chunk in chunks:
            chunk.links[:] = [link]
            for piece in cut_small(chunk) if small and chunk.data else [chunk]:
                self.delivered.add(piece)
                self._send(pb.RelayFrame(chunk=piece))


def _describe(header: pb.Header) -> dict[str, object]:
    if not header.HasField("sync"):
        return describe(getattr(header, header.WhichOneof("kind") or ""))
    sync = header.sync
    need = sync.WhichOneof("need") or "none"
    return {
        "offer": sync.offer.round if sync.HasField("offer") else "none",
        "need": sync.delta if need == "delta" else need,
        "joining": sync.offer.joining,
        "ask": sync.ask,
    }
