"""The benchmark that drives nodes by hand must keep up with their interfaces."""

import pytest

from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.core.step.settings import MESH

pytest.importorskip("torch")
from benchmarks.step import Clique


@pytest.mark.parametrize("algorithm", [MESH, "beer"])
def test_a_clique_takes_its_rounds(algorithm):
    clique = Clique(algorithm, 3, Layout.of([Tensor("w", (30, 40))]))
    for _ in range(3):
        clique.round()
    assert [node.round for node in clique.nodes] == [3] * 3
