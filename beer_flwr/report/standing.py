"""What a relay's status says of the run and of each node, for `beer status` and Prometheus."""

from collections import defaultdict

from beer_flwr.report.verdict import bytes_by_role
from beer_flwr.wire import beer_pb2 as pb

RUN_STATES = ("starting", "training", "paused", "ended")
NODE_STATES = ("computing", "waiting", "joining", "finished", "disconnected", "outside", "absent")
STRAYS = "{} finished with another model than the rest. Check the client that runs there."

_ACTIVITIES = {
    pb.Report.ACTIVITY_COMPUTING: "computing",
    pb.Report.ACTIVITY_WAITING: "waiting",
    pb.Report.ACTIVITY_FINISHED: "finished",
}


def run_state(status: pb.StatusResponse) -> str:
    if status.ended:
        return "ended"
    if not status.HasField("recipe"):
        return "starting"
    return "paused" if status.paused else "training"


def fleet_round(status: pb.StatusResponse) -> int | None:
    """The round of the member that is furthest behind."""
    rounds = (node.report.round for node in status.nodes if node.member and node.report.has_round)
    return min(rounds, default=None)


def node_state(node: pb.NodeStatus, ended: bool) -> str:
    if ended and node.member:
        return "finished"
    if not node.relay:
        return "disconnected" if node.member else "absent"
    return _ACTIVITIES.get(node.report.activity, "joining") if node.member else "outside"


def holding_up(status: pb.StatusResponse) -> list[str]:
    """The nodes that others wait for.

    Reports differ in age, so a node may have passed the round in which another awaited it.
    """
    awaited_in: dict[str, int] = {}
    for node in status.nodes:
        for name in node.report.waiting_for if node.member and node.relay else ():
            awaited_in[name] = max(node.report.round, awaited_in.get(name, 0))
    return [
        node.name
        for node in status.nodes
        if node.holding_up and node.report.round <= awaited_in.get(node.name, node.report.round)
    ]


def has_diverged(notice: str) -> bool:
    return "it diverged" in notice


def clipped(status: pb.StatusResponse) -> set[str]:
    """The members that are clipped. Their aggregators are asked too, as a client may not tell."""
    members = {node.name: node for node in status.nodes if node.member}
    return {
        name
        for name, node in members.items()
        if node.report.health.clipped
        or (node.parent in members and name in members[node.parent].report.health.clipped_members)
    }


def aggregators(status: pb.StatusResponse) -> list[str]:
    """The members that sum updates, with the leader first."""
    names = [node.name for node in status.nodes if node.member and node.aggregates]
    return sorted(names, key=lambda name: name != status.leader)


def traffic(status: pb.StatusResponse) -> dict[str, tuple[int, int]] | None:
    """The bytes that an ordinary member, the busiest aggregator and the mean member report."""
    reports = [(node.aggregates, node.report) for node in status.nodes]
    members, aggregators = (
        [(r.bytes_sent, r.bytes_received) for role, r in reports if role == kind and r.bytes_sent]
        for kind in (False, True)
    )
    return bytes_by_role(members, aggregators) or None


def final_models(status: pb.StatusResponse) -> list[list[str]]:
    """The finished nodes, grouped by the digests of their models. The leader's group is first."""
    groups = defaultdict(list)
    for node in status.nodes:
        if node.report.digest and node.report.round >= status.recipe.rounds:
            groups[node.report.digest].append(node.name)
    return sorted(groups.values(), key=lambda names: (status.leader not in names, -len(names)))


def strays(status: pb.StatusResponse) -> list[str]:
    """The members that have finished with another model than the fleet's."""
    return [name for group in final_models(status)[1:] for name in group]
