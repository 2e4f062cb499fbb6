"""Who trains with whom, as nodes come and go."""

import numpy as np
import pytest

from beer_flwr.core.layout import Layout, Role, Tensor
from beer_flwr.protocol.identity import Refuse
from beer_flwr.wire import LOOP_ENDED
from beer_flwr.wire import beer_pb2 as pb
from tests.protocol.world import GRACE, LAYOUT, SIZE, STALL, World
from tests.support.quadratic import error

PATH = [[0, 1], [1, 2]]
LONG = {"rounds": 250}


def links(world):
    return {(int(link.a[5:]), int(link.b[5:])): link.weight for link in world.membership.links}


def test_a_cold_start_from_equal_models_sends_nothing_dense():
    world = World(nodes=5).start()
    world.finish()
    assert world.seen["model"] == 4
    assert world.seen["snapshot"] == 10
    assert world.seen["dense model"] == world.seen["dense snapshot"] == world.seen["duplicate"] == 0


def test_nodes_that_start_unlike_all_take_the_first_ones_model():
    world = World(nodes=4, unseeded=True).start()
    frozen = world[0].node.model.frozen["f"]
    world.finish()
    assert world.seen["dense model"] == 3
    assert all(np.array_equal(d.result.frozen["f"], frozen) for d in world.devices.values())


def test_the_start_waits_a_grace_for_the_missing_who_then_join_late():
    world = World(nodes=3, training=LONG).start()
    world[2].stop()
    world.run(GRACE - 1)
    assert world.members == []
    assert "node-2" in world.membership.paused
    world.reach(0, 20)
    world[2].start()
    world.finish()
    assert error(world[2].result.x, range(3), SIZE) < 1e-3


def test_the_rest_bridge_a_lost_node_and_reach_their_own_optimum():
    world = World(nodes=5, training=LONG).start()
    world.reach(2, 10)
    world[2].stop()
    died = world.now
    world.until(lambda: 2 not in world.members)
    assert world.now - died < GRACE + 1
    assert links(world) == {
        (0, 1): 1 / 3,
        (1, 3): pytest.approx(1 / 6),
        (3, 4): 1 / 3,
        (0, 4): 1 / 3,
    }
    world.finish()
    assert error(world[0].result.x, [0, 1, 3, 4], SIZE) < 1e-3


def test_a_goodbye_costs_no_grace():
    world = World(nodes=3).start()
    world.reach(1, 5)
    world[1].stop(politely=True)
    assert world.run(1, until=lambda: world.members == [0, 2])


def test_a_node_evicted_while_offline_drops_its_old_round():
    world = World(nodes=4, training=LONG).start()
    world.reach(1, 5)
    world.isolate("node-1")
    world.reach(0, 40)
    old = world[1].node.exchange
    assert world[1].node.round < 10
    world.heal("node-1")
    world.until(lambda: world[1].node.exchange is not old and world[1].node.has_round)
    assert world[1].node.round >= 38
    world.finish()
    assert error(world[1].result.x, range(4), SIZE) < 1e-3


def test_a_listed_path_that_loses_its_middle_is_never_bridged():
    world = World(nodes=3, topology=PATH, min_nodes=1, training={"rounds": 400}).start()
    world.reach(1, 5)
    world[1].stop()
    world.reach(0, 30)
    assert (world.members, links(world)) == ([0], {})
    assert not world[2].node.has_round
    assert "no link" in world[2].node.view.notice
    world[1].start()
    world.finish()
    assert error(world[2].result.x, range(3), SIZE) < 1e-3


def test_below_min_nodes_the_fleet_pauses_and_says_why():
    world = World(nodes=3, topology=PATH).start()
    world.reach(1, 5)
    world[1].stop()
    world.run(3 * GRACE)
    assert "2 nodes, and 1 is here" in world[0].node.view.paused
    assert world[0].node.round <= 7
    world[1].start()
    world.finish()


