"""The coordinator of a graph: it links the largest group that can train, and picks its seed."""

from beer_flwr.protocol.coordinator.coordinator import Coordinator
from beer_flwr.protocol.coordinator.seeding import choose_seed, why_not_seed
from beer_flwr.protocol.coordinator.steering import (
    is_change_due,
    reschedule,
    steer,
)
from beer_flwr.protocol.coordinator.wiring import rewire
from beer_flwr.protocol.graph import groups, links_among, pair
from beer_flwr.wire import beer_pb2 as pb


class GraphCoordinator(Coordinator):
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

        def merit(group: set[str]) -> tuple[bool, bool, int]:
            has_round = self._has_round(group)
            can_start = has_round or self._why_not_seed(group, present) is None
            return len(group) >= register.quorum and can_start, has_round, len(group)

        group = max(groups(present, links), key=merit, default=set())
        can_train, has_round, _ = merit(group)
        has_round &= not (can_train and self._has_newer_model(group))
        new.paused = self._why_no_quorum(group)
        if not new.paused and not can_train:
            new.paused = self._why_not_seed(group, present) or ""

        for name in present - group:
            register.notices[name] = "no link leads from it to the nodes that train"
            register.evict(name, register.notices[name])
        seed = None
        if not has_round:
            # One may have taken a round and not yet said so. New incarnations make all drop it.
            self._members.clear()
            seed = choose_seed(plan, group, self.attendance) if can_train else None
        if seed and not self._settle(new, layout, group, now):
            seed = None
        register.admit(new, group if has_round or seed else set(), seed, now)
        # A run keeps its gamma. If a changed graph calls for less, the weights make up for it.
        if new.members and new.recipe.gamma:
            gamma = self._election.wanted(new).gamma
            links = {ends: w * min(1, gamma / new.recipe.gamma) for ends, w in links.items()}
        rewire(old, new, links, self._disputes.to_reopen)
        self._disputes.to_reopen = set()
        self._post_notices(new)
        self._steer(old, new)

    def _steer(self, old: pb.Membership, new: pb.Membership) -> None:
        if not (new.members and is_change_due(self.plan, new)):
            return
        wanted = self._election.wanted(new)
        reports = [self.attendance[member.name].report_as(member) for member in new.members]
        if seed := next((m for m in new.members if m.seed and m not in old.members), None):
            after = self.attendance[seed.name].round
            seed.reopens = self._members[seed.name].reopens = after == new.recipe.rounds + 1
            reschedule(self.plan, new, wanted, after)
        else:
            steer(self.plan, new, wanted, reports, old.version if old.paused else -1)
        self._log_change(new)

    def _has_newer_model(self, group: set[str]) -> bool:
        """Whether a node that we never knew brings back progress that the fleet had lost."""
        rounds = [self.attendance[name].round for name in self._members]
        reached = max([self.state.newest_checkpoint, *rounds]) + 2 * self.plan.checkpoint_rounds
        last = self.state.membership.recipe.rounds + 1
        strangers = group - self.register.ever_admitted
        return any(reached < self.attendance[name].round <= last for name in strangers)

    def _has_round(self, group: set[str]) -> bool:
        return any(
            self.attendance[name].may_have_round(self._members[name])
            for name in group & self._members.keys()
        )

    def _why_not_seed(self, group: set[str], present: set[str]) -> str | None:
        return self._why_await(present) or why_not_seed(self.state, group, self.attendance)
