"""Steps on the client's process and its stream."""

import os
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import grpc
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from beer_flwr.conformance.client.checks import require_close
from beer_flwr.conformance.client.impostor import first_caller, first_words
from beer_flwr.conformance.client.recipes import NAME
from beer_flwr.conformance.client.watch import ClientWatch, N
from beer_flwr.conformance.fleet import Signing
from beer_flwr.conformance.script import (
    VERSION,
    describe,
    fill,
    matches,
    require,
    require_equal,
    show,
    valid,
)
from beer_flwr.conformance.streams import UNKNOWN_FIELD, UNKNOWN_FRAME, listen
from beer_flwr.fleet.certificates import issue
from beer_flwr.protocol.charter import Roll
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.exports import export_head, open_export

SILENCE = 10.0


class StreamSteps(ClientWatch[N]):
    _server: grpc.aio.Server | None = None
    _first_refused = 0.0
    _silence = SILENCE  # as the subject was last told

    # Connecting

    async def do_listen(self, relay: int = 0) -> None:
        self._server = await listen(self, relay, "Join", self.serve)

    async def do_stop_listening(self) -> None:
        """Stops the server, and so ends the stream."""
        assert self._server
        server, self._server, self.call.may_end = self._server, None, True
        await server.stop(None)

    async def do_expect_call(self) -> None:
        """Starts the command if it is not running, and takes up its next stream."""
        if not self._server:
            await self.do_listen()
        if not self.subject.started:
            await self.launch(lambda: self.calls, "a call of Join, with a Hello")
        await self.until(lambda: self.calls, "a new call of Join", allow=self._silence)
        self.call.close()
        self.call = self.calls.popleft()
        for neighbour in self.neighbours.values():
            neighbour.inbox.clear()
        for process in self.processes.values():  # A grant may have been lost with the last stream.
            process.subject_key, process.owes_grant = None, True

    async def do_welcome(self, silence: float = SILENCE, plan: bool = True) -> None:
        await self.do_expect_call()
        self.call.send(welcome=pb.Welcome(version=VERSION, silence_seconds=silence))
        self._silence, self.call.beating, self.call.may_end = silence, True, False
        if plan:
            self._send_plan(self.plan)

    async def do_accept(self, silence: float = SILENCE) -> None:
        """Sends a Welcome, the present plan and the present view, and waits for a report."""
        await self.do_welcome(silence)
        self._send_view()
        await self.do_expect_report(run=self.view.run)

    async def do_impostor(self, certificate: Literal["foreign", "misnamed", "revoked"]) -> None:
        """A server with a wrong certificate answers the subject's next connection."""
        fleet, self.may_exit = self.fleet, True
        keys = {
            "foreign": fleet.foreign_keys("relay-0", "relay"),
            "misnamed": fleet.keys("relay-9", "relay"),
            "revoked": issue(fleet.authority, "relay-0", "relay"),
        }
        file = fleet.bundle.with_name("impostor.pem")
        words = self.spawn(first_words(fleet.relays[0].address, keys[certificate], file))
        wait = self.until if self.subject.started else self.launch
        await wait(words.done, "a TLS handshake, and then a closed connection")
        require(not words.result(), None, "a closed connection", repr(words.result()))

    async def do_turn_away(self) -> None:
        """Starts the command, and closes its first connection without a word."""
        caller = self.spawn(first_caller(self.fleet.relays[0].address))
        await self.launch(caller.done, "a connection")
        caller.result().close()

    # Ending a stream

    def do_refuse(self, code: str) -> None:
        self._first_refused = self._first_refused or time.monotonic()
        self.call.send(refusal=fill(pb.Refusal(reason="the case says so"), {"code": code}))
        self.call.close()

    async def do_refuse_until_exit(self, code: str) -> None:
        """Refuses every call. The subject has to keep trying for a while, and then to exit."""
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
        self.call.close()

    def do_fall_silent(self) -> None:
        self.call.beating, self.call.may_end = False, True

    async def do_terminate(self) -> None:
        """Asks the subject's process to end. It has to say goodbye."""
        self.may_exit = True
        self.subject.signal(gently=True)
        await self.until(lambda: self.call.frames["goodbye"], "a Goodbye")

    # Frames

    def do_batch(self) -> None:
        """Frames are held until `flush`, if the subject has said that it reads batches."""
        if self.call.hello.batches and not self.call.hello.small_frames:
            self.call.batch = pb.Batch()

    def do_flush(self) -> None:
        batch, self.call.batch = self.call.batch, None
        if batch:
            self.call.send(batch=batch)

    def do_speak_newer(self) -> None:
        """Sends a frame of an unknown kind, and from now on an unknown field in each frame."""
        self.call.send_bytes(UNKNOWN_FRAME)
        self.call.suffix = UNKNOWN_FIELD

    async def do_expect_heartbeats(self, number: int) -> None:
        """Waits for so many more. A `probe` must come first, to show what the subject has read."""
        call, read, due = self.call, self.call.answered, len(self.call.beats) + number
        await self.until(lambda: len(call.beats) >= due, "more heartbeats", allow=self._silence)
        expected = f"`received` of at least {read}, for the frames of every kind"
        require(call.acknowledged >= read, "S4", expected, call.acknowledged)
        gap = max(later - earlier for earlier, later in pairwise(call.beats))
        require(gap < self._silence, None, f"a heartbeat every {self._silence / 4:g} s", gap)

    async def do_pull(self) -> None:
        """The admin asks for the subject's model."""
        wanted = pb.ExportWanted(pull=self.call.sent + 1, challenge=os.urandom(20))
        self.call.send(export_wanted=wanted)
        await self.until(lambda: wanted.pull in self.exports, f"an export with pull={wanted.pull}")
        body = np.frombuffer(self.exports[wanted.pull], np.uint8).copy()
        with valid(None, "a safetensors file, sealed for the admin", SafetensorError):
            head, admin = export_head(body), self.fleet.keys("admin", "admin").signer
            tensors = safetensors.numpy.load(open_export(body, self.own.signer, admin).tobytes())
        due = {
            "round": self.mirror.round,
            "run": self.view.run,
            "name": NAME,
            "challenge": wanted.challenge,
            "certificate": self.fleet.keys(NAME, "node").der,
        }
        for field, value in due.items():
            require_equal(getattr(head, field), value, None, f"an Export with the {field}")
        shapes = {name: array.shape for name, array in tensors.items()}
        require_equal(shapes, {t.name: t.shape for t in self.layout.tensors}, None, "the tensors")
        require_close(self.layout.flatten(tensors), self.mirror.model.x, None, "the exported x")

    # Reports

    async def do_expect_report(self, **wanted: object) -> None:
        """Waits for these fields in a report of this incarnation, and an activity in this era."""
        fields = {"incarnation": self.view.incarnation, **wanted}
        if "activity" in wanted:
            fields["era"] = self.view.era
        await self.until_reported(
            lambda report: matches(describe(report), fields), f"a Report with {show(fields)}"
        )

    async def do_expect_seconds(self) -> None:
        await self.until_reported(
            lambda report: report.HasField("seconds") and report.seconds >= 0,
            "a Report with `seconds`",
        )

    async def do_expect_byte_counts(self) -> None:
        """The links must be quiet. The next report may be on its way, so the one after counts."""
        report = await self._later_report(2)
        for field, frames in self.traffic.items():
            least = sum(len((f if isinstance(f, pb.Chunk) else f.entry).data) for f in frames)
            most, count = sum(frame.ByteSize() + 8 for frame in frames), getattr(report, field)
            require(least <= count <= most, "N14", f"{field} from {least} to {most}", count)

    async def do_expect_standstill(self) -> None:
        """The subject stops training, though one round may have been under way."""
        first, second = [(await self._later_report(1)).round for _ in range(2)]
        require(second <= first + 1, "N6", f"it to stay at round {first}", f"round {second}")

    async def until_reported(self, condition: Callable[[pb.Report], object], expected: str) -> None:
        """Waits until the condition holds for the last report on the present stream."""
        await self.until(
            lambda: self.call.frames["report"] and condition(self.call.report),
            expected,
            lambda: self.call.report,
        )

    async def _later_report(self, count: int) -> pb.Report:
        reports = self.call.frames["report"]
        due = len(reports) + count
        await self.until(
            lambda: len(reports) >= due, "a Report with each heartbeat", allow=self._silence
        )
        return self.call.report

    def _signed(self, plan: pb.Plan, how: Signing = "right") -> pb.SignedPlan:
        """The plan as a relay gives it to the subject."""
        signed = self.fleet.signed(plan, how)
        signed.log_key = Roll(plan).log_key(NAME, signed)
        if self.call.hello.small_frames and how != "altered":
            signed.plan = signed.log_keys = b""
        return signed

    def _send_plan(self, plan: pb.Plan, how: Signing = "right") -> None:
        self.call.send(plan=self._signed(plan, how))
        self.call.introduced.clear()

    def _send_view(self) -> None:
        """Sends the present view, after the introductions that this stream still lacks."""
        roll, call = Roll(self.plan), self.call
        if self.view.neighbours and not call.introduced and not self.recipe.mesh:
            call.send(introduction=pb.Introduction(proof=roll.links_proof(NAME)))
        if self.view.HasField("leading"):
            call.send(introduction=pb.Introduction(proof=roll.key_proof(NAME)))
        for entry in self.view.neighbours:
            if entry.session not in call.introduced:
                call.introduced.add(entry.session)
                call.send(introduction=self.processes[entry.name].introduction(roll))
        call.send(view=self.view)
