"""The admin's calls: the fleet's status, a new plan, and the nodes' models."""

import asyncio
import math
import secrets
from contextlib import suppress
from functools import partial
from typing import Any

import safetensors.numpy
from google.protobuf.message import Message
from safetensors import SafetensorError

from beer_flwr.core.layout import Array
from beer_flwr.errors import PayloadError, RefusedError, UnreachableError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.certificates import public_key
from beer_flwr.fleet.relays import Target, dial_order
from beer_flwr.net.channels import SERVICE, Dialer
from beer_flwr.net.downloads import download, first_answer
from beer_flwr.protocol.charter import export_signer, open_plan
from beer_flwr.protocol.identity import coordinator_of
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable
from beer_flwr.wire.exports import export_head, most_export_bytes, open_export

_STRAGGLER_SECONDS = 2  # for other relays, once one has answered
_CALL_SECONDS = 10


class Admin:
    """Calls the relays with an admin bundle. `plan` is the one that `beer init` wrote last."""

    def __init__(self, bundle: Bundle, *, insecure: bool = False) -> None:
        self.bundle = bundle
        self.plan = bundle.plan()
        self.dialer = Dialer(bundle, insecure=insecure)
        self._applied = bundle.applied_plan()
        # A relay that the plan drops serves until the plan is applied.
        relays = {relay.name: relay for relay in (*self._applied.relays, *self.plan.relays)}
        self._targets = dial_order([*relays.values()], bundle.relays)
        self._found: dict[str, Target] = {}

    @property
    def relays(self) -> list[Target]:
        """Every address of every relay. Those that have answered come first."""
        return [*dict.fromkeys([*self._found.values(), *self._targets])]

    async def status(self, *, with_plan: bool = False) -> pb.StatusResponse:
        """The coordinator's status, or else what the other relays know together."""
        answers = await self._ask_around(pb.StatusRequest(with_plan=with_plan))
        best = max(answers, key=lambda each: (each.revision, each.relays[0] == each.coordinator))
        if best.relays[0] != best.coordinator:
            reported = {n.name: n for a in answers for n in a.nodes if n.HasField("report")}
            for node in best.nodes:
                node.CopyFrom(reported.get(node.name, node))
            best.relays[1:] = sorted(
                {n for each in answers for n in each.relays} - {best.relays[0]}
            )
        return best

    def live_plan(self, status: pb.StatusResponse) -> pb.Plan:
        """The plan in a status. Raises RefusedError unless this fleet's admin has signed it."""
        try:
            return open_plan(status.plan, public_key(self.bundle.authority))
        except PayloadError as error:
            raise RefusedError(f"{status.relays[0]} has sent {error}.") from None

    async def apply(self, request: pb.ApplyRequest, coordinator: str) -> list[str]:
        """Sends a plan to its coordinator, and returns the changes that it makes.

        The coordinator passes it on. The other relays get it too, in case they are cut off.
        """
        answer = await self._ask_relay(coordinator, "Apply", request)
        others = () if request.dry_run else {each.name for each in self._targets} - {coordinator}
        calls = (self._ask_relay(name, "Apply", request) for name in others)
        with suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*calls, return_exceptions=True), _STRAGGLER_SECONDS
            )
        return [*map(printable, pb.ApplyResponse.FromString(answer).changes)]

    async def pull(
        self, node: pb.NodeStatus, status: pb.StatusResponse, round_: int = 0
    ) -> tuple[int, dict[str, Array]]:
        """The round and the tensors of a connected node's newest model, or of the one of `round_`.

        Raises PayloadError if the node has answered, but with no usable model.
        """
        if all(target.name != node.relay for target in self._targets):
            raise UnreachableError(f"{node.name} is not connected to a relay of this bundle.")
        if node.relay not in self._found:
            await self._ask_relay(node.relay, "Status", pb.StatusRequest())
        request = pb.PullRequest(node=node.name, challenge=secrets.token_bytes(16), round=round_)
        head, tensors = await self.export(self._found[node.relay], request, status)
        if (head.name, head.challenge) != (node.name, request.challenge):
            raise PayloadError("the answer to another request")
        return head.round, tensors

    async def export(
        self, relay: Target, request: pb.PullRequest, status: pb.StatusResponse
    ) -> tuple[pb.Export, dict[str, Array]]:
        """Downloads and opens a model, after checking its run, its round and its signer."""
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
        """Asks all relays at once, until the plan's coordinator answers or the rest are late."""
        answers: list[pb.StatusResponse] = []

        async def ask(relay: Target) -> None:
            answer = pb.StatusResponse.FromString(await self._ask("Status", request, relay))
            is_enough = answer.relays[0] == answer.coordinator == coordinator_of(self.plan)
            answers.append(answer)
            until = asyncio.get_running_loop().time() + (0 if is_enough else _STRAGGLER_SECONDS)
            patience.reschedule(min(until, patience.when() or math.inf))

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                errors = await asyncio.gather(*map(ask, self._targets), return_exceptions=True)
        if not answers:
            refusals = (error for error in errors if isinstance(error, RefusedError))
            raise next(refusals, UnreachableError("\n".join(dict.fromkeys(map(str, errors)))))
        return answers

    async def _ask_relay(self, name: str, method: str, request: Message) -> bytes:
        addresses = (target for target in self.relays if target.name == name)
        return await first_answer(addresses, partial(self._ask, method, request))

    async def _ask(self, method: str, request: Message, relay: Target) -> bytes:
        async with self.dialer.calling(relay) as channel:
            call: Any = channel.unary_unary(f"/{SERVICE}/{method}")
            answer: bytes = await call(
                request.SerializeToString(), timeout=_CALL_SECONDS, metadata=self.dialer.metadata
            )
        self._found[relay.name] = relay
        return answer
