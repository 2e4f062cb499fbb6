"""Steps on the client's process and its stream."""

import asyncio
import socket
import time
from itertools import pairwise
from pathlib import Path
from typing import Literal

import grpc

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.impostor import first_words
from beer_flwr.conformance.client.sealing import Process
from beer_flwr.conformance.client.watch import NAME, Call, ClientWatch, N
from beer_flwr.conformance.script import (
    VERSION,
    Settings,
    describe,
    matches,
    refusal,
    require,
    show,
)
from beer_flwr.conformance.stage import Signing
from beer_flwr.conformance.streams import UNKNOWN_FIELD, UNKNOWN_FRAME, listen
from beer_flwr.fleet.certificates import issue
from beer_flwr.protocol.charter import Roll
from beer_flwr.wire import beer_pb2 as pb

SILENCE = 10.0


def introduction(roll: Roll, name: str, process: Process) -> pb.Introduction:
    credentials = roll.vouch(name, process.credentials)
    return pb.Introduction(
        proof=roll.key_proof(name), session=process.session, credentials=credentials
    )


class StreamSteps(ClientWatch[N]):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self._server: grpc.aio.Server | None = None
        self._first_refused = 0.0
        self._silence = SILENCE
        self._suffix = b""
        self._batch: pb.Batch | None = None

    async def do_listen(self, relay: int = 0) -> None:
        own = self.stage.relays[relay]
        keys, authority = self.stage.keys(own.name, "relay"), self.stage.authority.certificate
        self._server = await listen(own.address, keys, authority, "Join", self.serve)
        self.cleanup.push_async_callback(self._server.stop, None)

    async def do_stop_listening(self) -> None:
        """The stream ends with it."""
        assert self._server
        self._stream.may_end = True
        await self._server.stop(None)
        self._server = None

    async def do_expect_call(self) -> None:
        """Starts the command if it is not running, and takes up its next stream."""
        if not self._server:
            await self.do_listen()
        if not self.subject.started:
            await self.launch(lambda: self.calls, "a call of Join, with a Hello")
        await self.until(lambda: self.calls, "a new call of Join", allow=self._silence)
        if self.call:
            self.call.close()
        self.call = self.calls.popleft()
        for neighbour in self.neighbours.values():
            neighbour.inbox.clear()
        for process in self.processes.values():  # a grant may have been lost with the last stream
            process.subject_key, process.owes_grant = None, True

    async def do_welcome(self, silence: float = SILENCE, plan: bool = True) -> None:
        await self.do_expect_call()
        self._silence = silence
        self._send(pb.RelayFrame(welcome=pb.Welcome(version=VERSION, silence_seconds=silence)))
        self._stream.beating, self._stream.may_end = True, False
        if plan:
            self._send_plan(self.plan)

    async def do_accept(self, silence: float = SILENCE) -> None:
        """A Welcome, the present plan and the present view. Then it waits for a report."""
        await self.do_welcome(silence)
        self._show_view()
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

    def do_terminate(self) -> None:
        self.may_exit = True
        self.subject.terminate()

    async def do_expect_goodbye(self) -> None:
        await self.until(lambda: self._stream.goodbye, "a Goodbye")

    async def do_expect_heartbeats(self, number: int) -> None:
        """After a step that has shown that the subject has read every frame so far."""
        call = self._stream
        read, earlier = call.answered, len(call.beats)
        await self.until(
            lambda: len(call.beats) >= earlier + number,
            f"{number} heartbeats",
            lambda: len(call.beats) - earlier,
            allow=self._silence,
        )
        expected = f"`received` of at least {read}, for the frames of every kind"
        require(call.acknowledged >= read, "S4", expected, call.acknowledged)
        gap = max(later - earlier for earlier, later in pairwise(call.beats))
        expected = f"a heartbeat every {self._silence / 4:g} s"
        require(gap < self._silence, None, expected, f"a gap of {gap:.1f} s")

    async def do_expect_byte_counts(self) -> None:
        """Once the links are quiet."""
        report = await self._later_report()
        for field, traffic in (("bytes_sent", self.sent), ("bytes_received", self.delivered)):
            count, expected = (
                getattr(report, field),
                f"{field} from {traffic.data} to {traffic.frames}",
            )
            require(traffic.data <= count <= traffic.frames, "N14", expected, count)

    async def do_expect_standstill(self) -> None:
        """One round may have been under way."""
        first = (await self._later_report(1)).round
        second = (await self._later_report(1)).round
        require(second <= first + 1, "N6", f"it to stay at round {first}", f"round {second}")

    async def _later_report(self, count: int = 2) -> pb.Report:
        """The next one may be on its way already, so the one after it is made after now."""
        call = self._stream
        due = call.reports + count
        await self.until(
            lambda: call.reports >= due, "a Report with each heartbeat", allow=self._silence
        )
        assert call.report
        return call.report

    def do_batch(self) -> None:
        """Frames are held until `flush`, if the subject has said that it reads batches."""
        if (hello := self._stream.hello) and hello.batches and not hello.small_frames:
            self._batch = pb.Batch()

    def do_flush(self) -> None:
        batch, self._batch = self._batch, None
        if batch:
            self._send(pb.RelayFrame(batch=batch))

    async def do_impostor(self, certificate: Literal["foreign", "misnamed", "revoked"]) -> None:
        stage, self.may_exit = self.stage, True
        keys = stage.keys("relay-9", "relay")
        if certificate == "foreign":
            keys = stage.foreign_keys("relay-0", "relay")
        elif certificate == "revoked":
            keys = issue(stage.authority, "relay-0", "relay")
        with self._plain_listener() as listener:
            words = self.spawn(first_words(listener, keys, stage.folder))
            wait = self.until if self.subject.started else self.launch
            await wait(words.done, "a TLS handshake, and then a closed connection")
        require(not words.result(), None, "a closed connection", repr(words.result()))

    async def do_turn_away(self) -> None:
        """Starts the command, and closes its first connection without a word."""
        with self._plain_listener() as listener:
            caller = self.spawn(asyncio.get_running_loop().sock_accept(listener))
            await self.launch(caller.done, "a connection")
            caller.result()[0].close()

    def _plain_listener(self) -> socket.socket:
        host, _, port = self.stage.relays[0].address.partition(":")
        listener = socket.create_server((host, int(port)))
        listener.setblocking(False)
        return listener

    def do_speak_newer(self) -> None:
        """A frame of an unknown kind, and from now on an unknown field in each frame."""
        self._stream.send(UNKNOWN_FRAME)
        self._suffix = UNKNOWN_FIELD

    async def do_expect_report(self, **wanted: str) -> None:
        """The latest one, once it speaks of the present incarnation, and an activity's era."""
        call, fields = self._stream, {"incarnation": self.view.incarnation, **wanted}
        if "activity" in wanted:
            fields["era"] = self.view.era
        await self.until(
            lambda: call.report is not None and matches(describe(call.report), fields),
            f"a Report with {show(fields)}",
            lambda: "no Report" if call.report is None else call.report,
        )

    @property
    def _stream(self) -> Call:
        assert self.call
        return self.call

    def _send_plan(self, plan: pb.Plan, how: Signing = "right") -> None:
        signed = self.stage.signed(plan, how)
        if self._stream.hello and self._stream.hello.small_frames and how != "altered":
            signed.ClearField("plan")
        self._send(pb.RelayFrame(plan=signed))
        self._stream.introduced.clear()

    def _show_view(self) -> None:
        """The present one, after the introductions that this stream still lacks."""
        roll, introduced = Roll(self.plan), self._stream.introduced
        if self.view.neighbours and not introduced:
            self._introduce(pb.Introduction(proof=roll.links_proof(NAME)))
        for entry in self.view.neighbours:
            if entry.session not in introduced:
                introduced.add(entry.session)
                self._introduce(introduction(roll, entry.name, self.processes[entry.name]))
        self._send(pb.RelayFrame(view=self.view))

    def _introduce(self, introduction: pb.Introduction) -> None:
        self._send(pb.RelayFrame(introduction=introduction))

    def _send(self, frame: pb.RelayFrame) -> None:
        if self._batch is not None:
            self._batch.frames.append(frame)
            return
        if self._suffix:
            getattr(frame, frame.WhichOneof("kind") or "").MergeFromString(self._suffix)
        self._stream.send(frame.SerializeToString() + self._suffix)
