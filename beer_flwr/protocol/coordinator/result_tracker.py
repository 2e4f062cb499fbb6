"""What the coordinator notes about the fleet's models: the best, their keeper, and missing data."""

from collections.abc import Mapping
from copy import deepcopy

from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.protocol.coordinator.ranking import rank
from beer_flwr.protocol.results import holds, may_leave_results
from beer_flwr.wire import beer_pb2 as pb


def track_results(
    state: pb.RelayState, attendance: Mapping[str, Attendance], new: pb.Membership | None
) -> pb.Membership | None:
    """Adds the evaluations and absences to `new`, or else to a copy of the standing membership.

    It returns None if there is no `new` and nothing to add.
    """
    old, base = state.membership, new or state.membership
    members = {m.name: attendance[m.name] for m in base.members if m.name in attendance}
    # Copying a large membership costs far more than finding that nothing has changed.
    draft = pb.Membership(ended=base.ended, recipe=base.recipe, evaluations=base.evaluations)
    rank(state.plan, draft, members)
    if draft.evaluations != base.evaluations:
        new = new or deepcopy(old)
        new.evaluations.CopyFrom(draft.evaluations)
        new.version += 1
    if new and not old.ended:
        _count_absences(state, attendance, new)
        new.keeper = _keeper(state.plan, new, members) if new.ended else ""
    return new


def _count_absences(
    state: pb.RelayState, attendance: Mapping[str, Attendance], new: pb.Membership
) -> None:
    """Counts the rounds since the standing membership against the nodes that it lacks."""
    old, members = state.membership, {member.name for member in state.membership.members}
    reported = [attendance[name].report.round for name in members & attendance.keys()]
    # A relay that has just restarted has no reports, but it has stored the newest checkpoint.
    reached = min(max(state.newest_checkpoint, *reported) if reported else 0, old.recipe.rounds)
    if reached > old.counted_to:
        for name in set(state.plan.nodes) - members:
            new.absences[name] += reached - old.counted_to
        new.counted_to = reached


def _keeper(plan: pb.Plan, ended: pb.Membership, members: Mapping[str, Attendance]) -> str:
    """The member to ask for the results: one with the best model too, or the leader."""
    able = {
        name: known.report
        for name, known in members.items()
        if known.relays and known.report.deposits and known.report.final
        if may_leave_results(name, plan, ended.recipe)
    }
    best = ended.evaluations.best.round
    return max(able, key=lambda name: (holds(able[name], best), name == ended.leader), default="")
