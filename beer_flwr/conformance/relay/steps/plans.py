"""Steps in which a signed plan reaches the subject: from the admin, a node or the other relay."""

from copy import copy

from beer_flwr.conformance.relay.steps.nodes import NodeSteps
from beer_flwr.conformance.script import fill
from beer_flwr.conformance.stage import Signing
from beer_flwr.wire import beer_pb2 as pb


class PlanSteps(NodeSteps):
    def do_hand_plan(
        self,
        label: str,
        revision: int,
        signing: Signing = "right",
        whole: bool = True,
        **changes: str,
    ) -> None:
        """From a node or from `peer`. One that is not `whole` is a charter alone."""
        counts = signing == "right" and whole and revision > self.plan.revision
        signed = self.stage.signed(self._revise(revision, counts, **changes), signing)
        if not whole:
            signed.ClearField("plan")
        frame = pb.PeerFrame if label == "peer" else pb.NodeFrame
        self.parties[label].stream.send(frame(plan=signed))

    def _revise(
        self,
        revision: int,
        counts: bool,
        revoke: str = "",
        run: str | None = None,
        promote: str | None = None,
        stop: str = "false",
        **training: str,
    ) -> pb.Plan:
        """If it `counts`, it is the fleet's plan from now on."""
        plan = copy(self.plan)
        self.stage.enrol(plan, [name for name in plan.nodes if name != revoke], self.edges)
        plan.revision, plan.run, plan.stop = revision, run or plan.run, stop == "true"
        if promote:
            plan.coordinator, plan.term = promote, revision
        fill(plan.training, training)
        if counts:
            self.plan = plan
            if revoke in self.nodes:
                self.do_doom(revoke)
        return plan
