"""What the coordinator notes about the fleet's models: the best, their keeper, and missing data."""

from collections import Counter
from collections.abc import Mapping
from copy import copy

from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.protocol.coordinator.ranking import rank
from beer_flwr.protocol.results import holds, may_leave_results
from beer_flwr.wire import beer_pb2 as pb

_MOST_NAMED = 8


class ResultTracker:
    def __init__(self, state: pb.RelayState, attendance: Mapping[str, Attendance]) -> None:
        self._state, self._attendance = state, attendance

    def update(self, new: pb.Membership | None) -> pb.Membership | None:
        """Adds the evaluations and absences to `new`, or else to the standing membership.

        It returns None if there is no `new` and nothing to add.
        """
        old, attendance = self._state.membership, self._attendance
        base = new or old
        members = {m.name: attendance[m.name] for m in base.members if m.name in attendance}
        # Copying a large membership costs far more than finding that nothing has changed.
        draft = pb.Membership(ended=base.ended, recipe=base.recipe, evaluations=base.evaluations)
        rank(self._state.plan, draft, members)
        if draft.evaluations != base.evaluations:
            new = new or copy(old)
            new.evaluations.CopyFrom(draft.evaluations)
            new.version += 1
        if new and not old.ended:
            self._count_absences(old, new)
            new.keeper = self._keeper(new, members) if new.ended else ""
        return new

    def _count_absences(self, old: pb.Membership, new: pb.Membership) -> None:
        """Counts the rounds since the last call against the nodes that were away."""
        rounds = (self._attendance[m.name].round for m in old.members if m.name in self._attendance)
        if (furthest := max(rounds, default=None)) is None:
            return
        reached = min(furthest, old.recipe.rounds)
        if reached > old.counted_to:
            for name in set(self._state.plan.nodes) - {member.name for member in old.members}:
                new.absences[name] += reached - old.counted_to
            new.counted_to = reached

    def _keeper(self, ended: pb.Membership, members: Mapping[str, Attendance]) -> str:
        """The member to ask for the results: one with the best model too, or the leader."""
        able = {
            name: known.report
            for name, known in members.items()
            if known.relays and known.report and known.report.deposits and known.report.final
            if may_leave_results(name, self._state.plan, ended.recipe)
        }
        best = ended.evaluations.best.round
        return max(
            able, key=lambda name: (holds(able[name], best), name == ended.leader), default=""
        )


def longest_absences(membership: pb.Membership) -> dict[str, int]:
    """The rounds missed by the nodes that were away longest, once the run has ended."""
    return dict(Counter(membership.absences if membership.ended else {}).most_common(_MOST_NAMED))
