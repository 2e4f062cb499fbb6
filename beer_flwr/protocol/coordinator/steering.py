"""Changing the rounds, lr and schedule of a run that has begun, at a round that all agree on.

The coordinator pauses the fleet until every member has said where it stands. None has begun a
round beyond the one after the furthest, so the new schedule can start after that one.
"""

import logging
from collections.abc import Sequence

from beer_flwr.core.step.settings import Recipe
from beer_flwr.protocol.plans import LIVE_KEYS
from beer_flwr.text import assignments
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe, encode_recipe

log = logging.getLogger(__name__)

AGREEING = "the members agree on the round at which the plan's change begins."


def is_change_due(plan: pb.Plan, membership: pb.Membership) -> bool:
    """Whether the plan's training differs from the one that the run follows."""
    followed = membership.training == plan.training and membership.stop == plan.stop
    if membership.ended:
        return not followed and asks_for_more(plan, membership)
    return not followed and membership.HasField("recipe")


def asks_for_more(plan: pb.Plan, membership: pb.Membership) -> bool:
    return not plan.stop and plan.training.rounds > membership.recipe.rounds


def steer(
    plan: pb.Plan,
    new: pb.Membership,
    wanted: Recipe,
    reports: Sequence[pb.Report | None],
    paused: int,
) -> None:
    """Pauses a graph, and reschedules it once all members have seen the pause.

    `paused` is the standing view's version, if that is a pause.
    """
    furthest = max((each.round for each in reports if each and each.has_round), default=0)
    if furthest >= new.recipe.rounds:
        return  # It is too late for these rounds. More of them begin once all have finished.
    if all(each and each.version == paused for each in reports):
        reschedule(plan, new, wanted, furthest + 1)
    else:
        new.paused = new.paused or AGREEING


def steer_mesh(
    plan: pb.Plan, new: pb.Membership, wanted: Recipe, leader: pb.Report, paused: int
) -> None:
    """Does what `steer` does for the mesh, where only the leader has to stand still."""
    if leader.version == paused:
        reschedule(
            plan, new, wanted, min(max(leader.logged, new.leading.floor) + 1, new.recipe.rounds)
        )
    else:
        new.paused = new.paused or AGREEING


def reschedule(plan: pb.Plan, new: pb.Membership, wanted: Recipe, after: int) -> None:
    """Has the run follow `wanted` in the rounds beyond `after`."""
    recipe = decode_recipe(new.recipe)
    after = recipe.rounds if after == recipe.last_round else after  # Closing is no training.
    recipe = recipe.rescheduled(wanted, after, stop=plan.stop)
    log.info("the run now has %s", assignments({key: recipe.settings()[key] for key in LIVE_KEYS}))
    new.recipe.CopyFrom(encode_recipe(recipe))
    new.training.CopyFrom(plan.training)
    new.stop = plan.stop
