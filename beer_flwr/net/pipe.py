"""A relay's end of one stream: one reader, one writer, a bounded queue, and heartbeats."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError

from beer_flwr.protocol.connections import Stream
from beer_flwr.protocol.identity import violation
from beer_flwr.protocol.plans import BEATS_PER_SILENCE
from beer_flwr.wire import beer_pb2 as pb

Incoming = TypeVar("Incoming", pb.NodeFrame, pb.PeerFrame)

_QUEUE_BYTES = 1 << 20  # past this, those who feed the queue are not read from
_BATCH_BYTES = 32 << 10
_FAREWELL_SECONDS = 2
# Writes complete in bursts as socket buffers empty, so they are a coarse sign of life.
_WRITE_PATIENCE = 6

STREAM_ERRORS = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


async def until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until the first returns or raises, and then stops the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


def _batch(frames: list[bytes]) -> bytes:
    batch = pb.Batch(frames=map(pb.RelayFrame.FromString, frames))
    return pb.RelayFrame(batch=batch).SerializeToString()


class Pipe(Generic[Incoming]):
    """A `Stream` on a gRPC call or servicer context, which both have `read` and `write`."""

    def __init__(
        self,
        call: Any,
        incoming: type[Incoming],
        outgoing: type[pb.RelayFrame | pb.PeerFrame],
        silence_seconds: float,
    ) -> None:
        self.refusal: pb.Refusal | None = None
        self.frame_bytes = 0  # of the last frame read
        self.sent = 0
        self.batches = False  # whether the other end reads them
        self.on_room: Callable[[], None] = lambda: None
        self.on_end: Callable[[], object] = lambda: None  # It may still close the pipe.
        self._call = call
        self._incoming: type[Incoming] = incoming
        self._outgoing = outgoing
        self._beat_seconds = silence_seconds / BEATS_PER_SILENCE
        self._queue: deque[bytes] = deque()
        self.queued_bytes = 0
        self._has_frames = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._closed = asyncio.Event()
        self._received = 0
        self._quiet = True  # nothing has been queued since the last beat
        self._alive_at = time.monotonic()
        # Counted in beats, not seconds, so that a relay that was itself held up cuts nobody off.
        self._silent_beats = 0
        self._stuck_beats = 0
        self._held_back = False

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._alive_at

    @property
    def keeps_up(self) -> bool:
        """Whether it holds back none of those who send to it."""
        return self._has_room.is_set()

    def send(self, frame: pb.RelayFrame | pb.PeerFrame) -> None:
        """Queues a frame, unless the pipe is closed."""
        if self.refusal is None:
            self._queue.append(data := frame.SerializeToString())
            self.queued_bytes += len(data)
            self._quiet = False
            self._has_frames.set()
            if self.queued_bytes > _QUEUE_BYTES:
                self._has_room.clear()

    def close(self, refusal: pb.Refusal) -> None:
        """Drops what is queued, and ends the stream with this refusal."""
        if self.refusal is None:
            self._queue.clear()
            self.send(self._outgoing(refusal=refusal))
            self.refusal = refusal
            self._has_room.set()
            self._closed.set()

    async def read(self) -> Incoming | None:
        """The next frame, or None once the stream has ended."""
        try:
            data = await self._call.read()
        except STREAM_ERRORS:
            return None
        if data is grpc.aio.EOF:
            return None
        self._received += 1
        self.frame_bytes = len(data)
        try:
            return self._incoming.FromString(data)
        except DecodeError:
            raise violation("a frame that does not parse") from None

    def note_life(self) -> None:
        """Records a sign that the other end is alive."""
        self._alive_at, self._silent_beats = time.monotonic(), 0

    async def wait_for_room(self, streams: Iterable[Stream]) -> None:
        """Waits until these streams have room. The other end does not count as silent meanwhile."""
        for stream in streams:
            assert isinstance(stream, Pipe)
            if not stream.keeps_up:
                self._held_back = True
                await stream._has_room.wait()
                self._held_back = False
                self.note_life()

    async def serve(self, job: Coroutine[Any, Any, Any], *, listens: bool = True) -> None:
        """Writes while `job` reads, until either ends, the pipe is closed or the peer is silent.

        Then `on_end` is called, and the refusal that the pipe was closed with goes out.
        """
        self._held_back = not listens
        writer = asyncio.create_task(self._write())
        try:
            try:
                await until_one_ends(
                    job, self._watch(), self._closed.wait(), asyncio.wait([writer])
                )
            finally:
                self.on_end()
                self.close(pb.Refusal(code=pb.Refusal.CODE_UNAVAILABLE, reason="the stream ended"))
            await asyncio.wait([writer], timeout=_FAREWELL_SECONDS)
        finally:
            writer.cancel()

    async def _write(self) -> None:
        while self._queue or self.refusal is None:
            if not self._queue:
                self._has_frames.clear()
                await self._has_frames.wait()
            frames = self._take_frames()
            self.sent += 1
            try:
                await self._call.write(_batch(frames) if frames[1:] else frames[0])
            except STREAM_ERRORS:
                return
            self._stuck_beats = 0
            self.queued_bytes -= sum(map(len, frames))
            if self.queued_bytes <= _QUEUE_BYTES // 2:
                self._has_room.set()
            self.on_room()

    def _take_frames(self) -> list[bytes]:
        """The frames for the next write. Small ones are batched, since a write costs far more."""
        frames = [self._queue.popleft()]
        room = _BATCH_BYTES - len(frames[0]) if self.batches and self.sent else 0
        while self._queue and len(self._queue[0]) < room:
            frames.append(self._queue.popleft())
            room -= len(frames[-1])
        return frames

    async def _watch(self) -> None:
        """Sends heartbeats, and returns once the other end is silent or has stopped reading."""
        while (
            self._silent_beats <= BEATS_PER_SILENCE
            and self._stuck_beats <= BEATS_PER_SILENCE * _WRITE_PATIENCE
        ):
            await asyncio.sleep(self._beat_seconds)
            # Any frame is a sign of life, so only a quiet stream needs a heartbeat.
            if self._quiet and (self._received or self._held_back):  # never as our first frame
                self.send(self._outgoing(heartbeat=pb.Heartbeat(received=self._received)))
            self._quiet = True
            self._silent_beats += not self._held_back
            self._stuck_beats += self._held_back and not self.keeps_up
