"""Plans that change a live run, and relays that lose or take over its coordination."""

from itertools import product

import numpy as np
import pytest

from beer_flwr.wire.codec import decode_recipe
from tests.protocol.world import SIZE, Device, World
from tests.support.quadratic import error

ROUTES = pytest.mark.parametrize("topology", ["ring", "auto"])


def fleet(topology, rounds=60, steps=1, **settings):
    training = {"rounds": rounds, "lr": 0.3, "compressor": "quant:8", "local-steps": steps}
    return World(nodes=4, topology=topology, training=training, **settings).start()


def went_on_from(world, round_):
    """A graph is seeded again with a model. The mesh goes on by its log, unless that is lost."""
    seedings = world.seedings[1:]
    return all(each >= round_ for each in seedings) and (seedings or world.membership.recipe.mesh)


def one_model(world):
    world.finish()
    [bits] = {world.devices[member.name].result.x.tobytes() for member in world.membership.members}
    return np.frombuffer(bits, np.float32)


@ROUTES
@pytest.mark.parametrize("steps", [1, 2])
def test_a_new_lr_begins_at_one_round_for_all_and_costs_no_model(topology, steps):
    world = fleet(topology, steps=steps, relays=2)
    world.reach(0, 10)
    members, dense = world.admissions, world.seen["snapshot"] + world.seen["log snapshot"]
    world.apply({"lr": 0.15, "schedule": "constant", "rounds": 150})
    assert error(one_model(world), range(4), SIZE) < 1e-2
    recipe = decode_recipe(world.membership.recipe)
    after = recipe.phases[1].after
    assert 10 < after < 15 and recipe.rounds == 150
    assert [recipe.lr_factor(r) for r in (after, after + 1, 150)] == [1, 0.5, 0.5]
    assert world.admissions == members
    assert world.seen["snapshot"] + world.seen["log snapshot"] == dense


@ROUTES
def test_a_change_of_the_plan_that_is_not_of_the_training_changes_no_bit(topology):
    world = fleet(topology, relays=2)
    world.reach(0, 10)
    world.apply(stall=77)
    assert one_model(world).tobytes() == one_model(fleet(topology)).tobytes()


@ROUTES
@pytest.mark.parametrize("change", [{"stop": True}, {"training": {"rounds": 3}}])
def test_a_stop_ends_the_run_at_once_with_one_model(topology, change):
    world = fleet(topology, rounds=10_000)
    world.reach(0, 20)
    world.apply(**change)
    assert error(one_model(world), range(4), SIZE) < 0.2
    assert 20 < world.membership.recipe.rounds < 25 and world.members == [0, 1, 2, 3]


@ROUTES
def test_a_fleet_that_is_short_of_nodes_can_still_stop(topology):
    world = fleet(topology, rounds=10_000)
    world.reach(0, 20)
    for index in (1, 2, 3):
        world[index].stop()
    world.until(lambda: world.membership.paused)
    world.apply(stop=True)
    assert error(one_model(world), range(4), SIZE) < 0.5


@ROUTES
@pytest.mark.parametrize("when", ["in the last round", "after the end"])
def test_more_rounds_go_on_from_the_final_model(topology, when):
    world = fleet(topology, rounds=8)
    world.reach(0, 8) if when == "in the last round" else world.finish()
    world.apply({"rounds": 100})
    world.run(1)
    world.start()
    assert error(one_model(world), range(4), SIZE) < 1e-2
    assert world.membership.recipe.rounds == 100 and went_on_from(world, 8)


@ROUTES
def test_the_newest_plan_holds_when_the_only_relay_loses_its_state(topology):
    world = fleet(topology, rounds=150)
    world.reach(0, 10)
    world.apply(nodes=["node-0", "node-1", "node-2", "node-4"])
    world[4].start()
    world.reach(4, 40)
    host = world.relays["relay-0"]
    host.stop()
    host.disk.CopyFrom(host.deployed)
    host.start()
    world.until(lambda: world.membership.ended)
    assert world.members == [0, 1, 2, 4] and world[3].node.round < 20
    assert went_on_from(world, 40)


