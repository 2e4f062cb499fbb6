"""The three kinds of stream that a relay serves, each from its first frame to its end."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from beer_flwr.net.channels import StreamCall
from beer_flwr.net.handshakes import log_refusal
from beer_flwr.net.pipe import Pipe
from beer_flwr.protocol.connections import NodeConnection, PeerConnection
from beer_flwr.protocol.identity import Identity, Refuse, violation
from beer_flwr.protocol.relay.admin_service import AdminService
from beer_flwr.protocol.relay.relay import Relay
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable

log = logging.getLogger(__name__)

UNREACHED = "it cannot be reached"
MAX_LATER_FRAME_BYTES = 1 << 20  # only a hello, with its layout, may be larger
# Frames that go nowhere cost the relay time that the others need, so they are read slowly.
_IDLE_FRAME_SECONDS = 0.001
_IDLE_BURST_SECONDS = 2
_REPEAT_SECONDS = 600


async def serve_node(relay: Relay, call: StreamCall, identity: Identity) -> None:
    """Admits a node by its hello, and hands its frames to the relay until its stream ends."""
    pipe = Pipe(call, pb.NodeFrame, pb.RelayFrame, relay.silence_seconds)
    await pipe.serve(_read_node(relay, pipe, identity))


async def _read_node(relay: Relay, pipe: Pipe[pb.NodeFrame], identity: Identity) -> None:
    with _refusing(pipe, identity):
        identity.require("node", relay.state.plan)
        if (first := await pipe.read()) is not None:
            node = relay.admit_node(pipe, identity, first, time.monotonic())
            pipe.on_end = lambda: relay.drop_node(
                node, time.monotonic(), silent=pipe.silent_seconds
            )
            pipe.batches = first.hello.batches and not first.hello.small_frames
            try:
                await _read_frames(relay, node, pipe)
            except Refuse as error:
                relay.drop_node(node, time.monotonic(), refusal=error.refusal)


async def _read_frames(relay: Relay, node: NodeConnection, pipe: Pipe[pb.NodeFrame]) -> None:
    """Hands an admitted node's frames to the relay, no faster than their receivers take them."""
    pipe.note_life()
    acknowledged, paid_until = 0, 0.0
    while (frame := await pipe.read()) is not None:
        if pipe.frame_bytes > MAX_LATER_FRAME_BYTES:
            raise violation(f"a frame of more than {MAX_LATER_FRAME_BYTES} bytes")
        now = time.monotonic()
        if receivers := relay.from_node(node, frame, now):
            pipe.note_life()
            await pipe.wait_for_room(receivers)
            continue
        # A node that talks but never reads would block its neighbours, so it is not alive.
        if acknowledged < frame.heartbeat.received <= pipe.sent:
            acknowledged = frame.heartbeat.received
            pipe.note_life()
        elif frame.HasField("chunk") and pipe.keeps_up:
            pipe.note_life()
        paid_until = max(paid_until, now - _IDLE_BURST_SECONDS) + _IDLE_FRAME_SECONDS
        if paid_until > now:
            await asyncio.sleep(paid_until - now)


async def serve_peer(relay: Relay, call: StreamCall, identity: Identity) -> str:
    """Serves the stream to another relay. Returns why the two never became peers, if so."""
    pipe = Pipe(call, pb.PeerFrame, pb.PeerFrame, relay.silence_seconds)
    peer: PeerConnection | None = None
    trouble = UNREACHED

    async def read() -> None:
        nonlocal peer, trouble
        with _refusing(pipe, identity):
            identity.require("relay", relay.state.plan)
            pipe.send(relay.peer_hello())
            while (frame := await pipe.read()) is not None:
                pipe.note_life()
                if frame.HasField("refusal"):
                    trouble = printable(frame.refusal.reason)
                    return
                if peer:
                    await pipe.wait_for_room(relay.from_peer(peer, frame, time.monotonic()))
                else:
                    peer, trouble = relay.admit_peer(pipe, identity, frame, time.monotonic()), ""

    def drop() -> None:
        if peer:
            relay.drop_peer(peer, time.monotonic(), silent=pipe.silent_seconds)

    pipe.on_end = drop
    await pipe.serve(read())
    return trouble


async def serve_pull(
    admin_service: AdminService,
    pipe: Pipe[pb.NodeFrame],
    identity: Identity,
    request: pb.PullRequest,
) -> None:
    """Sends what a Pull call asks for, until the caller hangs up."""
    with _refusing(pipe, identity):
        pipe.on_end = admin_service.pull(identity, request, pipe)
    await pipe.serve(asyncio.Event().wait(), listens=False)


@contextmanager
def _refusing(pipe: Pipe[pb.NodeFrame] | Pipe[pb.PeerFrame], identity: Identity) -> Iterator[None]:
    """If the block raises Refuse, logs that and closes the pipe with its refusal."""
    try:
        yield
    except Refuse as error:
        if error.refusal.code == pb.Refusal.CODE_UNAVAILABLE:  # It dials again every second.
            log_refusal(identity.name, str(error), int(time.monotonic() // _REPEAT_SECONDS))
        else:
            log.warning("refused %s: %s", identity.name, error)
        pipe.close(error.refusal)
