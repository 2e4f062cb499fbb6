"""Calls that carry an export: from a relay to whoever asks, and from a node to a relay."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from beer_flwr.core.layout import Payload
from beer_flwr.errors import PayloadError, RefusedError, UnreachableError
from beer_flwr.fleet.relays import Target
from beer_flwr.net.channels import SERVICE, Dialer, describe
from beer_flwr.protocol.plans import LONGEST_SILENCE
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import Assembly, cut
from beer_flwr.wire.codec import printable

PATIENCE_SECONDS = 2 * LONGEST_SILENCE
# The last writes return while the socket's buffers still hold megabytes.
_DRAIN_SECONDS = 300
# A file may hold float64, integer buffers and a tied tensor's other names.
_BYTES_PER_VALUE, _SLACK_BYTES = 32, 64 << 20


def most_export_bytes(values: int) -> int:
    return values * _BYTES_PER_VALUE + _SLACK_BYTES


async def download(
    dialer: Dialer, relay: Target, request: pb.PullRequest | pb.CollectRequest, values: int
) -> Payload:
    """Of a model with so many `values`. Raises PayloadError if what comes is no export."""
    name = "Pull" if isinstance(request, pb.PullRequest) else "Collect"
    async with _calling(dialer, relay) as channel:
        method: Any = channel.unary_stream(f"/{SERVICE}/{name}")
        call, assembly = method(request.SerializeToString(), metadata=dialer.metadata), None
        while (data := await asyncio.wait_for(call.read(), PATIENCE_SECONDS)) is not grpc.aio.EOF:
            frame = pb.RelayFrame.FromString(data)
            if frame.HasField("refusal"):
                retry = frame.refusal.code == pb.Refusal.CODE_UNAVAILABLE
                raise (UnreachableError if retry else RefusedError)(printable(frame.refusal.reason))
            if frame.HasField("chunk"):
                assembly = assembly or Assembly(frame.chunk, most_export_bytes(values))
                if assembly.add(frame.chunk):
                    return assembly.body
    raise UnreachableError(f"{relay.name} ended the call before the model was whole.")


async def upload(dialer: Dialer, relay: Target, parts: Sequence[Payload]) -> int:
    """Returns the bytes that it took, once the relay has the export on disk."""
    async with _calling(dialer, relay) as channel:
        method: Any = channel.stream_unary(f"/{SERVICE}/Deposit")
        call, sent = method(metadata=dialer.metadata), 0
        try:
            for chunk in cut(parts, 1):
                await asyncio.wait_for(
                    call.write(data := chunk.SerializeToString()), _DRAIN_SECONDS
                )
                sent += len(data)
            await call.done_writing()
        except asyncio.InvalidStateError:
            pass  # the relay has ended the call, and its answer says why
        await asyncio.wait_for(call, _DRAIN_SECONDS)
        return sent


@asynccontextmanager
async def _calling(dialer: Dialer, relay: Target) -> AsyncIterator[grpc.aio.Channel]:
    try:
        async with dialer.channel(relay) as channel:
            yield channel
    except grpc.aio.AioRpcError as error:
        details = printable(error.details() or error.code().name)
        if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INTERNAL):
            # A refusal that crosses a write shows as an internal error.
            raise UnreachableError(
                f"{relay.name} ended the call; see its log ({details})"
            ) from None
        cause = await dialer.explain(relay, details)
        raise UnreachableError(f"cannot reach {describe(relay)}: {cause}") from None
    except TimeoutError:
        raise UnreachableError(f"{relay.name} went silent.") from None
    except DecodeError:
        raise PayloadError("a frame that does not parse") from None
