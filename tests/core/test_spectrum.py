import math
import tracemalloc

import numpy as np
import pytest

from beer_flwr.core.topology import named_topology


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("ring", 12),
        ("ring", 600),
        ("ring", 601),
        ("grid:1x600", 600),
        ("grid:2x300", 600),
        ("grid", 600),
        ("torus", 600),
        ("star", 600),
        ("complete", 501),
        ("regular:3", 600),
        ("erdos-renyi", 600),
    ],
)
def test_it_equals_the_dense_spectrum(name, nodes):
    topology = named_topology(name, nodes)
    mixing = np.zeros((nodes, nodes))
    for (a, b), weight in topology.weights.items():
        mixing[a, b] = mixing[b, a] = weight
    eigenvalues = np.linalg.eigvalsh(np.diag(mixing.sum(axis=1)) - mixing)
    assert topology.spectrum.gap == pytest.approx(eigenvalues[1], rel=1e-5)
    assert topology.spectrum.lmax == pytest.approx(eigenvalues[-1], rel=1e-5)


def test_ten_thousand_nodes_need_no_dense_matrix():
    topology = named_topology("torus", 10_000)
    assert topology.weights
    tracemalloc.start()
    spectrum = topology.spectrum
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert spectrum.gap == pytest.approx((2 - 2 * math.cos(2 * math.pi / 100)) / 5, rel=1e-5)
    assert spectrum.lmax == pytest.approx(8 / 5)
    assert peak < 10e6  # the matrix has 800 MB
