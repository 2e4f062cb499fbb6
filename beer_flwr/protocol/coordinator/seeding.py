"""Which node's model a fleet without a round goes on from, or what it waits for."""

from collections.abc import Mapping

from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.text import some
from beer_flwr.wire import beer_pb2 as pb


def choose_seed(plan: pb.Plan, group: set[str], attendance: Mapping[str, Attendance]) -> str:
    """The node with the newest model, if any. At round 0, it must hold any `start-from` model."""
    online = {n: attendance[n].report for n in plan.nodes if n in group and attendance[n].can_join}
    # An older run's model will do only if no absent node can have a newer run's.
    is_everyone = len(online) == len(plan.nodes)
    standing = {
        name: (report.round, -report.origin.rank, report.origin.round)
        for name, report in online.items()
        if report.round
        or not plan.HasField("start")
        or (report.HasField("origin") and (is_everyone or not report.origin.rank))
    }
    return max(standing, key=standing.__getitem__, default="")


def why_not_seed(
    state: pb.RelayState, group: set[str], attendance: Mapping[str, Attendance]
) -> str:
    """What the fleet must wait for before a node of `group` may seed it, if anything."""
    plan, newest, start = state.plan, state.newest_checkpoint, state.plan.start
    seed = choose_seed(plan, group, attendance)
    if seed and attendance[seed].report.round >= newest - plan.checkpoint_rounds:
        return ""
    if newest or not plan.HasField("start"):
        return (
            f"the run had reached round {newest}, and no node here holds a model that new. "
            "Waiting for one that does."
        )
    if start.runs:
        absent = some(name for name in plan.nodes if name not in group)
        return (
            f"the run starts from the model of run {start.runs[0]}, which no node here holds. "
            + (f"Waiting for {absent}." if absent else "Name a file in training.start-from.")
        )
    return (
        f"the run starts from {start.name}, which no node here holds. Waiting for "
        f"{' or '.join(start.holders) or 'a node'}, with the bundle that `beer init` wrote last."
    )
