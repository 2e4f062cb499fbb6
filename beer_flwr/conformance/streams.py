"""The runner's end of a gRPC stream. It sends what a script says, right or wrong."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import grpc

from beer_flwr.conformance.script import Script, require, require_equal
from beer_flwr.net.channels import SERVICE, SIZE_OPTIONS
from beer_flwr.net.pipe import STREAM_ERRORS, until_one_ends
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES, whole_size

# Field 1000, as a varint and as bytes. No version of the protocol will use it.
UNKNOWN_FIELD = b"\xc0\x3e\x01"
UNKNOWN_FRAME = b"\xc2\x3e\x00"

_BEAT_SECONDS = 0.5
_MAX_PARCEL_BYTES = 1 << 24


class ScriptedStream:
    """A gRPC call or servicer context over bytes, with the frames that have come along it."""

    def __init__(self, call: Any, outgoing: Callable[..., Any]) -> None:
        self._call, self.outgoing = call, outgoing
        self.frames: dict[str, list[Any]] = defaultdict(list)  # their contents, by their kind
        self.pieces: dict[str, Pieces] = defaultdict(Pieces)  # of a parcel, an entry or a snapshot
        self.received = 0
        self.sent = 0
        self.written = 0  # of those sent, the ones that gRPC has taken
        self.acknowledged = 0  # and the ones that the subject's heartbeats have counted
        self.beating = False
        self.acknowledging = True
        self.reading = True
        self.ended = False
        self.may_end = False
        self._queue: asyncio.Queue[bytes | None] = asyncio.Queue()

    def send(self, **kind: object) -> None:
        """Sends the frame that has this one field."""
        self.send_bytes(self.outgoing(**kind).SerializeToString())

    def send_bytes(self, data: bytes) -> None:
        self.sent += 1
        self._queue.put_nowait(data)

    def close(self) -> None:
        """Ends the stream once all that has been sent is written."""
        self.may_end = True
        self._queue.put_nowait(None)

    def keep(self, frame: Any, greeting: str, rule: str) -> str:
        """Checks what holds on any stream, files the frame for the steps, and returns its kind."""
        kind: str = frame.WhichOneof("kind") or ""
        in_place = kind == "refusal" or (kind == greeting) == (self.received == 1)
        require(in_place, rule, f"a {greeting.title()} first, and only then", frame)
        if kind == "heartbeat":
            count, least = frame.heartbeat.received, self.acknowledged
            require(least <= count <= self.sent, "S4", f"`received` in {least}..{self.sent}", count)
            self.acknowledged = count
        if kind not in ("", "chunk", "forward", "log"):
            self.frames[kind].append(getattr(frame, kind))
        return kind

    async def run(self, receive: Callable[[bytes], None]) -> None:
        """Reads, writes and beats until the stream ends."""
        try:
            await until_one_ends(self._read(receive), self._write(), self._beat())
        finally:
            self.ended = True

    async def _read(self, receive: Callable[[bytes], None]) -> None:
        with suppress(*STREAM_ERRORS):
            while (data := await self._call.read()) is not grpc.aio.EOF:
                self.received += 1
                receive(data)
                while not self.reading:
                    await asyncio.sleep(0.05)

    async def _write(self) -> None:
        while (data := await self._queue.get()) is not None:
            with suppress(*STREAM_ERRORS):  # The reader sees the end, after what came before it.
                await self._call.write(data)
                self.written += 1

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            if self.beating:
                self.send(heartbeat=pb.Heartbeat(received=self.received * self.acknowledging))


def cut(body: bytes, serial: int, key: int = 0, pieces: int = 0) -> list[pb.Chunk]:
    """Cuts bytes into as few chunks as may be, or into `pieces` of which the first has one byte."""
    starts = [*range(0, len(body), CHUNK_BYTES)]
    if pieces:
        starts = [0, *(1 + (len(body) - 1) * i // (pieces - 1) for i in range(pieces - 1))]
    chunks = [
        pb.Chunk(serial=serial, offset=a, data=body[a:b]) for a, b in pairwise([*starts, len(body)])
    ]
    chunks[0].key, chunks[0].size = key, len(body) * (len(chunks) > 1)
    return chunks


class Pieces:
    """Puts together what the subject sends in chunks, which must all be in place."""

    def __init__(self) -> None:
        self.first, self._body = pb.Chunk(), bytearray()

    def add(self, chunk: pb.Chunk) -> bytes | None:
        """Adds a chunk, and returns the bytes once they are whole."""
        length = len(chunk.data)
        require(0 < length <= CHUNK_BYTES, "P1", f"a chunk of 1 to {CHUNK_BYTES} bytes", length)
        if not chunk.offset:
            self.first, self._body = chunk, bytearray()
        due = self.first.serial, len(self._body)
        require_equal((chunk.serial, chunk.offset), due, "P1", "a chunk with the serial and offset")
        self._body += chunk.data
        size = whole_size(self.first)
        fits = len(self._body) <= size <= _MAX_PARCEL_BYTES
        require(fits, "P1", "chunks that add up to a size that fits the model", size)
        return bytes(self._body) if len(self._body) == size else None


async def listen(
    script: Script, relay: int, method: str, serve: Callable[[Any], Awaitable[None]]
) -> grpc.aio.Server:
    """Serves as the relay with this index until the case ends. `serve` gets each call's context."""

    async def handle(_: object, context: Any) -> None:
        await serve(context)

    own = script.fleet.relays[relay]
    keys, authority = script.fleet.keys(own.name, "relay"), script.fleet.authority.certificate
    server = grpc.aio.server(options=[*SIZE_OPTIONS, ("grpc.so_reuseport", 0)])
    handlers: dict[str, Any] = {method: grpc.stream_stream_rpc_method_handler(handle)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    credentials = grpc.ssl_server_credentials([(keys.key, keys.certificate)], authority, True)
    server.add_secure_port(own.address, credentials)
    await server.start()
    script.cleanup.push_async_callback(server.stop, None)
    return server