def test_a_member_without_links_steps_only_while_connected():
    world = World(nodes=1).start()
    world.reach(0, 5)
    world.isolate("node-0")
    world.run(4)
    round_ = world[0].node.round
    world.run(10)
    assert world[0].node.round == round_ < 60


def test_only_the_hung_node_is_evicted_though_its_neighbours_hold_others_up():
    world = World(nodes=6, training=LONG).start()
    world.reach(3, 5)
    world[3].hung = True
    world.run(STALL - 2)
    status = world.status()
    assert [node.name for node in status.nodes if node.holding_up] == ["node-3"]
    assert len(world.members) == 6
    world.reach(0, 40)
    assert world.members == [0, 1, 2, 4, 5]
    world[3].hung = False
    world.finish()
    assert error(world[3].result.x, range(6), SIZE) < 1e-3


def test_a_fleet_that_is_slow_as_a_whole_loses_nobody():
    world = World(nodes=4, training={"rounds": 4}).start()
    for device in world.devices.values():
        device.seconds, device.jitter = 3 * STALL, 0.05
    world.reach(0, 0)
    world.until(lambda: len(world.members) == 4)
    admitted = list(world.membership.members)
    world.finish()
    assert list(world.membership.members) == admitted


def test_an_old_checkpoint_does_not_seed_while_a_newer_one_is_out_there():
    world = World(nodes=2, min_nodes=1).start()
    world.reach(0, 5)
    world[0].stop()
    world.reach(1, 50)
    world[1].stop()
    world.relays["relay-0"].stop()
    world.relays["relay-0"].start()
    world[0].start()
    world.run(4 * GRACE)
    assert world.members == []
    assert "round 48" in world.membership.paused
    world[1].start()
    world.finish()
    assert world.seedings == [0, 48]


def test_an_outage_that_evicts_everyone_loses_no_round():
    world = World(nodes=4).start()
    world.reach(0, 18)
    for name in world.devices:
        world.isolate(name)
    world.until(lambda: not world.members)
    furthest = max(device.node.round for device in world.devices.values())
    for name in world.devices:
        world.heal(name)
    world.finish()
    assert world.seedings == [0, furthest]


def test_training_goes_on_while_the_coordinator_is_down():
    world = World(nodes=4, relays=2).start()
    world.reach(0, 5)
    admitted = list(world.membership.members)
    world.relays["relay-0"].stop()
    world.reach(0, 50)
    world.relays["relay-0"].start()
    world.finish()
    assert list(world.membership.members) == admitted


def test_a_late_arrival_learns_that_it_missed_the_end():
    world = World(nodes=3).start()
    world[2].stop()
    world.finish()
    world.relays["relay-0"].stop()
    world.relays["relay-0"].start()
    for index in (0, 2):
        world[index].start()
    world.finish()
    assert (world[0].outcome, world[2].outcome) == ("finished", "missed the end")


def test_the_odd_model_is_refused_even_if_it_comes_first(caplog):
    world = World(nodes=3)
    odd = [t for t in LAYOUT.tensors if t.role is not Role.TRAINED] + [Tensor("x", (SIZE, 2))]
    world[0].layout = Layout.of(odd)
    world.start().reach(1, 5)
    assert world.now < GRACE
    assert world.members == [1, 2]
    assert world.refusals[pb.Refusal.CODE_LAYOUT]
    assert "'x' (trained, shape (20, 2)), the fleet has 'x' (trained, shape (20,))" in caplog.text


@pytest.mark.parametrize("relays", [1, 2])
def test_a_twin_never_displaces_the_running_process(relays):
    calm = World(nodes=3, relays=relays).start()
    calm.finish()
    world = World(nodes=3, relays=relays).start()
    world.reach(0, 5)
    twin = type(world[0])(world, "node-0", 1)
    twin.start()
    world.reach(0, 50)
    twin.node = None
    world.finish()
    assert world.refusals[pb.Refusal.CODE_DUPLICATE]
    assert np.array_equal(world[0].result.x, calm[0].result.x)


