"""A node's stream to a relay, kept up through failures and across relays."""

import asyncio
import logging
import random
import time
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Protocol

import grpc
from google.protobuf.message import DecodeError

from beer_flwr.errors import RefusedError
from beer_flwr.fleet.relays import Target
from beer_flwr.net.channels import CLOSED, PERMANENT_CAUSES, Dialer, StreamCall, describe
from beer_flwr.net.client.plan_store import PlanStore
from beer_flwr.net.pipe import STREAM_ERRORS, until_one_ends
from beer_flwr.protocol.plans import BEATS_PER_SILENCE, LONGEST_SILENCE, SHORTEST_SILENCE
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.05
_LAST_RETRY_SECONDS = 1.0
_JITTER = random.SystemRandom()  # a draw from the global generator would change a seeded task

_Inbox = asyncio.Queue[tuple[pb.RelayFrame, int]]  # Frames, with their sizes.


class FrameHandler(Protocol):
    """The source and sink of frames. `receive` and `beat` raise StreamLost to change relays."""

    async def receive(self, frame: pb.RelayFrame, size: int) -> None: ...
    async def disconnected(self) -> None: ...
    def beat(self) -> None: ...
    def next_frame(self) -> bytes | None: ...


class StreamLost(Exception):
    """This stream is over, and another may do better."""


