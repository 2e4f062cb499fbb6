"""The benchmarks that reach into nodes and engines must keep up with their interfaces."""

import pytest

from beer_flwr.core.layout import Layout, Tensor

pytest.importorskip("torch")
from benchmarks import language_model
from benchmarks.step import Clique, on_the_mesh

LAYOUT = Layout.of([Tensor("w", (30, 40))])


def test_a_clique_takes_its_rounds():
    clique = Clique(3, LAYOUT)
    for _ in range(3):
        clique.round()
    assert [node.round for node in clique.nodes] == [3] * 3


def test_the_mesh_is_timed_for_a_member_and_for_an_aggregator():
    assert all(seconds > 0 for seconds in on_the_mesh(3, LAYOUT))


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


def test_the_tuned_comparison_takes_our_fewest_bytes_at_the_rivals_best_loss(monkeypatch):
    ours = [(1.0, 90), (1.9, 40), (2.5, 10), (1.5, 60)]
    runs = iter([*ours, (1.0, 1000), (3.0, 100), (2.0, 200), (2.2, 50), (4.0, 100)])

    def train(name, method):
        loss, sent = next(runs)
        return language_model.Outcome(5, loss, sent, [sent])

    monkeypatch.setattr(language_model, "train", train)
    _, results = language_model.compare("Pretrained", "")
    assert [each.ratio for each in results] == [1, 1.9 / 2.0, 40 / 200, 40 / 200]
