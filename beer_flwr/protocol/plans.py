"""Replacing the plan of a running fleet."""

from beer_flwr.protocol.identity import Identity, Refuse, coordinator_of
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_training

SHORTEST_SILENCE = 3.0
LONGEST_SILENCE = 10.0
BEATS_PER_SILENCE = 4
LIVE_KEYS = ("rounds", "lr", "schedule")  # A run goes on when these keys of [training] change.


def silence_seconds(grace: float) -> float:
    """How long a stream may be silent: short enough to reconnect within `grace`."""
    return min(LONGEST_SILENCE, max(SHORTEST_SILENCE, grace / 3))


def is_under_way(run: pb.Membership | pb.StatusResponse) -> bool:
    return run.HasField("recipe") and not run.ended


def review(new: pb.Plan, state: pb.RelayState, *, replace_run: bool) -> list[str]:
    """What the requested plan would change, in words. Raises Refuse if it must not be applied."""
    old = state.plan
    if new == old:
        return []
    if new.revision <= old.revision:
        raise Refuse(pb.Refusal.CODE_VERSION, outdated_bundle(old, new))
    if new.run != old.run and is_under_way(state.membership) and not replace_run:
        raise Refuse(
            pb.Refusal.CODE_VERSION,
            f"this plan starts a new run, and run {old.run} has not ended. "
            "Wait for it, or let `beer apply --replace-run` stop it first.",
        )
    return _changes(old, new) or ["change the fleet's graph or settings"]


def moved_relays(old: pb.Plan, new: pb.Plan) -> dict[str, str]:
    """The new address of each relay that the new plan moves, by its name."""
    before = {relay.name: relay.address for relay in old.relays}
    return {r.name: r.address for r in new.relays if before.get(r.name, r.address) != r.address}


def outdated_bundle(live: pb.Plan, offered: pb.Plan) -> str:
    """The message for an admin whose bundle does not follow from the fleet's plan."""
    which = "plan" if offered.revision != live.revision else "another plan"
    lacks = ", which does not follow from it" if offered.revision > live.revision else ""
    return (
        f"the fleet has plan {live.revision}, and this admin bundle has {which} "
        f"{offered.revision}{lacks}. Use the copy of the admin bundle that changed the fleet last. "
        "If that is lost, `beer apply --replace-plan` gives the fleet this copy's settings."
    )


def _changes(old: pb.Plan, new: pb.Plan) -> list[str]:
    changes = [f"start run {new.run}"] if new.run != old.run else []
    was, now = _settings(old), _settings(new)
    for key in was:
        if was[key] != now[key] and (new.run == old.run or key not in LIVE_KEYS):
            changes.append(f"change {key} from {was[key]} to {now[key]}")
    if new.has_log_keys and not old.has_log_keys:
        changes.append("give the nodes the key to the log")
    if new.stop and not old.stop:
        changes.append(f"stop run {new.run}")
    for verb, plan, other in (("revoke", old, new), ("add", new, old)):
        changes += [
            f"{verb} {Identity(holder, None).name}"
            for holder in sorted(plan.roster)
            if plan.roster[holder] != other.roster.get(holder)
        ]
    changes += [f"move {name} to {address}" for name, address in moved_relays(old, new).items()]
    if new.term != old.term:
        changes.append(f"make {coordinator_of(new)} the coordinator")
    return changes


def _settings(plan: pb.Plan) -> dict[str, object]:
    """The settings that can change during a run, in the words of a fleet file."""
    training = decode_training(plan.training)
    values = {key: getattr(training, key) for key in LIVE_KEYS} | {
        "topology": plan.topology or "a list of edges",
        "aggregators": f"[{', '.join(plan.aggregators)}]" if plan.aggregators else None,
        "pace": "slowest" if plan.patient else "typical",
        "grace": f"{plan.grace_seconds:g}",
        "stall": f"{plan.stall_seconds:g}",
        "min-nodes": plan.min_nodes,
        "checkpoint-rounds": None if plan.may_skip_checkpoints else plan.checkpoint_rounds,
        "evaluate-every": plan.evaluate_every if plan.HasField("evaluate_every") else None,
        "best-by": plan.best_by or None,
        "deposit": "false" if plan.no_deposit else "true" if plan.eager_deposit else None,
    }
    return {key: "auto" if value is None else value for key, value in values.items()}
