"""The Pull call, which fetches from a relay a node's model, a run's result, or the log."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from beer_flwr.core.layout import Payload
from beer_flwr.errors import PayloadError, RefusedError, UnreachableError
from beer_flwr.fleet.relays import Target
from beer_flwr.net.channels import SERVICE, Dialer
from beer_flwr.protocol.plans import LONGEST_SILENCE
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import Collector
from beer_flwr.wire.codec import printable

T = TypeVar("T")

_PATIENCE = 2 * LONGEST_SILENCE


async def first_answer(relays: Iterable[Target], ask: Callable[[Target], Awaitable[T]]) -> T:
    """Asks the relays in turn. If none has a valid answer, the error lists every cause."""
    causes = []
    for relay in relays:
        try:
            return await ask(relay)
        except UnreachableError as error:
            causes.append(str(error))
        except PayloadError as error:
            causes.append(f"{relay.name} has {error}.")
    raise UnreachableError("\n".join(dict.fromkeys(causes)))


async def pulled_frames(
    dialer: Dialer, relay: Target, request: pb.PullRequest
) -> AsyncGenerator[pb.RelayFrame, None]:
    """The frames of a Pull call. Close it once you have enough: the call's end is an error."""
    try:
        async with dialer.calling(relay) as channel:
            method: Any = channel.unary_stream(f"/{SERVICE}/Pull")
            call = method(request.SerializeToString(), metadata=dialer.metadata)
            while (data := await asyncio.wait_for(call.read(), _PATIENCE)) != grpc.aio.EOF:
                frame = pb.RelayFrame.FromString(data)
                if frame.HasField("refusal"):
                    retry = frame.refusal.code == pb.Refusal.CODE_UNAVAILABLE
                    failure = UnreachableError if retry else RefusedError
                    raise failure(printable(frame.refusal.reason))
                yield frame
    except TimeoutError:
        raise UnreachableError(f"{relay.name} went silent.") from None
    except DecodeError:
        raise PayloadError("a frame that does not parse") from None
    raise UnreachableError(f"{relay.name} ended the call before the model was whole.")


async def download(
    dialer: Dialer, relay: Target, request: pb.PullRequest, most_bytes: int
) -> Payload:
    """Downloads a node's export, a run's result, or parts of the log's snapshot."""
    collector, body = Collector(f"downloading the model from {relay.name}"), None
    async with aclosing(pulled_frames(dialer, relay, request)) as frames:
        while body is None:
            frame = await anext(frames)
            if (chunk := frame.log.snapshot if frame.HasField("log") else frame.chunk).data:
                body = collector.add(chunk, most_bytes)
            elif frame.log.HasField("tip"):
                raise UnreachableError(f"{relay.name} has just replaced its snapshot. Try again.")
    return body
