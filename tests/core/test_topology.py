import math
from collections import Counter

import pytest

from beer_flwr.core.topology import listed_topology, named_topology
from beer_flwr.errors import ConfigError

NAMES = ["ring", "star", "grid", "torus", "complete", "regular:4", "erdos-renyi"]


def degrees(topology):
    return sorted(Counter(node for edge in topology.edges for node in edge).values())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("nodes", [1, 2, 3, 7, 12])
def test_every_graph_is_connected_at_every_size(name, nodes):
    spectrum = named_topology(name, nodes).spectrum
    assert 1e-3 < spectrum.gap <= spectrum.lmax < 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ring", [2] * 12),
        ("star", [1] * 11 + [11]),
        ("grid", [2] * 4 + [3] * 6 + [4] * 2),
        ("grid:2x6", [2] * 4 + [3] * 8),
        ("Torus", [4] * 12),
        ("complete", [11] * 12),
        ("random-regular:3", [3] * 12),
    ],
)
def test_degrees(name, expected):
    assert degrees(named_topology(name, 12)) == expected


def test_a_rings_gap_is_as_theory_says():
    gap = (2 - 2 * math.cos(2 * math.pi / 10)) / 3
    assert named_topology("ring", 10).spectrum.gap == pytest.approx(gap, rel=1e-5)


def test_metropolis_weights_follow_the_larger_degree():
    path = listed_topology([["a", "b"], [2, 1], [1, 0], ["c", 3], [1, 3]], list("abcd"))
    assert path.weights == {(0, 1): 1 / 4, (1, 2): 1 / 4, (1, 3): 1 / 4, (2, 3): 1 / 3}


def test_random_graphs_follow_the_seed():
    graphs = [named_topology("erdos-renyi:0.3", 20, seed) for seed in (1, 1, 2)]
    assert graphs[0] == graphs[1] != graphs[2]


@pytest.mark.parametrize(
    ("name", "nodes", "hint"),
    [
        ("rign", 8, "Did you mean 'ring'"),
        ("grid:3x3", 8, "Try 2x4"),
        ("regular:3", 7, "even degree"),
        ("erdos-renyi:0.001", 20, "disconnected"),
        ("regular:100", 100_000, "over the limit"),
    ],
)
def test_a_graph_that_cannot_be_says_why(name, nodes, hint):
    with pytest.raises(ConfigError, match=hint):
        named_topology(name, nodes)


@pytest.mark.parametrize("seed", range(3))
def test_a_small_regular_graph_is_one_that_mixes_well(seed):
    assert named_topology("regular:4", 10, seed).spectrum.gap > 0.45  # one draw may have 0.2
