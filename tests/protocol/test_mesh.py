"""The mesh, as members come and go."""

import numpy as np
import pytest

from beer_flwr.wire import beer_pb2 as pb
from tests.protocol.world import GRACE, World, changed
from tests.support.quadratic import error

SIZE = 300


def mesh(seed=0, **settings):
    training = {"rounds": 80, "compressor": "sign", **settings.pop("training", {})}
    return World(seed, topology="auto", size=SIZE, training=training, **settings)


def one_model(world, indices):
    [x] = {world[index].result.x.tobytes() for index in indices}
    return np.frombuffer(x, np.float32)


def test_a_cold_start_from_equal_models_sends_one_offer_each_and_nothing_dense():
    world = mesh(nodes=5).start()
    world.finish()
    assert world.seen["model"] == 0
    assert world.seen["sync"] == 2 * 5 * 4  # an offer to begin, and one to end
    assert world.seen["delta"] == 80 * 5 * 4


def test_nodes_that_start_unlike_all_take_the_first_ones_model():
    world = mesh(nodes=4, unseeded=True).start()
    frozen = world[0].node.model.frozen["f"]
    world.finish()
    assert world.seen["dense model"] == 3
    assert all(np.array_equal(d.result.frozen["f"], frozen) for d in world.devices.values())


@pytest.mark.parametrize("politely", [False, True])
def test_the_rest_reach_their_own_optimum_and_compute_no_gradient_twice(politely):
    world = mesh(nodes=4, training={"compressor": "quant:8"}).start()
    world.reach(1, 10)
    world[1].stop(politely=politely)
    world.finish()
    assert error(one_model(world, [0, 2, 3]), [0, 2, 3], SIZE) < 1e-3
    assert [world[index].gradients for index in (0, 2, 3)] == [80] * 3


def test_a_member_that_missed_a_crashed_ones_last_delta_replays_the_round():
    world = mesh(nodes=3).start()

    def to_the_first_alone(frame):
        if world.seen["split"]:
            frame.chunk.links[:] = [world[2].node.links[0].id]
        return [frame]

    def note_the_round(parcel):
        world.seen["split"] += parcel.header.delta.round == 10
        return [parcel]

    world[2].forge, world[2].tamper = note_the_round, to_the_first_alone
    world.reach(0, 10)
    assert world[1].node.round == 9
    world[2].stop()
    world.finish()
    one_model(world, [0, 1])
    assert (world.seen["replay"], world.seen["model"]) == (1, 0)


def test_a_late_joiner_takes_the_model_and_its_data_counts():
    world = mesh(nodes=3, training={"compressor": "quant:8", "rounds": 120}).start()
    world[2].stop()
    world.reach(0, 20)
    world[2].start()
    world.finish()
    assert world.seen["dense model"] == 1
    assert error(one_model(world, range(3)), range(3), SIZE) < 1e-3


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


class Heavy:
    """Descent with momentum, at a rate that each device rounds in its own way."""

    def __init__(self, index):
        self.lr, self.velocity = 0.1 * (1 + 1e-5 * index), np.zeros(SIZE, np.float32)

    def descend(self, x, v, factor):
        self.velocity = 0.5 * self.velocity + v
        x -= self.lr * factor * self.velocity

    def shared_state(self):
        return self.velocity.view(np.uint8).copy()

    def adopt_state(self, state):
        self.velocity = state.view(np.float32).copy()


def test_optimizers_that_round_differently_share_their_state_and_end_with_one_model():
    world = mesh(nodes=3)
    for index, device in enumerate(world.devices.values()):
        device.optimizer = Heavy(index)
    world.start()[2].stop()
    world.reach(0, 20)
    assert world[0].node.model.x.tobytes() != world[1].node.model.x.tobytes()
    world[2].start()
    world.finish()
    one_model(world, range(3))
    assert len({device.optimizer.velocity.tobytes() for device in world.devices.values()}) == 1


def test_a_member_that_sends_an_invalid_payload_is_evicted_and_changes_no_model():
    world = mesh(nodes=4, training={"compressor": "quant:8", "rounds": 120}).start()
    world.strict = False

    def spoil(parcel):
        return [changed(parcel, 0, 0, b"\xff\x7f") if parcel.header.delta.round == 10 else parcel]

    world[1].forge = spoil
    world.until(lambda: "node-1" in world.membership.notices)
    assert "non-finite" in world.membership.notices["node-1"]
    world[1].stop()
    world.finish()
    assert error(one_model(world, [0, 2, 3]), [0, 2, 3], SIZE) < 1e-3


def test_a_corrupted_member_is_noticed_and_mended(caplog):
    world = mesh(nodes=3).start()
    world.strict = False
    world.reach(0, 5)
    world[0].node.exchange.member.common.G[0] += 1
    world.reach(0, 20)
    assert "the checksum of round 16 does not match" in caplog.text
    assert "out of the fleet" not in caplog.text
    world.strict = True
    world.finish()
    assert world.seen["dense model"] == 1


def test_rounds_go_on_while_the_coordinator_is_down():
    world = mesh(nodes=4, relays=2).start()
    world.reach(0, 5)
    era = world.membership.era
    world.relays["relay-0"].stop()
    world.reach(0, 70)
    assert world[0].node.view.era == era
    world.relays["relay-0"].start()
    world.finish()


def test_a_power_cut_resumes_from_the_newest_checkpoint():
    world = mesh(nodes=3).start()
    world.reach(0, 30)
    for each in (*world.devices.values(), *world.relays.values()):
        each.stop()
    world.run(GRACE)
    world.start().finish()
    assert world.seedings == [0, 28]
    assert world.seen["model"] == 0
    one_model(world, range(3))
