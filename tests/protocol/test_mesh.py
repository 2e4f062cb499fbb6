"""The mesh, as members come and go."""

from itertools import count

import numpy as np
import pytest

from beer_flwr.wire import beer_pb2 as pb
from tests.protocol.world import GRACE, Heavy, World, changed
from tests.support.quadratic import error

SIZE = 300


def mesh(seed=0, **settings):
    training = {"rounds": 80, "compressor": "sign", **settings.pop("training", {})}
    return World(seed, topology="auto", size=SIZE, training=training, **settings)


def long_run(**settings):
    """A mesh whose deltas travel whole. The short runs cover parcels that are cut into chunks."""
    world = mesh(**settings)
    world.chunk_bytes = 32 << 10
    return world.start()


def one_model(world, indices):
    [x] = {world[index].result.x.tobytes() for index in indices}
    return np.frombuffer(x, np.float32)


def test_a_cold_start_from_equal_models_sends_deltas_up_and_entries_down():
    world = mesh(nodes=5).start()
    world.finish()
    assert world.seen["delta"] == world.seen["receipt"] == 80 * 4
    assert not world.seen["log snapshot"]
    one_model(world, range(5))


def test_nodes_that_start_unlike_all_take_the_leaders_model():
    world = mesh(nodes=4, unseeded=True).start()
    frozen = world[0].node.model.frozen["f"]
    world.finish()
    one_model(world, range(4))
    assert all(np.array_equal(d.result.frozen["f"], frozen) for d in world.devices.values())


@pytest.mark.parametrize("politely", [False, True])
@pytest.mark.parametrize("gone", [0, 1], ids=["the leader", "a member"])
def test_the_rest_reach_their_own_optimum_once_one_has_gone_for_good(gone, politely):
    world = long_run(nodes=4, training={"compressor": "quant:8", "rounds": 500})
    world.reach(gone, 10)
    world[gone].stop(politely=politely)
    world.finish()
    rest = sorted({0, 1, 2, 3} - {gone})
    assert error(one_model(world, rest), rest, SIZE) < 1e-2
    assert all(world[index].gradients <= 501 for index in rest)


def test_a_late_joiner_with_the_starting_model_needs_only_entries_and_nobody_waits():
    world = long_run(nodes=3, training={"compressor": "topk:30", "rounds": 300})
    world[2].stop()
    world.reach(0, 5)
    world[2].seconds, began = 0.01, world.now
    world[2].start()
    world.reach(0, 25)
    assert world.members == [0, 1, 2] and world.now - began < 20 * 0.35
    world.finish()
    assert not world.seen["log snapshot"]
    assert error(one_model(world, range(3)), range(3), SIZE) < 1e-2


def test_shares_follow_the_counts_as_they_change():
    world = mesh(nodes=3, training={"compressor": "quant:8", "weighting": "examples"}).start()
    world[2].examples = 0
    world.reach(0, 20)
    world[2].examples = 1000
    world.finish()
    optimum = np.average([world[index].target for index in range(3)], 0, [1, 2, 1000])
    np.testing.assert_allclose(one_model(world, range(3)), optimum, atol=2e-3)


def test_a_fleet_without_any_examples_is_refused():
    world = mesh(nodes=3, training={"weighting": "examples"})
    for device in world.devices.values():
        device.examples = 0
    world.start().until(lambda: world.refusals[pb.Refusal.CODE_NO_DATA] >= 3)
    assert not world.members


def test_optimizers_that_round_differently_share_their_state_and_end_with_one_model():
    world = mesh(nodes=3)
    for index, device in enumerate(world.devices.values()):
        device.optimizer = Heavy(index, SIZE)
    world.start()[2].stop()
    world.reach(0, 20)
    assert world[0].node.model.x.tobytes() != world[1].node.model.x.tobytes()
    world[2].start()
    world.finish()
    one_model(world, range(3))
    assert len({device.optimizer.velocity.tobytes() for device in world.devices.values()}) == 1


