"""What checkpoints may cost, on the simulated clock."""

import pytest

from beer_flwr.protocol.node.checkpoint_budget import CheckpointBudget
from tests.protocol.world import GRACE, World

ROUNDS = 39  # for which "auto" makes a checkpoint due in every round


def fleet(store_seconds, checkpoint_rounds="auto", topology="auto"):
    section = {"checkpoint_rounds": checkpoint_rounds, "topology": topology, "min_nodes": 1}
    world = World(nodes=len(store_seconds), training={"rounds": ROUNDS}, **section)
    for device, seconds in zip(world.devices.values(), store_seconds, strict=True):
        device.seconds, device.jitter, device.store_seconds = 0.5, 0, seconds
    return world.start()


@pytest.mark.parametrize("topology", ["auto", "ring"])
def test_slow_checkpoints_take_a_twentieth_of_the_time_and_quick_ones_are_all_kept(topology):
    world = fleet([0.3, 0.01], topology=topology)
    world.finish()
    slow, quick = world[0], world[1]
    *periodic, final = slow.stored
    assert final == quick.stored[-1] >= ROUNDS
    allowed = 1 + 0.05 * slow.now()
    assert allowed - 0.6 < 0.3 * len(periodic) <= allowed
    assert quick.stored[: ROUNDS - 1] == list(range(1, ROUNDS))


def test_a_number_in_the_fleet_file_holds_at_any_cost():
    world = fleet([2], checkpoint_rounds=10)
    world.finish()
    assert world[0].stored[:3] == [10, 20, 30]


def test_a_clean_stop_is_never_skipped():
    world = fleet([2])
    world.reach(0, 9)
    assert world[0].stored == [1]
    world[0].stop(politely=True)
    assert world[0].stored == [1, 9]


def test_a_large_model_skips_even_its_first_checkpoint_in_a_short_run():
    budget = CheckpointBudget(model_bytes=4 * 82_000_000)
    budget.begin(1000)
    assert not budget.allows(1060)
    assert budget.allows(1100)


@pytest.mark.parametrize("topology", ["auto", "ring"])
def test_a_node_that_skipped_can_restart_the_fleet_alone(topology):
    world = fleet([0.3, 0.01], topology=topology)
    world.reach(0, 20)
    world.until(lambda: world[0].node.round > world[0].stored[-1] + 3)
    for each in (world[0], world[1], world.relays["relay-0"]):
        each.stop()
    world.relays["relay-0"].start()
    world[0].start()
    world.run(4 * GRACE)
    assert world.members == [0]


def test_a_node_that_left_a_graph_long_ago_still_cannot():
    world = fleet([0.3, 0.3], topology="ring")
    world.reach(0, 5)
    world[0].stop()
    world.reach(1, 30)
    world[1].stop()
    world[0].start()
    world.run(4 * GRACE)
    assert world.members == []
    assert "no node here holds a model that new" in world.membership.paused
