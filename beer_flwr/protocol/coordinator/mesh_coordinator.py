"""The coordinator of the mesh: it keeps a leader in place, and admits those who have caught up."""

from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.coordinator.coordinator import Coordinator
from beer_flwr.protocol.coordinator.leadership import Leadership
from beer_flwr.protocol.coordinator.register import Dismiss
from beer_flwr.protocol.coordinator.steering import (
    is_change_due,
    reschedule,
    steer_mesh,
)
from beer_flwr.protocol.coordinator.wiring import wire_tree
from beer_flwr.protocol.log.store import LogStore
from beer_flwr.wire import beer_pb2 as pb


class MeshCoordinator(Coordinator):
    """Besides the nodes' reports, it goes by its relay's copy of the log, `store`."""

    def __init__(
        self, state: pb.RelayState, roll: Roll, dismiss: Dismiss, now: float, store: LogStore
    ) -> None:
        super().__init__(state, roll, dismiss, now)
        self._leadership = Leadership(state, self.register, store)

    def _has_finished(self, old: pb.Membership, now: float, *, goes_on: bool) -> bool:
        return not goes_on and self._leadership.has_finished(old, now)

    def _regroup(self, old: pb.Membership, new: pb.Membership, now: float) -> None:
        plan, register, leadership = self.plan, self.register, self._leadership
        aggregators = leadership.keep_aggregators(old, now)
        present, layout = self._take_attendance(now)
        # The leader would go on without those who have just lost their streams.
        here = {n for n in present if plan.patient or self.attendance[n].relays}
        new.paused = self._why_no_quorum(here)
        if not self.state.signed.log_keys:
            new.paused = (
                "its plan is from an earlier release, with no key for the log. Run `beer apply`."
            )
        leader, seed = old.leader if old.leader in aggregators else "", False
        if not leader and not new.paused and not self._members:
            new.paused = self._why_await(present, now)
        if not leader and not new.paused:
            leader, seed, new.paused = leadership.choose_leader(present, aggregators)
        if leader and not self._election.settle(new, layout, now):
            leader = ""
        joining = leadership.joining(present) | {leader} if self._members and not seed else present
        register.admit(new, joining if leader else set(), now)
        self._arrange(old, new, leader, aggregators)
        if not (leader and layout):
            return
        if seed:
            self._log_seed(leader)
        is_new = leader != old.leader or leader not in aggregators
        if is_change_due(plan, new):
            wanted, known = self._election.wanted(new), self.attendance[leader]
            if is_new:
                reschedule(plan, new, wanted, known.report.round)
            else:
                steer_mesh(plan, new, wanted, known.report, old.version if old.paused else -1)
        has_lost_one = len(aggregators) < sum(each.aggregates for each in old.members)
        if is_new or has_lost_one or new.recipe != old.recipe or leadership.is_term_stale(old, now):
            leadership.begin_term(new, seed=seed, is_new=is_new)
        leadership.instruct(old, new, layout, now)

    def _arrange(
        self, old: pb.Membership, new: pb.Membership, leader: str, aggregators: list[str]
    ) -> None:
        """Gives the members of `new` their roles, and their links in a tree under the leader."""
        new.leader, tree = leader, []
        del new.links[:]
        if leader:
            tree, fit = [*dict.fromkeys([leader, *aggregators])], self._leadership.reserves()
            tree = wire_tree(old, new, tree, fit, self._disputes.to_reopen)
        for member in new.members:
            member.aggregates = self._members[member.name].aggregates = member.name in tree
