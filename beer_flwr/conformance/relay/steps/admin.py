"""Steps of the admin, and those in which its plan reaches the subject by another way."""

from copy import copy
from functools import partial
from typing import Literal

import grpc
from google.protobuf.message import Message

from beer_flwr.conformance.fleet import Signing
from beer_flwr.conformance.relay.steps.nodes import Certificate
from beer_flwr.conformance.relay.steps.peer import PeerSteps
from beer_flwr.conformance.relay.watch import PlayedNode, StreamParty
from beer_flwr.conformance.script import (
    QUIET_SECONDS,
    describe,
    fill,
    matches,
    parse,
    require,
    require_equal,
    require_fields,
)
from beer_flwr.conformance.streams import ScriptedStream
from beer_flwr.net.channels import SERVICE
from beer_flwr.wire import beer_pb2 as pb

_CHALLENGE = b"a conformance case"


class AdminSteps(PeerSteps):
    def do_hand_plan(
        self,
        party: StreamParty,
        revision: int,
        signing: Signing = "right",
        whole: bool = True,
        **changes: str,
    ) -> None:
        """A node or the other relay sends a plan. One that is not `whole` is a charter alone."""
        counts = signing == "right" and whole and revision > self.plan.revision
        signed = self.fleet.signed(self._revise(revision, counts, **changes), signing)
        if not whole:
            signed.ClearField("plan")
        party.stream.send(plan=signed)

    async def do_apply(
        self,
        revision: int,
        outcome: Literal["changed", "unchanged", "denied"],
        replace_run: bool = False,
        dry_run: bool = False,
        certificate: Certificate = "own",
        signing: Signing = "right",
        **changes: str,
    ) -> None:
        plan = self._revise(revision, outcome == "changed" and not dry_run, **changes)
        signed = self.fleet.signed(plan, signing)
        if dry_run:
            signed = pb.SignedPlan(plan=signed.plan)
        request = pb.ApplyRequest(plan=signed, replace_run=replace_run, dry_run=dry_run)
        answer = await self._call("Apply", request, certificate, denied=outcome == "denied")
        told = list(parse(pb.ApplyResponse, answer).changes)
        require(bool(told) == (outcome == "changed"), None, f"a plan that is {outcome}", told)

    async def do_expect_status(self, name: str, **wanted: str) -> None:
        """Asks for the status, and again until the coordinator has heard what the node has sent."""
        for _ in range(round(self.settings.timeout / QUIET_SECONDS) + 1):
            status = parse(pb.StatusResponse, await self._call("Status", pb.StatusRequest(), "own"))
            names = [node.name for node in status.nodes]
            require_equal(sorted(names), self.plan.nodes[:], None, "the nodes")
            node = status.nodes[names.index(name)]
            seen = describe(status) | describe(node)
            seen["neighbours"] = ",".join(sorted(node.neighbours))
            if matches(seen, wanted):
                return
            await self.within(QUIET_SECONDS)
        require_fields(seen, wanted, f"the status of {name} to have")

    async def do_status_is_denied(self, certificate: Certificate) -> None:
        await self._call("Status", pb.StatusRequest(), certificate, denied=True)

    def do_pull(self, name: str, certificate: Certificate = "own") -> None:
        """Asks for a node's model, on a new stream whose label is `admin`."""
        pull = self._channel(certificate, "admin", "admin").unary_stream(f"/{SERVICE}/Pull")
        request = pb.PullRequest(node=name, challenge=_CHALLENGE)
        self.admin = StreamParty("admin")
        self.admin.stream = ScriptedStream(pull(request.SerializeToString()), pb.NodeFrame)
        self.spawn(self.admin.stream.run(partial(self.watch, self.to_admin, self.admin)))

    async def do_export(self, node: PlayedNode) -> None:
        """Answers an ExportWanted, after sending an export that nobody has asked for."""
        asked = node.stream.frames["export_wanted"]
        [pull, *_] = await self.until(
            lambda: [each.pull for each in asked if each.pull and each.challenge == _CHALLENGE],
            f"an ExportWanted for {node.label}, with a number and the challenge",
        )
        for number in (pull + 1, pull):
            for chunk in self._chunks(node, 100, pieces=3):
                chunk.pull = number
                self._emit(node, chunk, omit="serial")
                if number == pull:
                    self.admin.due[""].append(chunk)

    def _revise(self, revision: int, counts: bool, revoke: str = "", **fields: str) -> pb.Plan:
        """The plan with these changes. If it `counts`, it is the fleet's from now on."""
        plan = fill(copy(self.plan), {"revision": revision, **fields})
        self.fleet.enrol(plan, [name for name in plan.nodes if name != revoke], self.edges)
        if counts:
            self.plan = plan
            self.do_stop_writing(*(node for node in self.nodes.values() if node.name == revoke))
        return plan

    async def _call(
        self, method: str, request: Message, certificate: Certificate, *, denied: bool = False
    ) -> bytes:
        channel = self._channel(certificate, "admin", "admin")
        call = channel.unary_unary(f"/{SERVICE}/{method}")(request.SerializeToString())
        code = self.spawn(call.code())
        await self.until(code.done, f"an answer to {method}")
        due = grpc.StatusCode.PERMISSION_DENIED if denied else grpc.StatusCode.OK
        require_equal(code.result().name, due.name, None, f"{method} to end with")
        return b"" if denied else bytes(await call)
