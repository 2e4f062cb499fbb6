"""Members of the mesh whose deltas are well formed, and meant to harm."""

from dataclasses import replace

import numpy as np
import pytest

from beer_flwr.core.step.guard import Guard
from tests.protocol.world import World
from tests.support.quadratic import error

SIZE = 40


def with_a_hostile_member():
    training = {"rounds": 60, "compressor": "quant:8"}
    world = World(
        0, nodes=6, topology="auto", size=SIZE, training=training, aggregators=["node-1"]
    ).start()
    world.reach(0, 3)
    rng, node = np.random.default_rng(0), world[0].node
    node.exchange.member.guard = Guard(replace(node.recipe, guard=0))
    world[0].spoil = lambda gradient: 1e4 * rng.standard_normal(SIZE, np.float32)
    return world


def test_its_aggregator_clips_it_and_names_it():
    world = with_a_hostile_member()
    world.reach(1, 20)
    assert world.status().nodes[1].report.health.clipped_members == ["node-0"]
    world.finish()
    assert error(world[1].result.x, range(6), SIZE) < 1


@pytest.mark.parametrize("lie", ["size", "weight"])
def test_lying_in_the_header_does_not_help(lie):
    world = with_a_hostile_member()
    world.strict = False

    def forge(parcel):
        if parcel.header.HasField("delta"):
            setattr(parcel.header.delta, lie, {"size": 1000, "weight": 1e9}[lie])
        return [parcel]

    world[0].forge = forge
    world.run(5)
    assert world[1].node.round > 5 and np.abs(world[1].node.model.x).max() < 3
