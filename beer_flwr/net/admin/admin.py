"""The admin's calls: the fleet's status, a new plan, and the nodes' models."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import grpc
import safetensors.numpy
from google.protobuf.message import Message
from safetensors import SafetensorError

from beer_flwr.core.layout import Array
from beer_flwr.errors import BeerError, PayloadError, RefusedError
from beer_flwr.errors import UnreachableError as UnreachableError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.relays import Target, itinerary
from beer_flwr.net.channels import SERVICE, Dialer, describe
from beer_flwr.net.downloads import download
from beer_flwr.protocol.charter import export_signer
from beer_flwr.protocol.identity import coordinator_of
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable
from beer_flwr.wire.exports import export_head, most_export_bytes, open_export

_STRAGGLER_SECONDS = 2  # for other relays, once one has answered
_CALL_SECONDS = 10


class Admin:
    def __init__(self, bundle: Bundle, *, insecure: bool = False) -> None:
        self.bundle = bundle
        self.plan = bundle.plan()  # that `beer init` wrote last
        self.dialer = Dialer(bundle, insecure=insecure)
        # A relay that the plan drops serves until the plan is applied.
        self._applied = bundle.applied_plan()
        relays = {relay.name: relay for relay in (*self._applied.relays, *self.plan.relays)}
        self._targets = itinerary([*relays.values()], bundle.relays)
        self._found: dict[str, Target] = {}

    async def status(self, *, with_plan: bool = False) -> pb.StatusResponse:
        """The coordinator's, or else what the other relays know together."""
        answers = await self._ask_around(pb.StatusRequest(with_plan=with_plan))
        best = max(answers, key=lambda each: (each.revision, _is_coordinators(each)))
        if not _is_coordinators(best):
            reported = {n.name: n for a in answers for n in a.nodes if n.HasField("report")}
            for node in best.nodes:
                node.CopyFrom(reported.get(node.name, node))
            up = sorted({name for each in answers for name in each.relays} - {best.relays[0]})
            best.relays[1:] = up
        return best

    async def apply(self, request: pb.ApplyRequest, coordinator: str) -> list[str]:
        """To that relay, which passes the plan on, and to the others in case it cannot."""
        answer = await self._ask_relay(coordinator, "Apply", request)
        if not request.dry_run:
            others = {target.name for target in self._targets} - {coordinator}
            calls = (self._ask_relay(name, "Apply", request) for name in others)
            with suppress(TimeoutError):
                async with asyncio.timeout(_STRAGGLER_SECONDS):
                    await asyncio.gather(*calls, return_exceptions=True)
        return [*map(printable, pb.ApplyResponse.FromString(answer).changes)]

    @property
    def relays(self) -> list[Target]:
        """Those that have answered come first."""
        return [*dict.fromkeys([*self._found.values(), *self._targets])]

    async def pull(
        self, node: pb.NodeStatus, status: pb.StatusResponse, kept: int = 0
    ) -> tuple[int, dict[str, Array]]:
        """The round and the tensors of a connected node's model, or of the one that it has `kept`.

        Raises PayloadError if the node has answered, but with no usable model.
        """
        if all(target.name != node.relay for target in self._targets):
            raise UnreachableError(f"{node.name} is not connected to a relay of this bundle.")
        if node.relay not in self._found:
            await self._ask_relay(node.relay, "Status", pb.StatusRequest())
        request = pb.PullRequest(node=node.name, challenge=secrets.token_bytes(16), round=kept)
        head, tensors = await self.export(self._found[node.relay], request, status)
        if (head.name, head.challenge) != (node.name, request.challenge):
            raise PayloadError("the answer to another request")
        return head.round, tensors

    async def export(
        self, relay: Target, request: pb.PullRequest, status: pb.StatusResponse
    ) -> tuple[pb.Export, dict[str, Array]]:
        """One that a node on the roster has signed, of the run and the round that are asked for."""
        body = await download(self.dialer, relay, request, most_export_bytes(status.model_size))
        head = export_head(body)
        if (head.run, head.round) != (status.run, request.round or head.round):
            raise PayloadError("the model of another run or round")
        try:
            sender = export_signer(head, self.plan)
        except PayloadError:
            sender = export_signer(head, self._applied)
        try:
            file = open_export(body, sender, self.bundle.keys.signer)
            return head, safetensors.numpy.load(file.tobytes())
        except (SafetensorError, KeyError):
            raise PayloadError("an export that holds no model") from None

    async def _ask_around(self, request: pb.StatusRequest) -> list[pb.StatusResponse]:
        """Until the plan's coordinator has answered as such, or all relays have had their time."""
        calls = [asyncio.create_task(self._ask(each, "Status", request)) for each in self._targets]
        answers: list[pb.StatusResponse] = []
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as patience:
                    for call in asyncio.as_completed(calls):
                        with suppress(BeerError):
                            answers.append(last := pb.StatusResponse.FromString(await call))
                            if last.relays[0] == last.coordinator == coordinator_of(self.plan):
                                break
                            now = asyncio.get_running_loop().time()
                            patience.reschedule(patience.when() or now + _STRAGGLER_SECONDS)
        finally:
            for task in calls:
                task.cancel()
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
        if not answers:
            raise _together(each for each in outcomes if isinstance(each, BeerError))
        return answers

    async def _ask_relay(self, name: str, method: str, request: Message) -> bytes:
        known = [self._found[name]] if name in self._found else []
        failures = []
        for target in dict.fromkeys(known + [t for t in self._targets if t.name == name]):
            try:
                return await self._ask(target, method, request)
            except UnreachableError as error:
                failures.append(error)
        raise _together(failures)

    async def _ask(self, relay: Target, method: str, request: Message) -> bytes:
        async with self.dialer.channel(relay) as channel:
            call: Any = channel.unary_unary(f"/{SERVICE}/{method}")
            try:
                answer: bytes = await call(
                    request.SerializeToString(),
                    timeout=_CALL_SECONDS,
                    metadata=self.dialer.metadata,
                )
            except grpc.aio.AioRpcError as error:
                raise await self._failure(relay, error) from None
        self._found[relay.name] = relay
        return answer

    async def _failure(self, relay: Target, error: grpc.aio.AioRpcError) -> BeerError:
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            return RefusedError(f"{relay.name} refused: {printable(error.details() or '')}")
        cause = await self.dialer.explain(relay, error.details() or error.code().name)
        return UnreachableError(f"cannot reach {describe(relay)}: {cause}")


def _is_coordinators(status: pb.StatusResponse) -> bool:
    return status.relays[0] == status.coordinator


def _together(failures: Iterable[BeerError]) -> BeerError:
    errors = list(failures)
    refusals = (error for error in errors if isinstance(error, RefusedError))
    return next(refusals, UnreachableError("\n".join(dict.fromkeys(map(str, errors)))))
