"""Replacing the plan of a running fleet."""

from beer_flwr.protocol.identity import Identity, Refuse
from beer_flwr.wire import beer_pb2 as pb

SHORTEST_SILENCE = 3.0
LONGEST_SILENCE = 10.0


def silence_seconds(grace: float) -> float:
    """How long a stream may be silent: short enough to reconnect within `grace`."""
    return min(LONGEST_SILENCE, max(SHORTEST_SILENCE, grace / 3))


def review(request: pb.ApplyRequest, state: pb.RelayState) -> list[str]:
    """What the requested plan would change, in words. Raises Refuse if it must not be applied."""
    old, new = state.plan, request.plan
    if new == old:
        return []
    if new.revision <= old.revision:
        raise Refuse(
            pb.Refusal.CODE_VERSION,
            f"the fleet has plan {old.revision}, and this admin bundle has plan {new.revision}. "
            "Use the bundle that `beer init` wrote last.",
        )
    under_way = state.membership.HasField("recipe") and not state.membership.ended
    if new.run != old.run and under_way and not request.replace_run:
        raise Refuse(
            pb.Refusal.CODE_VERSION,
            f"this plan starts a new run, and run {old.run} has not ended. "
            "Wait for it, or end it with `beer apply --replace-run`.",
        )
    changes = [f"started run {new.run}"] if new.run != old.run else []
    for verb, plan, other in (("revoked", old, new), ("added", new, old)):
        changes += [
            f"{verb} {Identity(holder, None).name}"
            for holder in sorted(plan.roster)
            if plan.roster[holder] != other.roster.get(holder)
        ]
    return changes or ["changed the fleet's graph or settings"]