def test_a_new_plan_adds_one_node_and_revokes_another():
    world = World(nodes=3, relays=2, training=LONG).start()
    world.reach(0, 10)
    world.apply(nodes=["node-0", "node-3", "node-2"])
    world[3].target = world[1].target * 2
    world[3].start()
    world.until(lambda: world.members == [0, 2, 3] and world.refusals[pb.Refusal.CODE_IDENTITY])
    world[1].stop()
    world.finish()
    optimum = np.mean([world[i].target for i in (0, 2, 3)], axis=0)
    np.testing.assert_allclose(world[3].result.x, optimum, atol=1e-3)


@pytest.mark.parametrize(
    ("sender", "receiver", "frame"),
    [
        ("relay-1", "relay-0", pb.PeerFrame(arrival=pb.Arrival(name="node-0", session=1))),
        ("relay-0", "relay-1", pb.PeerFrame(membership=pb.Membership(recipe={}, revision=1))),
    ],
)
def test_a_relay_that_sends_an_invalid_layout_is_told_so(sender, receiver, frame):
    world = World(nodes=3, relays=2).start()
    relay = world.relays[receiver].relay
    world.until(lambda: sender in relay.peers)
    if frame.HasField("arrival"):
        frame.arrival.credentials.CopyFrom(world[0].node.trust.keyring.credentials)
    with pytest.raises(Refuse, match="it sent a model with nothing to train"):
        relay.from_peer(relay.peers[sender], frame, world.now)


def test_a_large_fleet_gathers_without_a_new_view_for_each_arrival():
    world = World(nodes=200).start()
    for index in range(1, 200):
        world[index].stop()
    world.run(0.5)
    first = world.membership.version
    for index in range(1, 21):
        world[index].start()
        world.run(0.2)
    world.run(3)
    assert world.membership.paused.startswith("min-nodes asks for 101 nodes, and 21 are here")
    assert world.membership.version - first <= 4


@pytest.mark.parametrize(
    ("nodes", "here", "told"),
    [(1, 0, "1 node, and 0 are here"), (3, 1, "3 nodes, and 1 is here")],
)
def test_a_pause_counts_its_nodes_in_proper_words(nodes, here, told):
    world = World(nodes=nodes, min_nodes=nodes).start()
    for index in range(here, nodes):
        world[index].stop()
    world.run(2)
    assert f"min-nodes asks for {told}. Waiting for node-{here}" in world.membership.paused


@pytest.mark.parametrize(
    ("reasons", "refused"),
    [([LOOP_ENDED], 0), ([LOOP_ENDED, "it was stopped"], 0), ([LOOP_ENDED, LOOP_ENDED], 1)],
)
def test_a_node_is_not_left_waiting_for_loops_that_have_ended(reasons, refused):
    world = World(nodes=3, training={"rounds": 10**6}).start()
    world.reach(2, 5)
    for index, reason in enumerate(reasons):
        world[index].stop(politely=True, reason=reason)
    world.run(GRACE / 2)
    assert world.refusals[pb.Refusal.CODE_DESERTED] == refused


@pytest.mark.parametrize("topology", ["ring", "auto"])
def test_rounds_before_a_power_cut_are_not_counted_against_the_first_node_to_return(topology):
    world = World(nodes=3, topology=topology, min_nodes=3).start()
    world.reach(0, 30)
    for each in (*world.devices.values(), world.relays["relay-0"]):
        each.stop()
    world.relays["relay-0"].start()
    for index in range(3):
        world.after(1 + index, world[index].start)
    world[0].report = lambda: None  # It is still out when the next one reports.
    world.until(lambda: 1 not in world.members)
    del world[0].report
    world.finish()
    assert max(world.membership.absences.values(), default=0) <= world.plan.checkpoint_rounds
