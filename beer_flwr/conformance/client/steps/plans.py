"""Steps in which the admin signs a new plan, or a relay lies about the plan."""

from copy import copy
from itertools import combinations
from typing import Literal

from beer_flwr.conformance.client.process import Process
from beer_flwr.conformance.client.recipes import NAME
from beer_flwr.conformance.client.steps.stream import introduction
from beer_flwr.conformance.client.steps.views import ViewSteps
from beer_flwr.conformance.client.watch import NAMES, N
from beer_flwr.conformance.script import fill, require
from beer_flwr.conformance.stage import Signing
from beer_flwr.protocol.charter import Roll
from beer_flwr.wire import beer_pb2 as pb

Lie = Literal["unintroduced", "session", "key", "credentials", "repeated", "unplanned", "ordinary"]


class PlanSteps(ViewSteps[N]):
    def do_plan(
        self, revoke: str = "", neighbours: str = "", view: bool = True, **fields: str
    ) -> None:
        """Signs the next revision. With `neighbours`, the subject has only these planned."""
        plan, names = self.plan, [name for name in self.plan.nodes if name != revoke]
        planned = {NAME, *(neighbours.split(",") if neighbours else names)}
        pairs = [pair for pair in combinations(names, 2) if NAME not in pair or {*pair} <= planned]
        self.stage.enrol(plan, names, [(a, b, 0.1) for a, b in pairs if not self.recipe.mesh])
        fill(plan, {"revision": str(plan.revision + 1), **fields})
        self.view.revision, self.view.run = plan.revision, plan.run
        for process in self.processes.values():
            process.rekey()
        for neighbour in self.neighbours.values():
            neighbour.inbox.clear()
        self._send_plan(plan)
        if revoke in self.neighbours:
            self.do_links(*self.neighbours.keys() - {revoke})
        elif view:
            self.do_view()

    def do_move_relay(self) -> None:
        self.stage.move_relay()
        self.do_plan()

    async def do_renew_relay(self) -> None:
        """The subject has to leave the stream, whose certificate is now a revoked one."""
        self.call.may_end = True
        self.stage.renew_relay(self.plan.revision + 1)
        self.do_plan()
        await self.until(lambda: self.call.ended, "the end of the stream", lambda: "it is open")

    def do_false_neighbour(self, name: str, lie: Lie) -> None:
        """Sends a view with a link to `name`, which the subject must not follow."""
        process = Process(self.stage.keys(name, "node"))
        told = introduction(Roll(self.plan), name, process)
        stranger = self.stage.foreign_keys(name, "node")
        if lie in ("key", "credentials"):
            told.credentials.CopyFrom(Process(stranger).keyring.credentials)
        if lie == "key":
            told.proof.entry = pb.Entry(
                name=name, key=self.stage.point(stranger)
            ).SerializeToString()
        if lie != "unintroduced":
            self._send(introduction=told)
        session = process.session ^ (lie == "session")
        self._false_view(
            name, session, self.plan, {"unplanned": "W6", "ordinary": "Y6"}.get(lie, "W5")
        )

    def do_false_plan(self, name: str, how: Signing | Literal["old"]) -> None:
        """Sends a plan that has all nodes, and under it a view with a link to `name`."""
        plan = copy(self.plan)
        self.stage.enrol(plan, NAMES, [])
        plan.revision += -1 if how == "old" else 10
        self._send_plan(plan, "right" if how == "old" else how)
        for each in {name, *self.neighbours}:
            self._send(introduction=introduction(Roll(plan), each, self.processes[each]))
        self._false_view(name, self.processes[name].session, plan, "W2")

    async def do_expect_plan_back(self) -> None:
        await self.until(lambda: "plan" in self.call.frames, f"plan {self.plan.revision} back")
        seen = self.call.frames.pop("plan")
        require(seen == self._signed(self.plan), "W3", "the SignedPlan as it was sent", seen)

    def do_expect_revision(self) -> None:
        """The Hello of the present stream must name the newest plan."""
        seen = self.call.hello.revision
        require(seen == self.plan.revision, None, f"a Hello of plan {self.plan.revision}", seen)

    def _false_view(self, name: str, session: int, plan: pb.Plan, rule: str) -> None:
        """On a graph the link is one more. On the mesh it leads to the subject's new parent."""
        view, link = copy(self.view), self._draw()
        view.version, view.revision, view.incarnation = (
            link,
            plan.revision,
            view.incarnation or link,
        )
        view.recipe.CopyFrom(self.recipe)
        entry = pb.Neighbour(link=link, name=name, weight=0.1, session=session)
        if self.recipe.mesh:
            entry.kin, entry.aggregates = entry.KIN_PARENT, True
            view.ClearField("neighbours")
        view.neighbours.append(entry)
        self.forbidden[link] = rule
        self._send(view=view)
