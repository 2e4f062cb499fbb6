"""The benchmarks that reach into nodes and engines must keep up with their interfaces."""

import pytest

from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.core.step.settings import MESH

pytest.importorskip("torch")
from benchmarks import language_model
from benchmarks.step import Clique


@pytest.mark.parametrize("algorithm", [MESH, "beer"])
def test_a_clique_takes_its_rounds(algorithm):
    clique = Clique(algorithm, 3, Layout.of([Tensor("w", (30, 40))]))
    for _ in range(3):
        clique.round()
    assert [node.round for node in clique.nodes] == [3] * 3


@pytest.mark.parametrize("method", language_model.METHODS)
def test_a_narrow_language_model_learns_and_is_accounted_for(method, monkeypatch):
    for name, value in {"nodes": 2, "rounds": 2, "steps": 4, "width": 16}.items():
        monkeypatch.setattr(language_model.FromNothing, name, value)
    outcome = language_model.train("FromNothing", language_model.METHODS[method])
    assert outcome.loss < outcome.first_loss
    assert len(outcome.uploads) == 2
    # In a fleet of two, the log has both members' deltas as they are.
    times = 2 if method == language_model.DEFAULTS else 1
    assert outcome.received == pytest.approx(times * outcome.sent, rel=0.1)
