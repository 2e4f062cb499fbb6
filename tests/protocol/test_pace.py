"""Slow, frozen and crashing devices. The seconds here are those of the simulated clock."""

import numpy as np
import pytest

from tests.protocol.world import GRACE, STALL, World
from tests.support.quadratic import error

SIZE = 40
on_both = pytest.mark.parametrize("topology", ["auto", "ring"])


def fleet(topology="auto", rounds=200, nodes=5, training=(), **settings):
    training = {"rounds": rounds, "compressor": "quant:8", **dict(training)}
    settings = {"pace": "typical", "topology": topology, "size": SIZE, **settings}
    return World(0, nodes=nodes, training=training, **settings)


def rounds_in(world, seconds, index=1):
    before = world[index].node.round
    world.run(seconds)
    return world[index].node.round - before


def assert_at_the_optimum(world, tolerance):
    assert len({device.result.x.tobytes() for device in world.devices.values()}) == 1
    assert error(world[0].result.x, range(len(world.devices)), SIZE) < tolerance


def health(world, index):
    return world.status().nodes[index].report.health


@on_both
@pytest.mark.parametrize("local_steps", [1, 2])
def test_a_run_in_which_nobody_is_late_repeats_bit_for_bit(topology, local_steps):
    results = set()
    for pace in ("typical", "slowest"):
        world = fleet(topology, 20, training={"local-steps": local_steps}, pace=pace).start()
        world.finish()
        results.add(world[0].result.x.tobytes())
    assert len(results) == 1


@on_both
def test_a_device_ten_times_slower_costs_little_time_and_its_data_counts(topology):
    even, uneven = fleet(topology, 100), fleet(topology, 300)
    uneven[0].seconds *= 10
    even.start().reach(1, 100)
    uneven.start().reach(1, 100)
    assert uneven.now < 1.5 * even.now
    assert health(uneven, 0).slow and not health(uneven, 1).slow
    assert health(uneven, 0).work < health(uneven, 0).rounds / 4
    uneven.finish()
    # Without its data the error would be 0.5.
    assert_at_the_optimum(uneven, 1e-2 if topology == "auto" else 2e-2)


def test_with_the_pace_of_the_slowest_all_wait():
    world = fleet(rounds=10, pace="slowest")
    world[0].seconds *= 10
    world.start().finish()
    assert [device.gradients for device in world.devices.values()] == [10] * 5


@on_both
def test_a_device_slower_than_the_stall_stays_a_member_and_its_data_counts(topology):
    world = fleet(topology, 400, nodes=3, stall=3)
    world[0].seconds, world[0].jitter = 4, 0
    world.start().reach(0, 1)
    admission = world[0].node.view.incarnation
    world.reach(1, 350)
    assert world[0].node.view.incarnation == admission
    world.finish()
    assert_at_the_optimum(world, 0.2)


def test_a_frozen_member_costs_the_mesh_under_three_seconds_and_catches_up_by_the_entries():
    world = fleet(rounds=50, nodes=4, training={"compressor": "topk:3"}, grace=60, stall=60)
    for device in world.devices.values():
        device.seconds = 0.6
    world.start().reach(1, 5)
    usual = rounds_in(world, 5) / 5
    world[2].hung = True
    world.isolate("node-2")
    assert rounds_in(world, 10) > usual * (10 - 3)
    world[2].hung = False
    world.heal("node-2")
    world.finish()
    assert not world.seen["log snapshot"]
    assert len({device.result.x.tobytes() for device in world.devices.values()}) == 1


def test_a_device_that_is_on_part_of_the_time_contributes_when_it_is():
    world = fleet(rounds=380, nodes=3).start()
    for _ in range(3):
        world.run(5)
        world[0].stop()
        assert rounds_in(world, 8) > 15
        gradients = world[0].gradients
        world[0].start()
        world.run(10)
        assert world[0].gradients > gradients + 15
    world.finish()
    assert_at_the_optimum(world, 1e-2)


@on_both
def test_a_crash_loop_backs_off(topology):
    world = fleet(topology, 5000, nodes=4)
    for device in world.devices.values():
        device.seconds = 0.4
    world.start()
    world.reach(1, 10)
    usual = rounds_in(world, 10) / 10
    world[0].seconds = 100  # it never gets to the end of a gradient
    for turn in range(16):
        world.after(5 * turn, world[0].stop)
        world.after(5 * turn + 3, world[0].start)
    world.run(40)
    assert rounds_in(world, 40) > 0.75 * usual * 40
    assert "It keeps crashing" in world.membership.notices["node-0"]


@on_both
def test_a_hang_in_a_checkpoint_or_a_hook_does_not_stop_the_others(topology):
    world = fleet(topology, 1000).start()
    world.reach(0, 10)
    world[0].stuck = True
    world.run(STALL + 5)
    assert rounds_in(world, 5) > 10
    assert world.members == [1, 2, 3, 4] or topology == "auto"


@on_both
def test_reconnects_during_a_pause_are_no_flood(topology):
    world = fleet(topology, 30, nodes=3, min_nodes=3).start()
    world.reach(0, 10)
    world[2].stop(politely=True)
    for _ in range(250):
        world[0].end.hang_up()
        world[0].end.on_end(0)
        world.run(0.8)
    assert world.members == [0, 1]
    world[2].start()
    world.finish()  # it allows no complaint


def test_a_device_that_returns_with_newer_progress_than_a_graph_that_lost_its_own():
    world = fleet("ring", 120, nodes=3, checkpoint_rounds=4).start()
    world.reach(2, 80)
    relay = world.relays["relay-0"]
    for each in (relay, *world.devices.values()):
        each.stop()
    relay.disk.ClearField("membership")
    relay.disk.newest_checkpoint, world[0].disk, world[1].disk = 0, None, None
    kept, model, _ = world[2].disk
    for each in (relay, world[0], world[1]):
        each.start()
    world.reach(0, 20)
    world[2].start()
    world.run(GRACE, until=lambda: world.seedings[-1] == kept)
    assert world.seedings[-1] == kept >= 76 and np.array_equal(world[2].disk[1].x, model.x)
    world.finish()
