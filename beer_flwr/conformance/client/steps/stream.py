"""Steps on the client's process and its stream."""

import asyncio
import os
import socket
import time
from itertools import pairwise
from typing import Literal

import grpc
import safetensors.numpy
from safetensors import SafetensorError

from beer_flwr.conformance.client.checks import require_close
from beer_flwr.conformance.client.impostor import first_words
from beer_flwr.conformance.client.process import Process
from beer_flwr.conformance.client.recipes import NAME
from beer_flwr.conformance.client.watch import ClientWatch, N
from beer_flwr.conformance.script import (
    VERSION,
    describe,
    matches,
    refusal,
    require,
    show,
    valid,
)
from beer_flwr.conformance.stage import Signing
from beer_flwr.conformance.streams import UNKNOWN_FIELD, UNKNOWN_FRAME, listen
from beer_flwr.fleet.certificates import issue
from beer_flwr.protocol.charter import Roll
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.exports import export_head, open_export

SILENCE = 10.0


def introduction(roll: Roll, name: str, process: Process) -> pb.Introduction:
    credentials = roll.vouch(name, process.keyring.credentials)
    return pb.Introduction(
        proof=roll.key_proof(name), session=process.session, credentials=credentials
    )


class StreamSteps(ClientWatch[N]):
    _server: grpc.aio.Server | None = None
    _batch: pb.Batch | None = None
    _first_refused = 0.0
    _silence = SILENCE
    _suffix = b""  # goes behind each frame

    async def do_listen(self, relay: int = 0) -> None:
        self._server = await listen(self.stage, relay, "Join", self.serve)
        self.cleanup.push_async_callback(self._server.stop, None)

    async def do_stop_listening(self) -> None:
        """The stream ends with it."""
        assert self._server
        self.call.may_end = True
        await self._server.stop(None)
        self._server = None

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
        self._silence = silence
        self._send(welcome=pb.Welcome(version=VERSION, silence_seconds=silence))
        self.call.beating, self.call.may_end = True, False
        if plan:
            self._send_plan(self.plan)

    async def do_accept(self, silence: float = SILENCE) -> None:
        """Sends a Welcome, the present plan and the present view, and waits for a report."""
        await self.do_welcome(silence)
        self._show_view()
        await self.do_expect_report(run=self.view.run)

    def do_refuse(self, code: str) -> None:
        self._first_refused = self._first_refused or time.monotonic()
        self._send(refusal=refusal(code))
        self.call.close()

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
        self.call.close()

    def do_fall_silent(self) -> None:
        self.call.beating, self.call.may_end = False, True

    async def do_terminate(self) -> None:
        """The subject has to say goodbye."""
        self.may_exit = True
        self.subject.terminate()
        await self.until(lambda: "goodbye" in self.call.frames, "a Goodbye")

    async def do_expect_heartbeats(self, number: int) -> None:
        """It comes after a `probe`, which shows how many frames the subject has read."""
        call, read, due = self.call, self.call.answered, len(self.call.beats) + number
        await self.until(lambda: len(call.beats) >= due, "more heartbeats", allow=self._silence)
        expected = f"`received` of at least {read}, for the frames of every kind"
        require(call.acknowledged >= read, "S4", expected, call.acknowledged)
        gap = max(later - earlier for earlier, later in pairwise(call.beats))
        require(gap < self._silence, None, f"a heartbeat every {self._silence / 4:g} s", gap)

    async def do_expect_byte_counts(self) -> None:
        """The links must be quiet. The next report may be on its way, so the one after counts."""
        report = await self._later_report(2)
        for field, frames in self.traffic.items():
            least = sum(len((f if isinstance(f, pb.Chunk) else f.entry).data) for f in frames)
            most, count = sum(frame.ByteSize() + 8 for frame in frames), getattr(report, field)
            require(least <= count <= most, "N14", f"{field} from {least} to {most}", count)

    async def do_expect_standstill(self) -> None:
        """One round may have been under way."""
        first, second = [(await self._later_report(1)).round for _ in range(2)]
        require(second <= first + 1, "N6", f"it to stay at round {first}", f"round {second}")

    async def do_expect_report(self, **wanted: str) -> None:
        """The latest one, once it speaks of the present incarnation, and an activity's era."""
        call, fields = self.call, {"incarnation": self.view.incarnation, **wanted}
        if "activity" in wanted:
            fields["era"] = self.view.era
        await self.until(
            lambda: call.reports and matches(describe(call.report), fields),
            f"a Report with {show(fields)}",
            lambda: call.report,
        )

    async def do_expect_seconds(self) -> None:
        await self.until(
            lambda: self.call.report.HasField("seconds") and self.call.report.seconds >= 0,
            "a Report with `seconds`",
            lambda: self.call.report,
        )

    def do_batch(self) -> None:
        """Frames are held until `flush`, if the subject has said that it reads batches."""
        if self.call.hello.batches and not self.call.hello.small_frames:
            self._batch = pb.Batch()

    def do_flush(self) -> None:
        batch, self._batch = self._batch, None
        if batch:
            self._send(batch=batch)

    async def do_impostor(self, certificate: Literal["foreign", "misnamed", "revoked"]) -> None:
        stage, self.may_exit = self.stage, True
        keys = {
            "foreign": stage.foreign_keys("relay-0", "relay"),
            "misnamed": stage.keys("relay-9", "relay"),
            "revoked": issue(stage.authority, "relay-0", "relay"),
        }
        with self._plain_listener() as listener:
            words = self.spawn(first_words(listener, keys[certificate], stage.folder))
            wait = self.until if self.subject.started else self.launch
            await wait(words.done, "a TLS handshake, and then a closed connection")
        require(not words.result(), None, "a closed connection", repr(words.result()))

    async def do_turn_away(self) -> None:
        """Starts the command, and closes its first connection without a word."""
        with self._plain_listener() as listener:
            caller = self.spawn(asyncio.get_running_loop().sock_accept(listener))
            await self.launch(caller.done, "a connection")
            caller.result()[0].close()

    def do_speak_newer(self) -> None:
        """Sends a frame of an unknown kind, and from now on an unknown field in each frame."""
        self.call.send(UNKNOWN_FRAME)
        self._suffix = UNKNOWN_FIELD

    async def do_pull(self) -> None:
        """The admin asks for the subject's model."""
        wanted = pb.ExportWanted(pull=self.call.sent + 1, challenge=os.urandom(20))
        self._send(export_wanted=wanted)
        await self.until(lambda: wanted.pull in self.exports, f"an export with pull={wanted.pull}")
        body, admin = self.exports[wanted.pull], self.stage.keys("admin", "admin").signer
        with valid(None, "a safetensors file, sealed for the admin", SafetensorError):
            head = export_head(body)
            tensors = safetensors.numpy.load(open_export(body, self.own.signer, admin).tobytes())
        due = {
            "round": self.mirror.round,
            "run": self.view.run,
            "name": NAME,
            "challenge": wanted.challenge,
            "certificate": self.stage.keys(NAME, "node").der,
        }
        for field, value in due.items():
            seen = getattr(head, field)
            require(seen == value, None, f"the {field} {show(value)} in the Export", seen)
        shapes = {tensor.name: tensor.shape for tensor in self.layout.tensors}
        seen = {name: array.shape for name, array in tensors.items()}
        require(seen == shapes, None, f"the tensors {show(shapes)}", seen)
        require_close(self.layout.flatten(tensors), self.mirror.model.x, None, "the exported x")

    async def _later_report(self, count: int) -> pb.Report:
        call, due = self.call, len(self.call.reports) + count
        await self.until(
            lambda: len(call.reports) >= due, "a Report with each heartbeat", allow=self._silence
        )
        return call.report

    def _plain_listener(self) -> socket.socket:
        host, _, port = self.stage.relays[0].address.partition(":")
        listener = socket.create_server((host, int(port)))
        listener.setblocking(False)
        return listener

    def _signed(self, plan: pb.Plan, how: Signing = "right") -> pb.SignedPlan:
        """The plan as a relay gives it to the subject."""
        signed = self.stage.signed(plan, how)
        signed.log_key = Roll(plan).log_key(NAME, signed)
        if self.call.hello.small_frames and how != "altered":
            signed.plan = signed.log_keys = b""
        return signed

    def _send_plan(self, plan: pb.Plan, how: Signing = "right") -> None:
        self._send(plan=self._signed(plan, how))
        self.call.introduced.clear()

    def _show_view(self) -> None:
        """Sends the present view, after the introductions that this stream still lacks."""
        roll, introduced = Roll(self.plan), self.call.introduced
        if self.view.neighbours and not introduced and not self.recipe.mesh:
            self._send(introduction=pb.Introduction(proof=roll.links_proof(NAME)))
        if self.view.HasField("leading"):
            self._send(introduction=pb.Introduction(proof=roll.key_proof(NAME)))
        for entry in self.view.neighbours:
            if entry.session not in introduced:
                introduced.add(entry.session)
                self._send(introduction=introduction(roll, entry.name, self.processes[entry.name]))
        self._send(view=self.view)

    def _send(self, **kind: object) -> None:
        """Sends the RelayFrame that has this one field."""
        frame = pb.RelayFrame(**kind)  # type: ignore[arg-type]
        if self._batch is not None:
            self._batch.frames.append(frame)
        else:
            getattr(frame, *kind).MergeFromString(self._suffix)
            self.call.send(frame.SerializeToString() + self._suffix)