class Uplink:
    """Dials the plan's relays in turn, and carries the handler's frames on the network thread."""

    def __init__(
        self, dialer: Dialer, plans: PlanStore, hello: pb.Hello, handler: FrameHandler, backlog: int
    ) -> None:
        self.control_bytes_sent = self.control_bytes_received = 0  # the node counts its chunks
        self._dialer = dialer
        self._plans = plans
        self._hello = hello
        self._handler = handler
        self._backlog = backlog
        self._silence = LONGEST_SILENCE  # until a relay has told us its own
        self._control: deque[bytes] = deque()
        self._wakeup = asyncio.Event()
        self._welcomed = False
        self._leaving = False
        self._received = 0
        self._silent_for = 0.0  # in beats' worth of seconds, so that being suspended is no silence
        self._duplicate_since: float | None = None

    def send(self, frame: pb.NodeFrame) -> None:
        """Sends a control frame ahead of any chunks. While there is no stream, it is dropped."""
        if self._welcomed:
            self._control.append(frame.SerializeToString())
            self.wake()

    def wake(self) -> None:
        """Has the writer ask the handler for frames."""
        self._wakeup.set()

    def leave(self, reason: str) -> bool:
        """Says goodbye, and returns whether a relay will hear it. `run` ends with the stream."""
        self._leaving = True
        self.send(pb.NodeFrame(goodbye=pb.Goodbye(reason=reason)))
        return self._welcomed

    async def run(self) -> None:
        """Stays connected until the node leaves. Raises RefusedError if no retry can help."""
        name = self._hello.name
        troubles: dict[Target, str] = {}
        delay, ever_welcomed = _FIRST_RETRY_SECONDS, False
        for turn in count():
            relays = self._plans.relays()
            relay = relays[turn % len(relays)]
            trouble = await self._attempt(relay)
            if self._leaving:
                return
            if self._welcomed:
                log.warning("%s lost %s: %s. Reconnecting", name, relay.name, trouble)
                delay, ever_welcomed, self._welcomed = _FIRST_RETRY_SECONDS, True, False
                troubles.clear()
                await self._handler.disconnected()
            elif troubles.get(relay) != trouble:
                troubles[relay] = trouble
                where = describe(relay)
                hopeless = sum(each in PERMANENT_CAUSES for each in troubles.values())
                if not ever_welcomed and hopeless == len(relays):
                    raise RefusedError(f"{name} cannot use {where}: {trouble}.")
                log.warning("%s is not connected to %s, and tries again: %s", name, where, trouble)
            await asyncio.sleep(delay * _JITTER.uniform(0.5, 1))
            delay = min(2 * delay, _LAST_RETRY_SECONDS)

    async def _attempt(self, relay: Target) -> str:
        """One stream, from dialing to its end. Returns why it ended."""
        self._hello.revision = self._plans.trust.charter.revision
        self._control = deque([pb.NodeFrame(hello=self._hello).SerializeToString()])
        self._received, self._silent_for = 0, 0.0
        # Reading goes on while the node is busy with a step, up to this bound.
        inbox: _Inbox = asyncio.Queue(self._backlog)
        async with self._dialer.channel(relay) as channel:
            call = self._dialer.stream(channel, "Join")
            try:
                await until_one_ends(
                    self._read(call, relay, inbox),
                    self._write(call),
                    self._deliver(relay, inbox),
                    self._watch(inbox),
                )
            except StreamLost as lost:
                return str(lost)
            except grpc.aio.AioRpcError as error:
                return await self._dialer.explain(relay, error.details() or error.code().name)
            except DecodeError:
                return "it sent a frame that does not parse"
        return CLOSED

    async def _read(self, call: StreamCall, relay: Target, inbox: _Inbox) -> None:
        while (data := await call.read()) is not grpc.aio.EOF:
            outer = pb.RelayFrame.FromString(data)
            self._received += 1
            self._silent_for = 0
            for frame in outer.batch.frames or [outer]:
                size = len(data) if frame is outer else frame.ByteSize()
                kind = frame.WhichOneof("kind")
                self.control_bytes_received += 0 if kind in ("chunk", "log") else size
                if kind == "refusal":
                    raise self._refused(relay, frame.refusal)
                if kind == "welcome":
                    log.info("%s is connected to %s", self._hello.name, relay.name)
                    self._welcomed, self._silence = True, frame.welcome.silence_seconds
                elif kind != "heartbeat":
                    await inbox.put((frame, size))

    def _refused(self, relay: Target, refusal: pb.Refusal) -> Exception:
        reason = printable(refusal.reason)
        if refusal.code == pb.Refusal.CODE_UNAVAILABLE:
            return StreamLost("the relay ended the stream" if self._welcomed else reason)
        if refusal.code == pb.Refusal.CODE_DUPLICATE:
            # After a power cut, the other process is our own past self, until it times out.
            self._duplicate_since = self._duplicate_since or time.monotonic()
            if time.monotonic() - self._duplicate_since < 1.5 * self._silence:
                return StreamLost(reason)
        return RefusedError(f"{relay.name} refused {self._hello.name}: {reason}")

    async def _write(self, call: StreamCall) -> None:
        with suppress(*STREAM_ERRORS):
            while True:
                self._wakeup.clear()
                self.control_bytes_sent += len(self._control[0]) if self._control else 0
                data = self._control.popleft() if self._control else self._handler.next_frame()
                await (self._wakeup.wait() if data is None else call.write(data))
        await asyncio.Event().wait()  # the reader learns why

    async def _deliver(self, relay: Target, inbox: _Inbox) -> None:
        while True:
            frame, size = await inbox.get()
            await self._handler.receive(frame, size)
            if frame.HasField("plan") and all(
                each.server_name != relay.server_name for each in self._plans.relays()
            ):
                raise StreamLost("the plan has revoked it, or has given it a new key")

    async def _watch(self, inbox: _Inbox) -> None:
        """Sends heartbeats, and raises StreamLost once the relay has been silent for too long."""
        welcome_beats = 0
        while self._silent_for <= self._silence:
            # The relay's patience is not known before its welcome, and may be the shortest.
            beat = (self._silence if self._welcomed else SHORTEST_SILENCE) / BEATS_PER_SILENCE
            await asyncio.sleep(beat)
            welcome_beats += self._welcomed
            if welcome_beats >= BEATS_PER_SILENCE:  # so no coordinator objects
                self._duplicate_since = None
            self._silent_for += 0 if inbox.full() else beat
            self.send(pb.NodeFrame(heartbeat=pb.Heartbeat(received=self._received)))
            self._handler.beat()
        raise StreamLost(f"it was silent for {self._silence:g} s")
