from collections import Counter

import pytest

from beer_flwr.wire import beer_pb2 as pb
from tests.protocol.schedules import FAULTS, run_schedule
from tests.protocol.world import World

REACHED = ["flows compared", "mesh rounds", "mean", "sum", "log snapshot", "fault of an aggregator"]


@pytest.mark.parametrize("first", [0, 150])
def test_fleets_come_through_random_faults(first):
    seen = sum(map(run_schedule, range(first, first + 150)), Counter())
    # The schedules are worth something only if they reach these states.
    for event in [*FAULTS, "gap", "duplicate", "dense model", "dense snapshot", *REACHED]:
        assert seen[event], event


def test_a_seed_replays_its_schedule():
    assert run_schedule(1) == run_schedule(1)


def test_a_node_returns_to_the_live_epoch_after_a_lagging_relay_showed_it_a_dead_one():
    world = World(nodes=3, training={"rounds": 200}).start()
    world.reach(0, 5)
    live = world[0].node.view
    dead = pb.View(run=live.run, revision=live.revision, epoch=7, version=7)
    world[0].hear(pb.RelayFrame(view=dead))
    assert not world[0].node.has_round
    world.finish()
    assert world.seen["back in an epoch"] and world.members == [0, 1, 2]
