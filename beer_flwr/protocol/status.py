"""The fleet as the admin sees it."""

from collections import defaultdict

from beer_flwr.protocol.coordinator import Coordinator
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout


def fleet_status(coordinator: Coordinator, relays: list[str], now: float) -> pb.StatusResponse:
    plan, membership = coordinator.plan, coordinator.state.membership
    members = {member.name for member in membership.members}
    neighbours = defaultdict(list)
    for link in membership.links:
        neighbours[link.a].append(link.b)
        neighbours[link.b].append(link.a)
    waits = {
        name: known.report.waiting_for
        for name, known in coordinator.attendance.items()
        if name in members and known.relays and known.report
    }
    awaited = set() if membership.ended else {peer for peers in waits.values() for peer in peers}

    status = pb.StatusResponse(
        run=plan.run,
        revision=plan.revision,
        paused=membership.paused,
        ended=membership.ended,
        relays=relays,
    )
    if membership.HasField("recipe"):
        status.recipe.CopyFrom(membership.recipe)
        status.model_size = sum(tensor.size for tensor in decode_layout(membership.layout).tensors)
    for name in plan.nodes:
        known = coordinator.attendance.get(name)
        status.nodes.add(
            name=name,
            member=name in members,
            relay=min(known.relays, default="") if known else "",
            report=known.report if known else None,
            last_contact_seconds=now - known.heard_at if known else None,
            holding_up=name in awaited and name in members and not waits.get(name),
            notice=membership.notices.get(name, ""),
            neighbours=neighbours[name],
        )
    return status
