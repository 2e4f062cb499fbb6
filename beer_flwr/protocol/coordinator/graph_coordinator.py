"""The coordinator of a graph: it links the largest group that can train, and picks its seed."""

from beer_flwr.protocol.coordinator.coordinator import Coordinator
from beer_flwr.protocol.coordinator.seeding import choose_seed, why_not_seed
from beer_flwr.protocol.coordinator.steering import (
    is_change_due,
    reschedule,
    steer,
)
from beer_flwr.protocol.coordinator.wiring import wire_graph
from beer_flwr.protocol.graph import groups, links_among, pair
from beer_flwr.wire import beer_pb2 as pb


class GraphCoordinator(Coordinator):
    """A member of a graph gets its model from a neighbour, so any node can join at once."""

    def _has_finished(self, old: pb.Membership, now: float, *, goes_on: bool) -> bool:
        finished = all(
            self.attendance[n].has_finished(m, old.era) for n, m in self._members.items()
        )
        if finished and goes_on:
            self._members.clear()  # They begin again, from the final model.
        return finished

    def _regroup(self, old: pb.Membership, new: pb.Membership, now: float) -> None:
        plan, register = self.plan, self.register
        present, layout = self._take_attendance(now)
        planned = {pair(plan.nodes[e.a], plan.nodes[e.b]): e.weight for e in plan.edges}
        links = links_among(present, planned, plan.bridge)
        awaiting = self._why_await(present, now)

        def obstacle(group: set[str]) -> str:
            """Why the group cannot train, if it cannot."""
            if (no_quorum := self._why_no_quorum(group)) or self._has_round(group):
                return no_quorum
            return awaiting or why_not_seed(self.state, group, self.attendance)

        group = max(
            groups(present, links),
            key=lambda group: (not obstacle(group), self._has_round(group), len(group)),
            default=set(),
        )
        new.paused = obstacle(group)
        has_round = self._has_round(group) and (new.paused or not self._has_newer_model(group))
        for name in present - group:
            register.notices[name] = "no link leads from it to the nodes that train"
            register.evict(name, register.notices[name])
        if not has_round:
            # One may have taken a round and not yet said so. New incarnations make all drop it.
            self._members.clear()
        seed = "" if has_round or new.paused else choose_seed(plan, group, self.attendance)
        if seed and self._election.settle(new, layout, now):
            register.admit(new, group, now, seed)
            self._log_seed(seed)
        else:
            register.admit(new, group if has_round else set(), now)
        # A run keeps its gamma. If a changed graph calls for less, the weights make up for it.
        if new.members and new.recipe.gamma:
            gamma = self._election.wanted(new).gamma
            links = {ends: w * min(1, gamma / new.recipe.gamma) for ends, w in links.items()}
        wire_graph(old, new, links, self._disputes.to_reopen)
        if new.members and is_change_due(plan, new):
            self._steer(old, new)

    def _steer(self, old: pb.Membership, new: pb.Membership) -> None:
        wanted = self._election.wanted(new)
        reports = [self.attendance[member.name].report_as(member) for member in new.members]
        if seed := next((m for m in new.members if m.seed and m not in old.members), None):
            after = self.attendance[seed.name].report.round
            seed.reopens = self._members[seed.name].reopens = after == new.recipe.rounds + 1
            reschedule(self.plan, new, wanted, after)
        else:
            steer(self.plan, new, wanted, reports, old.version if old.paused else -1)

    def _has_newer_model(self, group: set[str]) -> bool:
        """Whether a node that we never knew brings back progress that the fleet had lost."""
        rounds = [self.attendance[name].report.round for name in self._members]
        reached = max([self.state.newest_checkpoint, *rounds]) + 2 * self.plan.checkpoint_rounds
        last = self.state.membership.recipe.rounds + 1
        strangers = group - self.register.ever_admitted
        return any(reached < self.attendance[name].report.round <= last for name in strangers)

    def _has_round(self, group: set[str]) -> bool:
        return any(
            self.attendance[name].may_have_round(self._members[name])
            for name in group & self._members.keys()
        )
