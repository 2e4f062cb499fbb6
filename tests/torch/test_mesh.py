"""`join` on the mesh, with a process for each node. No two are seeded alike."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import eventually
from tests.torch.scripts import Script


def start(fleet, index, **options):
    script, deployment = Path(__file__).with_name("mesh_node.py"), fleet.deployment
    return Script(deployment, deployment.folder, script, index, json.dumps(options))


def weights(node):
    """A checksum for each round that the node began."""
    return {int(r): crc for r, crc in re.findall(r"^holds (\d+) (\d+)$", node.log, re.M)}


def assert_one_working_model(fleet, nodes):
    for node in nodes:
        node.ends()
    first = fleet.deployment.model(0)
    assert first["norm.running_mean"].any()
    for index in range(len(nodes)):
        np.testing.assert_equal(fleet.deployment.model(index), first)
        assert fleet.deployment.summary(index)["metrics"]["accuracy"] > 0.9


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_late_joiner_takes_the_same_steps_under_adam_and_a_scheduler(fleet, dtype):
    fleet.start(3, 60, {"fleet.grace": 1, "fleet.min-nodes": 2})
    options = {"dtype": dtype, "decay": 0.99}
    nodes = [start(fleet, index, wait_at=20, **options) for index in range(2)]
    eventually(lambda: all(20 in weights(node) for node in nodes))
    nodes.append(start(fleet, 2, **options))
    eventually(lambda: 20 in weights(nodes[2]))
    fleet.deployment.open_gate()
    assert_one_working_model(fleet, nodes)
    assert list(weights(nodes[2])) == list(range(20, 60))
    assert "steps with the fleet's" not in nodes[2].log  # though its scheduler began behind
    assert weights(nodes[2]).items() <= weights(nodes[0]).items() == weights(nodes[1]).items()


@pytest.mark.parametrize(
    ("die_at", "options"),
    [(20, {"decay": 0.99}), (23, {"decay": 0.99}), (23, {"by_hand": True})],
    ids=["at-its-checkpoint", "past-its-checkpoint", "with-a-counter-of-its-own"],
)
def test_a_killed_node_takes_the_same_steps_when_it_is_back(fleet, die_at, options):
    fleet.start(2, 60, {"fleet.checkpoint-rounds": 10})
    survivor = start(fleet, 0, **options)
    start(fleet, 1, die_at=die_at, **options).ends(-9)
    restarted = start(fleet, 1, **options)
    assert_one_working_model(fleet, [survivor, restarted])
    assert min(weights(restarted)) >= die_at
    assert weights(restarted).items() <= weights(survivor).items()


def test_optimizers_that_round_differently_still_end_with_one_model(fleet):
    fleet.start(3, 60)
    nodes = [start(fleet, index, rounding=index * 4e-7) for index in range(3)]
    assert_one_working_model(fleet, nodes)
    assert len({weights(node)[59] for node in nodes}) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_local_steps_with_a_restart(fleet, dtype):
    fleet.start(2, 15, {"training.local-steps": 5, "fleet.checkpoint-rounds": 2})
    survivor = start(fleet, 0, dtype=dtype)
    start(fleet, 1, dtype=dtype, die_at=5).ends(-9)
    assert_one_working_model(fleet, [survivor, start(fleet, 1, dtype=dtype)])
