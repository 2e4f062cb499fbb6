"""The steps of the client cases. None waits unless it has to, and the watch checks the rest."""

import socket
import time
from copy import copy
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.impostor import first_words
from beer_flwr.conformance.client.mirror import require_close
from beer_flwr.conformance.client.neighbour import Neighbour, golden
from beer_flwr.conformance.client.watch import Call, ClientWatch
from beer_flwr.conformance.script import (
    QUIET_SECONDS,
    Failure,
    Settings,
    describe,
    matches,
    refusal,
    require,
    show,
)
from beer_flwr.conformance.streams import UNKNOWN_FIELD, UNKNOWN_FRAME, cut, listen
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, digest, encode_vector
from beer_flwr.wire.parcels import Parcel, encode_delta

Kind = Literal["sync", "model", "snapshot", "delta"]

_SILENCE = 10.0


class ClientScript(ClientWatch):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self._listening = False
        self._first_refused = 0.0
        self._silence = _SILENCE
        self._serials = count(2)  # 1 is kept for a stale one
        self._suffix = b""

    # The process and its stream

    async def do_listen(self, relay: int = 0) -> None:
        own = self.stage.relays[relay]
        keys, authority = self.stage.keys(own.name, "relay"), self.stage.authority.certificate
        server = await listen(own.address, keys, authority, "Join", self.serve)
        self.cleanup.push_async_callback(server.stop, None)
        self._listening = True

    async def do_expect_call(self) -> None:
        """Starts the command if it is not running, and takes up its next stream."""
        if not self._listening:
            await self.do_listen()
        if not self.subject.started:
            await self.launch(lambda: self.calls, "a call of Join, with a Hello")
        await self.until(lambda: self.calls, "a new call of Join", allow=self._silence)
        if self.call:
            self.call.close()
        self.call = self.calls.popleft()
        for neighbour in self.neighbours.values():
            neighbour.inbox.clear()

    async def do_accept(self, silence: float = _SILENCE) -> None:
        """A Welcome and the present view. Then it waits for a report."""
        await self.do_expect_call()
        self._silence = silence
        self._send(pb.RelayFrame(welcome=pb.Welcome(version=1, silence_seconds=silence)))
        self._stream.beating, self._stream.may_end = True, False
        self._send(pb.RelayFrame(view=self.view))
        await self.do_expect_report(run=self.view.run)

    def do_refuse(self, code: str) -> None:
        self._first_refused = self._first_refused or time.monotonic()
        self._send(pb.RelayFrame(refusal=refusal(code)))
        self._stream.close()

    async def do_refuse_until_exit(self, code: str) -> None:
        self.may_exit = True
        self.do_refuse(code)

        def gone() -> bool:
            while self.calls:
                self.call = self.calls.popleft()
                self.do_refuse(code)
            return self.subject.status is not None

        patience = 1.5 * self._silence
        await self.until(gone, "the command to exit", lambda: "it keeps trying", allow=patience)
        seconds = time.monotonic() - self._first_refused
        require(seconds >= patience, None, f"tries for {patience:g} s", f"{seconds:.1f} s")

    def do_hang_up(self) -> None:
        self._stream.close()

    def do_fall_silent(self) -> None:
        self._stream.beating, self._stream.may_end = False, True

    def do_power_cut(self) -> None:
        self._stream.close()
        self.call = None
        self.subject.kill()
        self.forget_process()
        self._drop_round()
        self.view.incarnation, self.view.seed = 0, False
        self.mirror.hold(0, self.mirror.models[0], known=True)

    def do_terminate(self) -> None:
        self.may_exit = True
        self.subject.terminate()

    async def do_expect_goodbye(self) -> None:
        await self.until(lambda: self._stream.goodbye, "a Goodbye")

    async def do_expect_heartbeats(self, number: int) -> None:
        call = self._stream
        await self.until(
            lambda: len(call.beats) >= number and call.acknowledged >= 2,
            f"{number} heartbeats that count the frames read",
            lambda: f"{len(call.beats)}, the last with received={call.acknowledged}",
            allow=self._silence,
        )
        gap = max(later - earlier for earlier, later in pairwise(call.beats))
        expected = f"a heartbeat every {self._silence / 4:g} s"
        require(gap < self._silence, None, expected, f"a gap of {gap:.1f} s")

    async def do_impostor(self, certificate: Literal["foreign", "misnamed"]) -> None:
        stage, self.may_exit = self.stage, True
        keys = stage.keys("relay-9", "relay")
        if certificate == "foreign":
            keys = stage.foreign_keys("relay-0", "relay")
        host, _, port = stage.relays[0].address.partition(":")
        listener = self.cleanup.enter_context(socket.create_server((host, int(port))))
        words = self.spawn(first_words(listener, keys, stage.folder))
        await self.launch(words.done, "a TLS handshake, and then a closed connection")
        require(not words.result(), None, "a closed connection", repr(words.result()))

    def do_speak_newer(self) -> None:
        """A frame of an unknown kind, and from now on an unknown field in each frame."""
        self._stream.send(UNKNOWN_FRAME)
        self._suffix = UNKNOWN_FIELD

    # Views

    def do_admit(self, *names: str, seed: bool = False) -> None:
        """A new incarnation, with new links to these neighbours."""
        self._drop_round()
        self.view.version += 1
        self.view.incarnation, self.view.seed = self.view.version, seed
        self.view.recipe.CopyFrom(self.recipe)
        self.view.mean_examples = 32
        if self.recipe.weigh_examples:
            self.mirror.weight = self.task.num_examples / self.view.mean_examples
        if seed:
            self.mirror.take_round()
        self.do_links(*names)

    def do_links(self, *names: str) -> None:
        """Keeps or opens the links to these neighbours, and closes the others."""
        self._close(*self.neighbours.keys() - set(names))
        for name in names:
            if name not in self.neighbours:
                self.view.version += 1
                self.neighbours[name] = Neighbour(name, self.view.version, self.mirror)
        # Backwards, since sums go by name and not by the view's order.
        self.view.ClearField("neighbours")
        self.view.neighbours.extend(self.neighbours[name].entry for name in reversed(names))
        self._send_view()

    def do_reopen(self, name: str) -> None:
        names = sorted(self.neighbours)
        self._close(name)
        self.do_links(*names)

    def do_evict(self) -> None:
        self._drop_round()
        self.view.incarnation, self.view.seed = 0, False
        self._send_view()

    def do_new_epoch(self, *names: str) -> None:
        """With a lower version and the same incarnation, so that only the epoch tells."""
        self._drop_round()
        self.view.epoch = self.view.version = 1000
        self.view.seed = False
        self.do_links(*names)

    def do_stale_view(self, epoch: int | None = None) -> None:
        """One that would evict the subject."""
        version = self.view.version - 1 if epoch is None else self.view.version + 10_000
        self._send(
            pb.RelayFrame(view=pb.View(run=self.view.run, epoch=epoch or 5000, version=version))
        )

    def do_view(
        self,
        paused: bool | None = None,
        ended: bool = False,
        run: str | None = None,
        checkpoint_rounds: int | None = None,
    ) -> None:
        """Changes these fields. Without a stream, the next one brings them."""
        if paused is not None:
            self.view.paused = "the conformance case says so" * paused
        self.view.ended = ended
        self.view.run = run or self.view.run
        self.view.checkpoint_rounds = checkpoint_rounds or self.view.checkpoint_rounds
        if self.call:
            self._send_view()

    def do_resync(self, name: str) -> None:
        self.neighbours[name].inbox.clear()
        self._send(pb.RelayFrame(resync=pb.Resync(links=[self.neighbours[name].link])))

    async def do_expect_report(self, **wanted: str) -> None:
        """The latest one, once it speaks of the present incarnation."""
        call, fields = self._stream, {"incarnation": self.view.incarnation, **wanted}
        await self.until(
            lambda: call.report is not None and matches(describe(call.report), fields),
            f"a Report with {show(fields)}",
            lambda: "no Report" if call.report is None else call.report,
        )

    async def do_expect_restored(self, round: int) -> None:
        await self.do_expect_report(has_round="false", round=str(round), checkpoint=str(round))
        self.mirror.hold(round, self.mirror.models[round], known=False)

    async def do_expect_fresh_start(self) -> None:
        """The command exits, or calls again as a new process would."""
        self.may_exit = True
        self.forget_process()
        await self.until(
            lambda: self.calls or self.subject.status is not None, "an exit, or a new session"
        )
        if self.calls:
            self.view = pb.View(run=self.view.run, epoch=1, version=1, checkpoint_rounds=1000)
            await self.do_accept()
            await self.do_expect_report(round="0")

    async def do_expect_complaint(self, name: str, violation: bool = True) -> None:
        call, wanted = self._stream, (self.neighbours[name].link, violation)
        await self.until(
            lambda: (
                call.report and wanted in [(c.link, c.violation) for c in call.report.complaints]
            ),
            f"a Report with a Complaint of link {wanted[0]} and violation={show(violation)}",
            lambda: call.report,
        )

    async def do_pull(self) -> None:
        self._send(pb.RelayFrame(export_wanted=pb.ExportWanted(pull=77)))
        await self.until(lambda: 77 in self.exports, "an Export with pull=77")
        parcel, layout = self.exports.pop(77), self.task.layout
        round_ = parcel.header.export.round
        require(round_ == self.mirror.round, None, f"round {self.mirror.round}", round_)
        try:
            tensors = safetensors.numpy.load(parcel.parts[0].tobytes())
        except (SafetensorError, KeyError) as error:
            raise Failure("a safetensors file", show(error)) from None
        shapes = {tensor.name: tensor.shape for tensor in layout.tensors}
        seen = {name: array.shape for name, array in tensors.items()}
        require(seen == shapes, None, f"the tensors {show(shapes)}", seen)
        require_close(layout.flatten(tensors), self.mirror.x, None, "the exported x")

    # What a neighbour sends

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
        self._post(neighbour, Parcel(header, parcel.parts))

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
            case "short":
                delta = replace(delta, q_h=delta.q_h[:-4])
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

    # What a neighbour waits for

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

    # Whole passages

    async def do_start(self, *names: str, silence: float = _SILENCE) -> None:
        """The subject seeds a fleet with these neighbours, and publishes round 1."""
        await self.do_accept(silence)
        self.do_admit(*names, seed=True)
        await self.do_open(*names)
        await self.do_train(1)

    async def do_open(self, *names: str) -> None:
        """Offers and snapshots, at the subject's round."""
        for name in names:
            neighbour = self.neighbours[name]
            if neighbour.subject_offer is None:
                await self.do_expect(name, "sync", offer=str(self.mirror.round))
            if neighbour.offer is None:
                self.do_offer(name, need="snapshot")
            else:
                self.do_sync(name, need="snapshot")
            await self.do_expect(name, "snapshot")
            self.do_snapshot(name)

    async def do_train(self, to: int) -> None:
        """Until the subject has published round `to`. It then waits for its neighbours'."""
        mirror = self.mirror
        while (round_ := mirror.round) < to:
            self._supply(round_)
            await self.until(
                lambda: mirror.round > round_,
                f"delta {round_ + 1}",
                lambda: f"no delta. Its last report: {show(self._stream.report)}",
            )

    async def do_finish(self) -> None:
        last = self.mirror.last_round
        await self.do_train(last - 1)
        self._supply(last - 1)
        await self.do_expect_report(activity="FINISHED", round=str(last))

    def _supply(self, round_: int) -> None:
        for name, neighbour in self.neighbours.items():
            if neighbour.supplied is not None and neighbour.supplied < round_:
                self.do_delta(name)

    @property
    def _stream(self) -> Call:
        assert self.call
        return self.call

    def _send(self, frame: pb.RelayFrame) -> None:
        if self._suffix:
            getattr(frame, frame.WhichOneof("kind") or "").MergeFromString(self._suffix)
        self._stream.send(frame.SerializeToString() + self._suffix)

    def _send_view(self) -> None:
        self.view.version += 1
        self._send(pb.RelayFrame(view=self.view))

    def _post(self, neighbour: Neighbour, parcel: Parcel) -> None:
        for chunk in parcel.chunks(next(self._serials)):
            self._deliver(neighbour.link, chunk)

    def _deliver(self, link: int, chunk: pb.Chunk) -> None:
        chunk.links[:] = [link]
        self._send(pb.RelayFrame(chunk=chunk))

    def _close(self, *names: str) -> None:
        self.closed_links |= {self.neighbours.pop(name).link for name in names}

    def _drop_round(self) -> None:
        self._close(*self.neighbours)
        self.view.ClearField("neighbours")
        self.published.clear()
        self.mirror.publics = {}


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
