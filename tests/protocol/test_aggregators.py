"""Who aggregates on the mesh, and what it costs when one fails."""

from collections import Counter

import pytest

from beer_flwr.core.tree import MOST_CHILDREN
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel
from tests.protocol.world import GRACE, World
from tests.support.quadratic import error

SIZE = 40


def fleet(nodes, rounds=60, weighting="uniform", **settings):
    training = {"rounds": rounds, "compressor": "quant:8", "weighting": weighting}
    settings = {"topology": "auto", "pace": "typical", "size": SIZE, **settings}
    world = World(nodes=nodes, training=training, **settings)
    world.chunk_bytes = 32 << 10
    return world.start()


def final_error(world):
    world.finish()
    [x] = {
        world[index].result.x.tobytes(): world[index].result.x for index in world.members
    }.values()
    return error(x, range(len(world.devices)), SIZE)


def longest_gap(world, seconds):
    """The longest time without a new round in the log."""
    gap, end = 0, world.now + seconds
    while world.now < end:
        began = world.now
        world.until(lambda round_=world.log.head.round: world.log.head.round > round_)
        gap = max(gap, world.now - began)
    return gap


def test_a_large_fleet_sums_up_a_tree_and_reaches_the_optimum():
    world = fleet(70, rounds=40)
    world.reach(0, 2)
    children = Counter(link.parent for link in world.membership.links)
    assert len(children) == len(world.aggregators) == 3
    assert max(children.values()) <= MOST_CHILDREN
    assert final_error(world) < 1e-2 and world.seen["sum"] == 2 * 40


@pytest.mark.parametrize("lost", [1, 3])
def test_rounds_go_on_if_the_coordinator_dies_with_the_newest_entries(lost):
    world = fleet(4, rounds=1000, relays=2)
    world.reach(0, 5)
    leader, other = world.devices[world.membership.leader], world.relays["relay-1"].relay
    assert leader.name not in other.nodes
    world.isolate("relay-0", "relay-1")
    world.until(lambda: leader.node.round >= other.log.store.head.round + lost)
    world.relays["relay-0"].stop()
    later = leader.node.round + 10
    world.until(lambda: all(device.node.round > later for device in world.devices.values()))


def freeze(world, device):
    device.hung = True
    world.offline.add(device.name)
    for end in world.ends:
        end.severed |= device.name in (end.owner, end.other.owner)
    world.after(3, world.cut, device.name)  # The relay notices the silence.


def hang(world, device):
    device.stuck = True


def kill(world, device):
    device.stop()


def slow_down(world, device):
    device.seconds *= 20


@pytest.mark.parametrize("fault", [kill, freeze, hang, slow_down])
@pytest.mark.parametrize(("nodes", "level"), [(6, 0), (36, 1)], ids=["leader", "below it"])
def test_an_aggregator_that_fails_is_replaced_within_five_seconds(nodes, level, fault):
    world = fleet(nodes, rounds=10_000)
    world.reach(0, 6)
    failed = world.aggregators[level]
    fault(world, failed)
    assert longest_gap(world, 8) < 5
    assert failed not in world.aggregators and len(world.aggregators) == 1 + level


def test_a_leader_that_is_killed_again_and_again_costs_no_accuracy():
    world = fleet(6, rounds=330)
    for round_ in range(10, 200, 25):
        world.until(lambda round_=round_: world.log.head.round >= round_)
        leader = world.aggregators[0]
        leader.stop()
        world.after(3, leader.start)
    assert final_error(world) < 1e-2


def test_a_member_that_dies_while_its_leader_is_dead_leaves_no_error():
    world = fleet(6, rounds=50, min_nodes=2)
    world.reach(1, 1)
    world[0].stop()
    world.until(lambda: world[1].node.mesh.tree.is_delta_pending)
    world[1].stop()
    world.after(4, world.start)
    assert final_error(world) < 5e-3


def test_only_those_that_the_plan_names_aggregate():
    world = fleet(5, rounds=150, aggregators=["node-3", "node-4"], min_nodes=2)
    world.reach(0, 5)
    assert world.aggregators == [world[3]]
    world[3].stop()
    world.reach(0, 20)
    assert world.aggregators == [world[4]]
    world[4].stop()
    world.run(2 * GRACE)
    assert "node-3" in world.membership.paused and not world.aggregators
    world.start()
    assert final_error(world) < 1e-2


def test_an_aggregator_needs_no_data():
    world = fleet(4, aggregators=["node-0"], weighting="examples")
    for index, device in enumerate(world.devices.values()):
        device.examples = 5 * bool(index)
    world.finish()
    assert error(world[0].result.x, [1, 2, 3], SIZE) < 1e-2


def test_a_steady_fleet_keeps_its_aggregators_through_a_new_plan():
    world = fleet(6, rounds=100)
    world.reach(0, 10)
    aggregators = world.aggregators
    world.apply({"lr": 0.1})
    assert final_error(world) < 1e-2 and world.membership.leader == aggregators[0].name


def test_a_leader_whose_complaint_is_not_heard_computes_a_new_gradient_for_each_round():
    world = fleet(4, rounds=1000)
    world.strict = False
    world.reach(0, 5)
    world.coordinator.coordinator._disputes.hear = lambda *_: None
    world[1].forge = lambda parcel: [Parcel.of(pb.Header(probe=pb.Probe()))]
    world.until(lambda: any(link.complaint for link in world[0].node.links))
    round_, gradients = world[0].node.round, world[0].gradients
    world.reach(0, round_ + 10)
    assert world.aggregators == [world[0]] and world[0].gradients >= gradients + 9
