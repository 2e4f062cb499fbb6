"""The fleet as the admin sees it."""

from collections import defaultdict
from collections.abc import Mapping

from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.protocol.coordinator.steering import is_change_due
from beer_flwr.protocol.identity import coordinator_of
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout


def fleet_status(
    state: pb.RelayState, attendance: Mapping[str, Attendance], relays: list[str], now: float
) -> pb.StatusResponse:
    plan, membership = state.plan, state.membership
    if membership.run != plan.run:  # The coordinator has not taken up a new run yet.
        membership = pb.Membership()
    members = {member.name for member in membership.members}
    neighbours = defaultdict(list)
    for link in membership.links:
        neighbours[link.a].append(link.b)
        neighbours[link.b].append(link.a)
    parents = {link.b: link.a for link in membership.links if membership.recipe.mesh}
    aggregators = {member.name for member in membership.members if member.aggregates}
    waits = {
        name: known.report.waiting_for
        for name, known in attendance.items()
        if name in members and known.relays
    }
    awaited = set() if membership.ended else {peer for peers in waits.values() for peer in peers}

    standing = membership.evaluations
    status = pb.StatusResponse(
        run=plan.run,
        revision=plan.revision,
        paused=membership.paused,
        ended=membership.ended,
        relays=relays,
        coordinator=coordinator_of(plan),
        change_due=is_change_due(plan, membership),
        stop=plan.stop,
        leader=membership.leader,
        evaluation=standing.newest if standing.newest.round else None,
        best=standing.best if standing.best.round else None,
        best_by=standing.best_by,
    )
    if membership.HasField("recipe"):
        status.recipe.CopyFrom(membership.recipe)
        status.model_size = decode_layout(membership.layout).total_size
    for name in plan.nodes:
        known = attendance.get(name)
        status.nodes.add(
            name=name,
            member=name in members,
            relay=min(known.relays, default="") if known else "",
            report=known.report if known and known.report.ByteSize() else None,
            last_contact_seconds=now - known.heard_at if known else None,
            holding_up=name in awaited and name in members and not waits.get(name),
            notice=membership.notices.get(name, ""),
            neighbours=neighbours[name],
            aggregates=name in aggregators,
            parent=parents.get(name),
        )
    return status
