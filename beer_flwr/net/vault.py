"""A relay's store of the final and the best model. Both are sealed: it cannot read them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from beer_flwr.core.layout import Payload
from beer_flwr.errors import BeerError, PayloadError
from beer_flwr.fleet.relays import targets
from beer_flwr.fleet.storage import write_atomically
from beer_flwr.net.channels import Dialer
from beer_flwr.net.export_calls import PATIENCE_SECONDS, download, most_export_bytes
from beer_flwr.protocol.handover import STORED, UNDER_WAY, ticket_bytes
from beer_flwr.protocol.identity import Identity, Refuse, Role
from beer_flwr.protocol.relay import Relay
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import Assembly, cut
from beer_flwr.wire.codec import decode_layout
from beer_flwr.wire.exports import export_head

log = logging.getLogger(__name__)

_FORMAT = b"beer deposit 1\n"  # before the export's own bytes
_LOOK_SECONDS, _RETRY_SECONDS = 0.2, 10


class Vault:
    """Each deposit replaces the last of its kind."""

    def __init__(self, relay: Relay, folder: Path, identify: Callable[[Any], Identity]) -> None:
        self._relay, self._folder, self._identify = relay, folder, identify
        self._taking = asyncio.Lock()

    def handlers(self) -> dict[str, Any]:
        return {
            "Deposit": grpc.stream_unary_rpc_method_handler(self._deposit),
            "Collect": grpc.unary_stream_rpc_method_handler(
                self._collect, pb.CollectRequest.FromString, pb.RelayFrame.SerializeToString
            ),
        }

    async def keep_copying(self, dialer: Dialer) -> None:
        """From the relay that took a deposit, so that it outlasts that one."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            handover = self._relay.state.membership.handover
            if handover.state == STORED and not self._is_current(self._read(best=False)):
                await self._copy(dialer)

    async def _copy(self, dialer: Dialer) -> None:
        others = [each for each in self._relay.state.plan.relays if each.name != self._relay.name]
        for target in [target for each in others for target in targets(each)]:
            with suppress(BeerError):
                final = await download(dialer, target, pb.CollectRequest(), self._values)
                if not self._is_current(final):
                    continue
                with suppress(BeerError):
                    request = pb.CollectRequest(best=True)
                    await self._store(await download(dialer, target, request, self._values))
                await self._store(final)
                return
        await asyncio.sleep(_RETRY_SECONDS)

    async def _deposit(self, _: object, context: Any) -> bytes:
        identity = self._identify(context)
        try:
            identity.require("node", self._relay.state.plan)
            async with self._taking:
                handover = self._relay.state.membership.handover
                if (handover.state, handover.node) != (UNDER_WAY, identity.name):
                    raise PayloadError("a deposit that nobody has asked for")
                body = await self._assemble(identity, context)
                if not self._is_current(body):
                    raise PayloadError("a deposit for another run or ticket")
                await self._store(body)
        except (BeerError, DecodeError, TimeoutError) as error:
            log.warning("took no deposit from %s: %s", identity.name, error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.DepositResponse().SerializeToString()

    async def _assemble(self, identity: Identity, context: Any) -> Payload:
        assembly = None
        while (
            data := await asyncio.wait_for(context.read(), PATIENCE_SECONDS)
        ) is not grpc.aio.EOF:
            # An upload can take hours, and the next deposit waits for it.
            identity.require("node", self._relay.state.plan)
            if self._relay.state.membership.handover.node != identity.name:
                raise PayloadError("a deposit that another node has been asked for since")
            chunk = pb.Chunk.FromString(data)
            assembly = assembly or Assembly(chunk, most_export_bytes(self._values))
            if assembly.add(chunk):
                return assembly.body
        raise PayloadError("a deposit that was cut short")

    async def _collect(
        self, request: pb.CollectRequest, context: Any
    ) -> AsyncIterator[pb.RelayFrame]:
        identity = self._identify(context)
        allowed: list[Role] = ["relay"] if request.best else ["relay", "node"]
        role: Role = next((each for each in allowed if identity.has_role(each)), "admin")
        try:
            identity.require(role, self._relay.state.plan)
            if (body := self._read(best=request.best)) is None:
                raise Refuse(pb.Refusal.CODE_UNAVAILABLE, f"{self._relay.name} has none.")
        except Refuse as error:
            yield pb.RelayFrame(refusal=error.refusal)
            return
        for chunk in cut([body], 1):
            yield pb.RelayFrame(chunk=chunk)

    @property
    def _values(self) -> int:
        return decode_layout(self._relay.state.membership.layout).total_size

    def _is_current(self, body: Payload | None) -> bool:
        membership = self._relay.state.membership
        with suppress(PayloadError):
            head = pb.Export() if body is None else export_head(body)
            wanted = membership.run, membership.handover.node, ticket_bytes(membership.handover)
            return (head.run, head.name, head.challenge) == wanted
        return False

    def _path(self, *, best: bool) -> Path:
        return self._folder / f"{'best' if best else 'final'}.sealed"

    def _read(self, *, best: bool) -> Payload | None:
        with suppress(OSError, ValueError):
            content = np.memmap(self._path(best=best), np.uint8, "r")
            if content[: len(_FORMAT)].tobytes() == _FORMAT:
                return content[len(_FORMAT) :]
        return None

    async def _store(self, body: Payload) -> None:
        head = export_head(body)
        path = self._path(best=head.best)
        await asyncio.to_thread(write_atomically, path, [_FORMAT, body.data], private=True)
        log.info("stored the %s model, of round %d, sealed", path.stem, head.round)
