"""The admin's calls: the fleet's status, a new plan, and the nodes' models."""

import asyncio
from functools import cached_property
from typing import Any

import grpc
import safetensors.numpy
from google.protobuf.message import Message
from safetensors import SafetensorError

from beer_flwr.core.layout import Array
from beer_flwr.errors import BeerError, PayloadError, RefusedError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.channels import SERVICE, Dialer
from beer_flwr.protocol.plans import LONGEST_SILENCE
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable
from beer_flwr.wire.parcels import Assembly

_CALL_SECONDS = 10
# A file may hold float64, integer buffers and a tied tensor's other names.
_EXPORT_BYTES_PER_VALUE = 32
_EXPORT_SLACK_BYTES = 64 << 20


class UnreachableError(BeerError):
    """A relay or a node did not answer."""


class Admin:
    def __init__(self, bundle: Bundle, *, insecure: bool = False) -> None:
        self._bundle = bundle
        self._dialer = Dialer(bundle, insecure=insecure)
        self._addresses = {relay.name: relay.address for relay in bundle.manifest.relays}

    @cached_property
    def revision(self) -> int:
        """Of the plan that `beer init` wrote last."""
        return self._bundle.plan().revision

    async def status(self) -> pb.StatusResponse:
        return pb.StatusResponse.FromString(await self._ask("Status", pb.StatusRequest()))

    async def apply(self, *, replace_run: bool = False) -> list[str]:
        request = pb.ApplyRequest(plan=self._bundle.plan(), replace_run=replace_run)
        return list(pb.ApplyResponse.FromString(await self._ask("Apply", request)).changes)

    async def pull(self, node: pb.NodeStatus, model_size: int) -> tuple[int, dict[str, Array]]:
        """The round and the tensors of a connected node's model."""
        if node.relay not in self._addresses:
            raise UnreachableError(f"{node.name} is not connected to a relay of this bundle.")
        limit = model_size * _EXPORT_BYTES_PER_VALUE + _EXPORT_SLACK_BYTES
        async with self._dialer.channel(node.relay, self._addresses[node.relay]) as channel:
            request = pb.PullRequest(node=node.name).SerializeToString()
            method: Any = channel.unary_stream(f"/{SERVICE}/Pull")
            try:
                assembly = await _receive(method(request, metadata=self._dialer.metadata), limit)
                tensors = safetensors.numpy.load(assembly.parcel.parts[0].tobytes())
            except grpc.aio.AioRpcError as error:
                raise await self._failure(node.relay, error) from None
            except TimeoutError:
                raise UnreachableError(f"{node.relay} went silent.") from None
            except (PayloadError, SafetensorError, KeyError) as error:
                raise UnreachableError(f"{node.name} sent no usable model ({error}).") from None
        return assembly.parcel.header.export.round, tensors

    async def _ask(self, method: str, request: Message) -> bytes:
        coordinator = self._bundle.manifest.relays[0]
        async with self._dialer.channel(coordinator.name, coordinator.address) as channel:
            call: Any = channel.unary_unary(f"/{SERVICE}/{method}")
            try:
                answer: bytes = await call(
                    request.SerializeToString(),
                    timeout=_CALL_SECONDS,
                    metadata=self._dialer.metadata,
                )
            except grpc.aio.AioRpcError as error:
                raise await self._failure(coordinator.name, error) from None
        return answer

    async def _failure(self, relay: str, error: grpc.aio.AioRpcError) -> BeerError:
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            return RefusedError(f"{relay} refused: {printable(error.details() or '')}")
        address = self._addresses[relay]
        cause = await self._dialer.explain(address, error)
        return UnreachableError(f"cannot reach {relay} at {address}: {cause}")


async def _receive(call: Any, limit: int) -> Assembly:
    assembly = None
    while (data := await asyncio.wait_for(call.read(), 2 * LONGEST_SILENCE)) is not grpc.aio.EOF:
        frame = pb.RelayFrame.FromString(data)
        if frame.HasField("refusal"):
            retry = frame.refusal.code == pb.Refusal.CODE_UNAVAILABLE
            raise (UnreachableError if retry else RefusedError)(printable(frame.refusal.reason))
        if frame.chunk.HasField("header"):
            if len(frame.chunk.header.sizes) != 1 or frame.chunk.header.sizes[0] > limit:
                raise PayloadError("far more than the model's size")
            assembly = Assembly(frame.chunk)
        if assembly and frame.HasField("chunk") and assembly.add(frame.chunk):
            return assembly
    raise PayloadError("it was cut short")
