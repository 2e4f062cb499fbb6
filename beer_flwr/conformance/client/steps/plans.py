"""Steps in which the admin signs a new plan, or a relay lies about the plan."""

from copy import copy
from itertools import combinations, count
from pathlib import Path
from typing import Literal

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.sealing import Process
from beer_flwr.conformance.client.steps.stream import introduction
from beer_flwr.conformance.client.steps.views import ViewSteps
from beer_flwr.conformance.client.watch import NAME, N
from beer_flwr.conformance.script import Settings, require
from beer_flwr.conformance.stage import Signing
from beer_flwr.protocol.charter import Roll
from beer_flwr.wire import beer_pb2 as pb

Lie = Literal["unintroduced", "session", "key", "credentials", "repeated", "unplanned"]


class PlanSteps(ViewSteps[N]):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self._first_plan = copy(self.plan)
        self._false_links = count(70)

    def do_plan(
        self,
        revoke: str | None = None,
        neighbours: str | None = None,
        bridge: bool = False,
        run: str | None = None,
        view: bool = True,
    ) -> None:
        """The next revision. With `neighbours` the subject has only these, and else all."""
        plan, names = self.plan, [name for name in self.plan.nodes if name != revoke]
        planned = {NAME, *(neighbours.split(",") if neighbours else names)}
        pairs = [pair for pair in combinations(names, 2) if NAME not in pair or {*pair} <= planned]
        self.stage.enrol(plan, names, [(a, b, 0.1) for a, b in pairs])
        plan.revision, plan.run, plan.bridge = plan.revision + 1, run or plan.run, bridge
        self.view.revision, self.view.run = plan.revision, plan.run
        for process in self.processes.values():
            process.rekey()
        for neighbour in self.neighbours.values():
            neighbour.inbox.clear()
        if not self.call:
            return
        self._send_plan(plan)
        if revoke in self.neighbours:
            self.do_links(*self.neighbours.keys() - {revoke})
        elif view:
            self._send_view()

    def do_move_relay(self) -> None:
        self.stage.move_relay()
        self.do_plan()

    async def do_renew_relay(self) -> None:
        """The subject has to leave the stream, whose certificate is now a revoked one."""
        self._stream.may_end = True
        self.stage.renew_relay(self.plan.revision + 1)
        self.do_plan()
        await self.until(lambda: self._stream.ended, "the end of the stream", lambda: "it is open")

    def do_false_neighbour(self, name: str, lie: Lie) -> None:
        """A view with one more link, which the subject must not follow."""
        roll, process = Roll(self.plan), Process(self.stage.keys(name, "node"))
        stranger = Process(self.stage.foreign_keys(name, "node"))
        told = introduction(roll, name, process)
        if lie in ("key", "credentials"):
            told.credentials.CopyFrom(stranger.credentials)
        if lie == "key":
            entry = pb.Entry(name=name, key=self.stage.point(stranger.keys))
            told.proof.entry = entry.SerializeToString()
        if lie != "unintroduced":
            self._introduce(told)
        session = process.session ^ (lie == "session")
        self._false_view(name, session, self.plan, "W6" if lie == "unplanned" else "W5")

    def do_false_plan(self, name: str, how: Signing | Literal["old"]) -> None:
        """One that has `name` as a neighbour, and a view under it. `old` is the case's first."""
        plan = copy(self._first_plan)
        plan.revision = plan.revision if how == "old" else self.plan.revision + 10
        self._send_plan(plan, "right" if how == "old" else how)
        roll = Roll(plan)
        for each in {name, *self.neighbours}:
            self._introduce(introduction(roll, each, self.processes[each]))
        self._false_view(name, self.processes[name].session, plan, "W2")

    async def do_expect_plan_back(self) -> None:
        call, due = self._stream, self.stage.signed(self.plan)
        await self.until(lambda: call.plan is not None, f"plan {self.plan.revision} back")
        if call.hello and call.hello.small_frames:
            due.ClearField("plan")
        require(call.plan == due, "W3", "the SignedPlan as it was sent", call.plan)
        call.plan = None

    def do_expect_revision(self) -> None:
        """In the Hello of the present stream."""
        seen = (self._stream.hello or pb.Hello()).revision
        require(seen == self.plan.revision, None, f"a Hello of plan {self.plan.revision}", seen)

    def _false_view(self, name: str, session: int, plan: pb.Plan, rule: str) -> None:
        view, link = copy(self.view), next(self._false_links)
        self.view.version += 1
        view.version, view.revision, view.era = self.view.version, plan.revision, link + 100
        view.incarnation = view.incarnation or view.version
        view.recipe.CopyFrom(self.recipe)
        view.neighbours.add(link=link, name=name, weight=0.1, session=session)
        self.forbidden |= {link: rule, view.era: rule}
        self._send(pb.RelayFrame(view=view))
