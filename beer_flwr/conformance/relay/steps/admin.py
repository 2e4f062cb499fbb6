"""Steps of the admin."""

from functools import partial
from typing import Literal

import grpc
import numpy as np
from google.protobuf.message import Message

from beer_flwr.conformance.relay.steps.nodes import Certificate, NodeSteps
from beer_flwr.conformance.relay.watch import Party
from beer_flwr.conformance.script import QUIET_SECONDS, describe, matches, parse, require, show
from beer_flwr.conformance.streams import Stream, cut
from beer_flwr.net.channels import SERVICE
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel


class AdminSteps(NodeSteps):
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
        revoke: str | None = None,
        run: str | None = None,
        replace_run: bool = False,
        certificate: Certificate = "own",
    ) -> None:
        plan = self._revised_plan(revision, revoke)
        plan.run = run or plan.run
        if outcome == "changed":
            for node in self.nodes.values():
                if run or node.name == revoke:
                    self._doom(node)
            self.plan = plan
        request = pb.ApplyRequest(plan=plan, replace_run=replace_run)
        answer = await self._ask("Apply", request, certificate, denied=outcome == "denied")
        changes = list(parse(pb.ApplyResponse, answer).changes)
        require(bool(changes) == (outcome == "changed"), None, f"a plan that is {outcome}", changes)

    def do_pull(self, name: str, certificate: Certificate = "own") -> None:
        """The stream's label is `admin`."""
        channel = self._channel(self._keys(certificate, "admin", "admin"))
        request = pb.PullRequest(node=name).SerializeToString()
        stream = Stream(channel.unary_stream(f"/{SERVICE}/Pull")(request), pb.NodeFrame)
        self.admin = Party("admin", stream)
        self.spawn(stream.run(partial(self.to_admin, self.admin)))

    async def do_export(self, label: str) -> None:
        """Answers an ExportWanted, after sending an export that nobody asked for."""
        node = self.nodes[label]

        def numbers() -> list[int]:
            return [f.export_wanted.pull for f in node.frames if f.export_wanted.pull]

        await self.until(numbers, f"an ExportWanted for {label}, with a nonzero number")
        for number in (numbers()[0] + 1, numbers()[0]):
            body = np.frombuffer(self._random.randbytes(100), np.uint8)
            node.serial += 1
            for chunk in cut(Parcel.of(pb.Header(export=pb.Export(round=4)), body), node.serial, 3):
                chunk.pull = number
                node.send(pb.NodeFrame(chunk=chunk))
                if number == numbers()[0]:
                    self._party("admin").due[""].append(chunk)

    async def _ask(
        self, method: str, request: Message, certificate: Certificate, *, denied: bool = False
    ) -> bytes:
        channel = self._channel(self._keys(certificate, "admin", "admin"))
        call = channel.unary_unary(f"/{SERVICE}/{method}")(request.SerializeToString())
        code = self.spawn(call.code())
        await self.until(code.done, f"an answer to {method}")
        due = grpc.StatusCode.PERMISSION_DENIED if denied else grpc.StatusCode.OK
        require(code.result() == due, None, f"{method} to end with {due.name}", code.result().name)
        return b"" if denied else bytes(await call)