def test_a_relay_that_has_lost_a_large_plan_waits_for_it(monkeypatch):
    monkeypatch.setattr("beer_flwr.protocol.relay.relay._KEPT_PLAN_BYTES", 0)
    world = fleet("auto", min_nodes=1)
    world.reach(0, 10)
    world.apply(nodes=["node-0", "node-1", "node-2"])
    world.reach(0, 20)
    host, revoked = world.relays["relay-0"], world[3].node
    host.stop()
    host.disk.CopyFrom(host.deployed)
    host.start()
    world.run(30)
    assert "Run `beer apply`" in world.membership.paused and revoked.round < 20
    world.apply_again()
    world.until(lambda: world.membership.ended)
    assert world.members == [0, 1, 2]


@ROUTES
@pytest.mark.parametrize("old", ["is lost", "comes back", "is cut off"])
def test_a_promoted_relay_takes_the_run_over(topology, old):
    world = fleet(topology, rounds=150, relays=3)
    world.reach(0, 30)
    if old == "is cut off":
        for other in ("relay-1", "relay-2"):
            world.isolate("relay-0", other)
            world.after(20, world.heal, "relay-0", other)
    else:
        world.relays["relay-0"].stop()
    world.apply(promote="relay-2")
    if old == "comes back":
        world.after(0.2, world.relays["relay-0"].start)
    world.until(lambda: world.seen["rounds under a promoted relay"])
    world.run(25)
    world.until(lambda: world.membership.ended)
    assert went_on_from(world, 30) and world.members == [0, 1, 2, 3]
    relay = world.relays["relay-0"].relay
    assert not relay or not relay.coordinator


@ROUTES
def test_a_promoted_relay_takes_up_more_rounds_for_a_run_that_had_ended(topology):
    world = fleet(topology, rounds=8, relays=2)
    world.finish()
    world.relays["relay-0"].stop()
    world.apply({"rounds": 20}, promote="relay-1")
    world.run(1)
    for device in world.devices.values():
        device.start()
    world.finish()
    assert world.membership.recipe.rounds == 20 and went_on_from(world, 8)


def test_a_relay_that_coordinates_again_awaits_no_checkpoint_of_an_earlier_run(monkeypatch):
    world = fleet("auto", rounds=40, relays=2)
    world.finish()
    world.apply(promote="relay-1")
    make_plan = world.make_plan

    def of_the_next_run(*arguments):
        plan = make_plan(*arguments)
        plan.run = "next"
        return plan

    monkeypatch.setattr(world, "make_plan", of_the_next_run)
    world.apply()
    world.run(1)
    world.apply(promote="relay-0")
    world.devices = {name: Device(world, name, i) for i, name in enumerate(world.plan.nodes)}
    for device in world.devices.values():
        device.start()
    world.finish()
    assert world.membership.run == "next" and world.seedings == [0, 0]


@pytest.mark.parametrize("topology", ["ring", "auto"])
def test_a_run_that_has_ended_beyond_a_partition_stands_after_a_promotion(topology):
    world = World(nodes=5, relays=2, topology=topology, training={"rounds": 30}).start()
    world.reach(0, 5)
    near, far = ["relay-0", "node-0", "node-2", "node-4"], ["relay-1", "node-1", "node-3"]
    for ends in product(near, far):
        world.isolate(*ends)
    world.apply(promote="relay-1")
    world.until(lambda: all(world[index].outcome == "finished" for index in (0, 2, 4)))
    assert not world.membership.ended
    for ends in product(near, far):
        world.heal(*ends)
    world.finish()
    assert [world[index].result for index in (1, 3)] == [None, None]  # They pull the result.
    assert all(host.disk.membership.ended for host in world.relays.values())


@pytest.mark.parametrize("topology", ["ring", "auto"])
@pytest.mark.parametrize(("relays", "cut"), [(2, (0, 1)), (3, (0, 2)), (3, (1, 2))])
def test_the_devices_move_when_two_relays_cannot_reach_each_other(topology, relays, cut):
    world = World(nodes=6, relays=relays, topology=topology).start()
    world.reach(0, 5)
    world.isolate(*(f"relay-{index}" for index in cut))
    world.finish()
    assert {device.outcome for device in world.devices.values()} == {"finished"}
    assert len({device.result.x.tobytes() for device in world.devices.values()}) == 1
