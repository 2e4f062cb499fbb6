"""Links under loss, and under neighbours that break the rules."""

import random
from copy import copy

import numpy as np
import pytest

from beer_flwr.protocol.node.channel import MAX_PARCELS_WITHOUT_PROGRESS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel
from tests.protocol.world import SIZE, World, changed
from tests.support.quadratic import error


def same_bits_as_undisturbed(world, **settings):
    calm = World(**settings).start()
    calm.finish()
    world.finish()
    return all(
        np.array_equal(device.result.x, calm.devices[name].result.x)
        for name, device in world.devices.items()
    )


def test_a_lost_delta_is_sent_again_though_the_next_came_first():
    world = World(nodes=2).start()
    world[0].seconds = 0.01
    world[0].forge = lambda parcel: [] if parcel.header.delta.round == 7 else [parcel]
    world.until(lambda: world.seen["gap"])
    world[0].forge = None
    world.cut("node-0")
    assert same_bits_as_undisturbed(world, nodes=2)


@pytest.mark.parametrize("topology", ["ring", "auto"])
def test_an_offer_that_reaches_a_relay_before_the_link_does_is_repeated(topology):
    world = World(nodes=3, relays=3, topology=topology).start()
    world.run(0.3)
    for end in world.ends:
        if (end.owner, end.other.owner) == ("relay-0", "relay-2"):
            end.delay = 2
    world.until(lambda: world[1].node.links)
    world.run(0.5)
    assert not world.relays["relay-2"].disk.membership.links
    assert same_bits_as_undisturbed(world, nodes=3, topology=topology)


def test_a_donor_that_restarts_between_its_offer_and_its_model_is_replaced():
    world = World(nodes=4, training={"rounds": 250}).start()
    world.reach(1, 10)
    donors = []

    def crash_before_the_first_model(device):
        def forge(parcel):
            if parcel.header.HasField("model") and not donors:
                donors.append(device)
                world.after(0, device.stop)
                world.after(0.5, device.start)
            return [] if device in donors and not world[1].node.has_round else [parcel]

        return forge

    for index in (0, 2):
        world[index].forge = crash_before_the_first_model(world[index])
    world[1].stop()
    world[1].start()
    world.until(lambda: donors and not donors[0].node)
    donors[0].forge = None
    world.finish()
    assert world.seedings == [0]
    assert error(world[1].result.x, range(4), SIZE) < 1e-3


def test_a_finished_node_still_serves_a_neighbour_that_lost_the_final_model():
    world = World(nodes=2).start()
    world[0].tamper = lambda frame: [] if world[0].node.round > 60 else [frame]
    world.until(lambda: world[0].result)
    world.run(2)
    assert not world.membership.ended
    world[0].tamper = None
    world.cut("node-0")
    assert same_bits_as_undisturbed(world, nodes=2)


def test_a_flipped_bit_is_caught_by_the_checksum_and_the_link_reopened(caplog):
    world = World(nodes=3, training={"rounds": 250}).start()
    world.strict = False

    def flip(parcel):
        if parcel.header.delta.round == 5:
            return [changed(parcel, 0, 1, bytes([~parcel.parts[0][1]]))]
        return [parcel]

    world[0].forge = flip
    world.finish()
    assert "the checksum of round 16 does not match" in caplog.text
    assert "out of the fleet" not in caplog.text
    assert error(world[1].result.x, range(3), SIZE) < 1e-3


def infinite_scale(parcel):
    return [changed(parcel, 0, 0, b"\xff")]


def nan_buffer(parcel):
    return [changed(parcel, 2, 0, np.float32("nan").tobytes())]


def oversized(parcel):
    return [Parcel.of(copy(parcel.header), np.ones(99, np.uint8), *parcel.parts[1:])]


def numbered(parcel, rounds):
    for round_ in rounds:
        header = copy(parcel.header)
        header.delta.round = round_
        yield Parcel(header, parcel.parts)


def flood(parcel):
    return numbered(parcel, [1] * (MAX_PARCELS_WITHOUT_PROGRESS + 1))


def run_ahead(parcel):
    return numbered(parcel, range(10, 20))


def huge(frame, links):
    frame.chunk.size = 2**40
    return [frame]


def first_chunk_along_no_link(frame, links):
    rest = pb.Chunk(links=links, offset=len(frame.chunk.data), data=b"x")
    frame.chunk.links[:] = [2**40]
    return [*huge(frame, links), pb.NodeFrame(chunk=rest)]


def other_nodes_link(frame, links):
    frame.chunk.links[:] = [*links, max(links) + 2]
    return [frame]


def broken_seals(frame, links):
    frame.chunk.data = frame.chunk.data[::-1]
    return [frame]


IN_PARCELS = [
    (infinite_scale, "non-finite"),
    (nan_buffer, "non-finite"),
    (oversized, "where the model allows"),
    (flood, "flood"),
    (run_ahead, "before it could have heard"),
]
IN_FRAMES = [
    (huge, "where the model allows"),
    (first_chunk_along_no_link, "where the model allows"),
    (other_nodes_link, "non-neighbour"),
    (broken_seals, "flood"),
]


@pytest.mark.parametrize(("misdeed", "reason"), IN_PARCELS + IN_FRAMES)
def test_a_node_that_breaks_a_rule_is_evicted_and_harms_nobody(misdeed, reason):
    world = World(nodes=4, training={"rounds": 250}).start()
    world.strict = False
    if (misdeed, reason) in IN_PARCELS:
        world[0].forge = lambda p: misdeed(p) if p.header.delta.round == 10 else [p]
    world.reach(0, 9)
    if (misdeed, reason) in IN_FRAMES:
        links = [link.id for link in world[0].node.links]
        world[0].tamper = lambda frame: misdeed(frame, links)
    others = [member for member in world.membership.members if member.name != "node-0"]
    world.until(lambda: "node-0" in world.membership.notices)
    assert reason in world.membership.notices["node-0"]
    world[0].stop()
    world.finish()
    assert list(world.membership.members) == others
    assert error(world[1].result.x, [1, 2, 3], SIZE) < 1e-3


@pytest.mark.parametrize("seed", range(40))
def test_fuzzed_frames_crash_neither_relay_nor_neighbour(seed):
    """One node's frames get a byte changed at random. Only it may be evicted."""
    rng = random.Random(seed)
    world = World(
        seed, nodes=3, unseeded=True, training={"compressor": rng.choice(["sign", "topk:3"])}
    )
    world.strict = False

    def mutate(frame):
        data = bytearray(frame.SerializeToString())
        if rng.random() < 0.2:
            data[rng.randrange(min(len(data), 40))] ^= 1 << rng.randrange(4)
        try:
            return [pb.NodeFrame.FromString(data)]
        except Exception:
            return []

    def mutate_header(parcel):
        data = bytearray(parcel.header.SerializeToString())
        if rng.random() < 0.2:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(4)
        try:
            return [Parcel(pb.Header.FromString(data), parcel.parts)]
        except Exception:
            return []

    culprit = world[rng.choice([0, 1])]
    culprit.tamper, culprit.forge = (mutate, None) if seed % 2 else (None, mutate_header)
    world.start().run(8)
    assert "node-2" not in world.membership.notices or world.membership.ended
    assert np.isfinite(world[2].node.model.x if world[2].node else world[2].result.x).all()
