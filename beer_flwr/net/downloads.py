"""The Pull call, which fetches from a relay a node's model, a run's result, or the log."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from beer_flwr.core.layout import Payload
from beer_flwr.errors import PayloadError, RefusedError, UnreachableError
from beer_flwr.fleet.relays import Target
from beer_flwr.net.channels import SERVICE, Dialer, describe
from beer_flwr.protocol.plans import LONGEST_SILENCE
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import Collector
from beer_flwr.wire.codec import printable

_PATIENCE_SECONDS = 2 * LONGEST_SILENCE


async def pulled_frames(
    dialer: Dialer, relay: Target, request: pb.PullRequest
) -> AsyncGenerator[pb.RelayFrame, None]:
    """The caller closes it once it has enough. It raises if the relay ends the call first."""
    try:
        async with dialer.channel(relay) as channel:
            method: Any = channel.unary_stream(f"/{SERVICE}/Pull")
            call = method(request.SerializeToString(), metadata=dialer.metadata)
            while (data := await asyncio.wait_for(call.read(), _PATIENCE_SECONDS)) != grpc.aio.EOF:
                frame = pb.RelayFrame.FromString(data)
                if frame.HasField("refusal"):
                    retry = frame.refusal.code == pb.Refusal.CODE_UNAVAILABLE
                    reason = printable(frame.refusal.reason)
                    raise (UnreachableError if retry else RefusedError)(reason)
                yield frame
    except grpc.aio.AioRpcError as error:
        cause = await dialer.explain(relay, printable(error.details() or error.code().name))
        raise UnreachableError(f"cannot reach {describe(relay)}: {cause}") from None
    except TimeoutError:
        raise UnreachableError(f"{relay.name} went silent.") from None
    except DecodeError:
        raise PayloadError("a frame that does not parse") from None
    raise UnreachableError(f"{relay.name} ended the call before the model was whole.")


async def download(
    dialer: Dialer, relay: Target, request: pb.PullRequest, most_bytes: int
) -> Payload:
    """An export, or what a Fetch asks for of the log's snapshot."""
    collector, body = Collector(), None
    async with aclosing(pulled_frames(dialer, relay, request)) as frames:
        while body is None:
            frame = await anext(frames)
            if (chunk := frame.log.snapshot if frame.HasField("log") else frame.chunk).data:
                body = collector.add(chunk, most_bytes)
            elif frame.log.HasField("tip"):
                raise UnreachableError(f"{relay.name} has just replaced its snapshot. Try again.")
    return body
