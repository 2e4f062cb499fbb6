"""The runner's end of a gRPC stream. It does what a script says, right or wrong."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from itertools import pairwise
from typing import Any

import grpc
from google.protobuf.message import Message

from beer_flwr.conformance.script import require, valid
from beer_flwr.conformance.stage import Stage
from beer_flwr.core.layout import Payload
from beer_flwr.fleet.certificates import KeyPair
from beer_flwr.net.channels import SERVICE, SIZE_OPTIONS
from beer_flwr.net.pipe import STREAM_ERRORS, until_one_ends
from beer_flwr.protocol.identity import dns_name
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES, Assembly

# Field 1000, as a varint and as bytes. No version of the protocol will use it.
UNKNOWN_FIELD = b"\xc0\x3e\x01"
UNKNOWN_FRAME = b"\xc2\x3e\x00"

Frame = pb.NodeFrame | pb.RelayFrame | pb.PeerFrame

_BEAT_SECONDS = 0.5
_MAX_PARCEL_BYTES = 1 << 24


class Stream:
    """`call` is a gRPC call or servicer context, over bytes."""

    def __init__(self, call: Any, outgoing: type[Frame]) -> None:
        self.received = 0
        self.sent = 0
        self.written = 0  # of those sent, the ones that gRPC has taken
        self.beating = False
        self.acknowledging = True
        self.reading = asyncio.Event()
        self.reading.set()
        self.ended = False
        self.may_end = False
        self._call = call
        self._outgoing = outgoing
        self._queue: asyncio.Queue[bytes | None] = asyncio.Queue()

    def send(self, frame: Message | bytes) -> None:
        self.sent += 1
        self._queue.put_nowait(frame if isinstance(frame, bytes) else frame.SerializeToString())

    def close(self) -> None:
        """After what has been sent."""
        self.may_end = True
        self._queue.put_nowait(None)

    async def run(self, receive: Callable[[bytes], None]) -> None:
        try:
            await until_one_ends(self._read(receive), self._write(), self._beat())
        finally:
            self.ended = True

    async def _read(self, receive: Callable[[bytes], None]) -> None:
        with suppress(*STREAM_ERRORS):
            while await self.reading.wait():
                if (data := await self._call.read()) is grpc.aio.EOF:
                    return
                self.received += 1
                receive(data)

    async def _write(self) -> None:
        while (data := await self._queue.get()) is not None:
            with suppress(*STREAM_ERRORS):  # the reader sees the end, after what came before it
                await self._call.write(data)
                self.written += 1

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            if self.beating:
                beat = pb.Heartbeat(received=self.received * self.acknowledging)
                self.send(self._outgoing(heartbeat=beat))


def cut(body: bytes, serial: int, key: int = 0, pieces: int = 0) -> list[pb.Chunk]:
    """As few chunks as may be, or so many `pieces`, of which the first has one byte."""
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
        self.first = pb.Chunk()
        self._assembly: Assembly | None = None
        self._filled = 0

    def add(self, chunk: pb.Chunk) -> Payload | None:
        """Returns the bytes once they are whole."""
        size = len(chunk.data)
        require(0 < size <= CHUNK_BYTES, "P1", f"a chunk of 1 to {CHUNK_BYTES} bytes", size)
        with valid("P1", "chunks that add up to a size that fits the model"):
            if not chunk.offset:
                self.first, self._filled = chunk, 0
                self._assembly = Assembly(chunk, _MAX_PARCEL_BYTES)
            assembly = require(self._assembly, "P1", "a first chunk", chunk.offset)
            due, seen = (self.first.serial, self._filled), (chunk.serial, chunk.offset)
            require(seen == due, "P1", f"a chunk with the serial and offset {due}", seen)
            self._filled += size
            return assembly.body if assembly.add(chunk) else None


class Omissions:
    """The links and the serial that a stream's next chunk may leave out."""

    def __init__(self) -> None:
        self._links: list[int] = []
        self._serial = 0

    def fill_in(self, chunk: pb.Chunk) -> None:
        if not chunk.pull:
            self._links = chunk.links[:] = list(chunk.links) or self._links
        if not chunk.HasField("grant"):
            self._serial = chunk.serial = chunk.serial or self._serial + (not chunk.offset)

    def terse(self, chunk: pb.Chunk) -> pb.Chunk:
        """Without all that it may leave out."""
        short = copy(chunk)
        if chunk.links == self._links:
            short.ClearField("links")
        if chunk.serial == self._serial + (not chunk.offset):
            short.serial = 0
        return short


async def listen(
    stage: Stage, relay: int, method: str, serve: Callable[[Any], Awaitable[None]]
) -> grpc.aio.Server:
    """Starts the server of the relay with this index. It hands each call's context to `serve`."""

    async def handle(_: object, context: Any) -> None:
        await serve(context)

    own = stage.relays[relay]
    keys, authority = stage.keys(own.name, "relay"), stage.authority.certificate
    server = grpc.aio.server(options=[*SIZE_OPTIONS, ("grpc.so_reuseport", 0)])
    handlers: dict[str, Any] = {method: grpc.stream_stream_rpc_method_handler(handle)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    pairs = [(keys.key, keys.certificate)]
    server.add_secure_port(own.address, grpc.ssl_server_credentials(pairs, authority, True))
    await server.start()
    return server


def dial(address: str, relay: str, keys: KeyPair | None, authority: bytes) -> grpc.aio.Channel:
    own = (keys.key, keys.certificate) if keys else ()
    options = [
        *SIZE_OPTIONS,
        ("grpc.ssl_target_name_override", dns_name(relay, "relay")),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.http2.bdp_probe", 0),  # a window that stays small, so that not reading is felt
    ]
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(authority, *own), options)
