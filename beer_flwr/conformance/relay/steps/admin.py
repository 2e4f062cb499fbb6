"""Steps of the admin."""

import os
from functools import partial
from typing import Literal

import grpc
from google.protobuf.message import Message

from beer_flwr.conformance.relay.steps.nodes import Certificate
from beer_flwr.conformance.relay.steps.plans import PlanSteps
from beer_flwr.conformance.relay.watch import Party
from beer_flwr.conformance.script import QUIET_SECONDS, describe, matches, parse, require, show
from beer_flwr.conformance.stage import Signing
from beer_flwr.conformance.streams import Stream, cut
from beer_flwr.net.channels import SERVICE
from beer_flwr.wire import beer_pb2 as pb

_CHALLENGE = b"a conformance case"


class AdminSteps(PlanSteps):
    async def do_expect_status(self, label: str, **wanted: str) -> None:
        """Asks again until the coordinator has taken in what the node has sent."""
        for _ in range(round(self.settings.timeout / QUIET_SECONDS) + 1):
            status = parse(pb.StatusResponse, await self._ask("Status", pb.StatusRequest(), "own"))
            names = [node.name for node in status.nodes]
            require(sorted(names) == self.plan.nodes, None, f"the nodes {self.plan.nodes}", names)
            node = status.nodes[names.index(label)]
            seen = describe(node.report) | describe(status) | describe(node)
            seen["neighbours"] = ",".join(sorted(node.neighbours))
            if matches(seen, wanted):
                return
            await self.within(QUIET_SECONDS)
        require(False, None, f"the status of {label} to have {show(wanted)}", seen)

    async def do_status_is_denied(self, certificate: Certificate) -> None:
        await self._ask("Status", pb.StatusRequest(), certificate, denied=True)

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
        signed = self.stage.signed(plan, signing)
        if dry_run:
            signed = pb.SignedPlan(plan=signed.plan)
        request = pb.ApplyRequest(plan=signed, replace_run=replace_run, dry_run=dry_run)
        answer = await self._ask("Apply", request, certificate, denied=outcome == "denied")
        told = list(parse(pb.ApplyResponse, answer).changes)
        require(bool(told) == (outcome == "changed"), None, f"a plan that is {outcome}", told)

    def do_pull(self, name: str, certificate: Certificate = "own") -> None:
        """The stream's label is `admin`."""
        channel = self._channel(certificate, "admin", "admin")
        request = pb.PullRequest(node=name, challenge=_CHALLENGE).SerializeToString()
        stream = Stream(channel.unary_stream(f"/{SERVICE}/Pull")(request), pb.NodeFrame)
        self.admin = Party("admin", stream)
        self.spawn(stream.run(partial(self.to_admin, self.admin)))

    async def do_export(self, label: str) -> None:
        """Answers an ExportWanted, after sending an export that nobody asked for."""
        node = self.nodes[label]

        [wanted, *_] = await self.until(
            lambda: [w for w in node.got("export_wanted") if w.pull and w.challenge == _CHALLENGE],
            f"an ExportWanted for {label}, with a number and the challenge",
        )
        for number in (wanted.pull + 1, wanted.pull):
            node.serial += 1
            for chunk in cut(os.urandom(100), node.serial, pieces=3):
                chunk.pull = number
                node.stream.send(pb.NodeFrame(chunk=node.omissions.terse(chunk)))
                node.omissions.fill_in(chunk)
                if number == wanted.pull:
                    self.admin.due[""].append(chunk)

    async def _ask(
        self, method: str, request: Message, certificate: Certificate, *, denied: bool = False
    ) -> bytes:
        channel = self._channel(certificate, "admin", "admin")
        call = channel.unary_unary(f"/{SERVICE}/{method}")(request.SerializeToString())
        code = self.spawn(call.code())
        await self.until(code.done, f"an answer to {method}")
        due = grpc.StatusCode.PERMISSION_DENIED if denied else grpc.StatusCode.OK
        require(code.result() == due, None, f"{method} to end with {due.name}", code.result().name)
        return b"" if denied else bytes(await call)