def test_a_member_that_sends_an_invalid_payload_is_evicted_and_changes_no_model():
    world = long_run(nodes=4, training={"compressor": "quant:8", "rounds": 500})
    world.strict = False

    def spoil(parcel):
        return [changed(parcel, 0, 0, b"\xff\x7f") if parcel.header.delta.serial == 10 else parcel]

    world[1].forge = spoil
    world.until(lambda: "node-1" in world.membership.notices)
    assert "non-finite" in world.membership.notices["node-1"]
    world[1].stop()
    world.finish()
    assert error(one_model(world, [0, 2, 3]), [0, 2, 3], SIZE) < 1e-2


def test_a_member_whose_model_has_gone_astray_ends_with_the_leaders():
    world = mesh(nodes=3).start()
    world.strict = False
    world.reach(1, 5)
    world[1].node.exchange.member.common.G[0] += 1
    world.finish()
    assert world.seen["log snapshot"]
    one_model(world, range(3))


def test_rounds_go_on_while_the_coordinator_is_down():
    world = mesh(nodes=4, relays=2).start()
    world.reach(0, 5)
    era = world.membership.era
    world.relays["relay-0"].stop()
    world.reach(0, 70)
    assert world[0].node.view.era == era
    world.relays["relay-0"].start()
    world.finish()


def test_a_power_cut_loses_no_round_of_the_log():
    world = mesh(nodes=3).start()
    world.reach(0, 30)
    for each in (*world.devices.values(), *world.relays.values()):
        each.stop()
    world.run(GRACE)
    world.start().finish()
    assert world.seedings == [0] and not world.seen["log snapshot"]
    assert all(device.gradients <= 82 for device in world.devices.values())
    one_model(world, range(3))


@pytest.mark.parametrize("politely", [False, True], ids=["kill -9", "SIGTERM"])
def test_with_a_fifth_away_at_any_time_all_end_at_everyones_optimum(politely):
    world = mesh(nodes=10, pace="typical", training={"compressor": "auto", "rounds": 300}).start()
    world.reach(0, 1)
    for turn in count():
        away = [world[(2 * turn + each) % 10] for each in range(2)]
        for device in away:
            device.stop(politely=politely)
        world.until(lambda end=world.log.head.round + 15: world.log.head.round >= min(end, 300))
        for device in away:
            device.start()
        if world.log.head.round >= 300:
            break
    world.finish()
    assert error(one_model(world, world.members), range(10), SIZE) < 1e-2


def test_one_leave_does_not_move_a_model_that_has_converged():
    world = long_run(nodes=6, training={"compressor": "quant:8", "rounds": 1000})
    world.reach(0, 120)
    world[3].stop(politely=True)
    for round_ in range(121, 160):
        world.reach(0, round_)
        assert error(world[0].node.model.x, range(6), SIZE) < 1e-3


def test_each_shift_goes_on_from_the_log():
    world = mesh(nodes=6, min_nodes=3, pace="typical", training={"rounds": 90})
    day, night = [world[i] for i in range(3)], [world[i] for i in range(3, 6)]
    world.relays["relay-0"].start()
    for shift, until in ((day, 30), (night, 60), (day, 90)):
        for device in shift:
            device.start()
        world.until(lambda until=until: world.log.head.round >= until)
        if until < 90:
            for device in shift:
                device.stop(politely=True)
            world.run(2 * GRACE)
    world.finish()
    assert world.seedings == [0] and all(25 < device.gradients < 35 for device in night)
    one_model(world, range(3))


@pytest.mark.parametrize("nodes", [10, 70])
def test_a_join_or_a_leave_costs_an_ordinary_member_under_5_kb(nodes):
    world = long_run(nodes=nodes, training={"rounds": 1000})
    world.reach(0, 3)
    *ordinary, mover = (each for each in world.devices.values() if each not in world.aggregators)

    def heard_in_five_rounds(change):
        before = [device.bytes_heard for device in ordinary]
        change()
        world.reach(0, world[0].node.round + 5)
        return max(device.bytes_heard - at for device, at in zip(ordinary, before, strict=True))

    usual = heard_in_five_rounds(lambda: None)
    assert heard_in_five_rounds(lambda: mover.stop(politely=True)) - usual < 5000
    assert heard_in_five_rounds(mover.start) - usual < 5000
    assert len(world.members) == nodes
