"""Steps in which the admin signs a new plan, or a relay lies about the plan."""

from copy import copy
from itertools import combinations
from typing import Literal

from beer_flwr.conformance.client.process import Process
from beer_flwr.conformance.client.recipes import NAME
from beer_flwr.conformance.client.steps.views import ViewSteps
from beer_flwr.conformance.client.watch import NAMES, N
from beer_flwr.conformance.fleet import Signing
from beer_flwr.conformance.script import fill, require_equal
from beer_flwr.protocol.charter import Roll
from beer_flwr.wire import beer_pb2 as pb

Lie = Literal["unintroduced", "session", "key", "credentials", "repeated", "unplanned", "ordinary"]


class PlanSteps(ViewSteps[N]):
    def do_plan(
        self, revoke: str = "", neighbours: str = "", view: bool = True, **fields: str
    ) -> None:
        """Signs the next revision. With `neighbours`, the subject has only these planned."""
        plan = fill(self.plan, {"revision": self.plan.revision + 1, **fields})
        names = [name for name in plan.nodes if name != revoke]
        planned = {NAME, *(neighbours.split(",") if neighbours else names)}
        pairs = [pair for pair in combinations(names, 2) if NAME not in pair or {*pair} <= planned]
        self.fleet.enrol(plan, names, [(a, b, 0.1) for a, b in pairs if not self.recipe.mesh])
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
        self.fleet.move_relay()
        self.do_plan()

    async def do_renew_relay(self) -> None:
        """A plan revokes the relay's certificate, so the subject has to leave the stream."""
        self.call.may_end = True
        self.fleet.renew_relay(self.plan.revision + 1)
        self.do_plan()
        await self.until(lambda: self.call.ended, "the end of the stream", lambda: "it is open")

    def do_false_neighbour(self, name: str, lie: Lie) -> None:
        """Sends a view with a link to `name`, which the subject must not follow."""
        told = Process(name, self.fleet.keys(name, "node")).introduction(Roll(self.plan))
        stranger = self.fleet.foreign_keys(name, "node")
        if lie in ("key", "credentials"):
            told.credentials.CopyFrom(Process(name, stranger).keyring.credentials)
        if lie == "key":
            entry = pb.Entry(name=name, key=self.fleet.point(stranger))
            told.proof.entry = entry.SerializeToString()
        if lie != "unintroduced":
            self.call.send(introduction=told)
        rule = {"unplanned": "W6", "ordinary": "Y6"}.get(lie, "W5")
        self._false_view(name, told.session ^ (lie == "session"), self.plan, rule)

    def do_false_plan(self, name: str, how: Signing | Literal["old"]) -> None:
        """Sends a plan that has all nodes, and under it a view with a link to `name`."""
        plan = copy(self.plan)
        self.fleet.enrol(plan, NAMES, [])
        plan.revision += -1 if how == "old" else 10
        self._send_plan(plan, "right" if how == "old" else how)
        for each in {name, *self.neighbours}:
            self.call.send(introduction=self.processes[each].introduction(Roll(plan)))
        self._false_view(name, self.processes[name].session, plan, "W2")

    async def do_expect_plan_back(self) -> None:
        plans = await self.until(
            lambda: self.call.frames["plan"], f"plan {self.plan.revision} back"
        )
        require_equal(plans.pop(), self._signed(self.plan), "W3", "the SignedPlan as it was sent,")

    def do_expect_revision(self) -> None:
        """The Hello of the present stream must name the newest plan."""
        require_equal(self.call.hello.revision, self.plan.revision, None, "a Hello of plan")

    def _false_view(self, name: str, session: int, plan: pb.Plan, rule: str) -> None:
        """Sends a view with a link that the rule forbids. On the mesh it leads to a new parent."""
        view, link = copy(self.view), self._draw()
        view.version, view.revision = link, plan.revision
        view.incarnation = view.incarnation or link
        view.recipe.CopyFrom(self.recipe)
        entry = view.neighbours.add(link=link, name=name, weight=0.1, session=session)
        if self.recipe.mesh:
            entry.kin, entry.aggregates = entry.KIN_PARENT, True
            del view.neighbours[:-1]
        self.forbidden[link] = rule
        self.call.send(view=view)
