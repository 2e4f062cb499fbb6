"""Each algorithm against its equations, written out with a dense matrix in float64."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from beer_flwr.core.step.guard import size_of
from beer_flwr.core.step.settings import ALGORITHMS, MESH
from tests.simulate.vector.problems import (
    REFERENCE_DATA,
    finished,
    needs_reference_data,
    simulation,
    use,
)

LR, GAMMA, KEPT, THRESHOLD = 0.02, 0.3, 3, 12
EDGES = [[0, 1], [1, 2], [2, 0], [2, 3], [3, 4]]
_rng = np.random.default_rng(5)
A, B, X0 = _rng.normal(size=(5, 6, 8)) / 2, _rng.normal(size=(5, 6)), _rng.normal(size=8)
PLAIN = {"training.schedule": "constant", "training.momentum": 0, "training.consensus-rounds": 0}
PROBLEM = PLAIN | {
    "task.use": use("LeastSquares"),
    "task.options": {"A": A.tolist(), "b": B.tolist(), "x0": X0.tolist()},
    "fleet.nodes": 5,
    "fleet.topology": EDGES,
    "training.lr": LR,
    "training.compressor": f"topk:{KEPT}",
}


def grad(x):
    residuals = np.einsum("nij,nj->ni", A, x) - B
    return np.einsum("nij,ni->nj", A, residuals) + 0.1 * x / (1 + x**2) ** 2


def mix(z, counts=(1,) * 5):
    degree, w = np.bincount(np.ravel(EDGES)), np.zeros((5, 5))
    for a, b in EDGES:
        w[a, b] = w[b, a] = 1 / (1 + max(degree[a], degree[b]))
    w *= np.minimum(1, np.divide.outer(counts, counts).T)
    return w @ z - w.sum(axis=1, keepdims=True) * z


def top(z):
    return np.where(np.abs(z) >= np.sort(np.abs(z))[:, -KEPT, None], z, 0)


def beer(s):
    before = grad(s.x)
    s.x = s.x + GAMMA * mix(s.h) - LR * s.v
    s.h = s.h + top(s.x - s.h)
    s.v = s.v + GAMMA * mix(s.g) + grad(s.x) - before
    s.g = s.g + top(s.v - s.g)


def gt(s):
    # As in BEER, the public tracker starts at zero, so the first round mixes none.
    before = grad(s.x)
    s.x = s.x + mix(s.x) - LR * s.v
    s.g = s.v = s.v + mix(s.g) + grad(s.x) - before


def dsgd(s):
    s.x = s.x + mix(s.x) - LR * grad(s.x)


def choco(s):
    s.x = s.x + GAMMA * mix(s.h) - LR * grad(s.x)
    s.h = s.h + top(s.x - s.h)


def deepsqueeze(s):
    s.x = s.x - LR * grad(s.x)
    c = top(s.x + s.e)
    s.e = s.e + s.x - c
    s.x = s.x + GAMMA * mix(c)


def squarm(s):
    for _ in range(2):
        gradient = grad(s.x)
        s.e = 0.5 * s.e + gradient
        s.x = s.x - LR * (0.5 * s.e + gradient)
    due = ((s.x - s.h) ** 2).sum(axis=1, keepdims=True) > THRESHOLD * LR**2
    s.h = np.where(due, s.h + top(s.x - s.h), s.h)
    s.x = s.x + GAMMA * mix(s.h)
    s.sent.extend(due.ravel())


def direct(s):
    s.x = s.x - LR * top(grad(s.x)).mean(axis=0)


def ef(s):
    c = top(s.e + LR * grad(s.x))
    s.e = s.e + LR * grad(s.x) - c
    s.x = s.x - c.mean(axis=0)


def ef21(s):
    s.g = s.g + top(grad(s.x) - s.g)
    s.x = s.x - LR * s.g.mean(axis=0)


def beer_mesh(s):
    ahead, correction = s.x - s.recipe.ahead * LR * s.e, (s.G / 5 - s.g) / 2
    first = grad(ahead)
    new = first + grad(ahead - LR * (first + correction)) - s.g
    q = top(s.recipe.kappa * s.e + new)
    s.e = s.e + new - q
    z = s.recipe.sum_kappa * s.E + q.sum(axis=0, keepdims=True)
    Q = top(z)
    if size_of(np.float32(z - Q)) > size_of(np.float32(z)) / 2:
        Q = Q + top(z - Q)  # With a third, the payloads would be longer than the sum itself.
    s.E = s.E + q.sum(axis=0) - Q
    s.x = s.x - LR * (s.G + Q) / 5
    s.g, s.G = s.g + s.recipe.beta * q, s.G + s.recipe.beta * Q


def stc(s):
    s.e = s.e + LR * grad(s.x)
    c = np.sign(top(s.e)) * np.abs(top(s.e)).sum(axis=1, keepdims=True) / KEPT
    s.e = s.e - c
    s.x = s.x - c.mean(axis=0)


def sparseloco(s):
    s.e = 0.95 * s.e + LR * grad(s.x)
    c = top(s.e)
    for row in c:
        bins = np.sign(row) * (1 + (np.abs(row) > np.abs(row).sum() / KEPT))
        for each in set(bins):
            row[bins == each] = row[bins == each].mean()
    s.e = s.e - c
    s.x = s.x - c.sum(axis=0) / np.maximum(1, (c != 0).sum(axis=0))


def powersgd(s):
    s.x = s.x - LR * grad(s.x).mean(axis=0)  # a vector travels whole


def fedavg(s):
    for _ in range(3):
        s.x = s.x - LR * grad(s.x)
    s.x = np.tile(np.average(s.x, axis=0, weights=[1, 2, 3, 4, 5]), (5, 1))


OWN = {
    MESH: {"training.gamma": "auto", "fleet.topology": "auto", "training.local-steps": 2},
    "stc": {"training.stc-share": KEPT / 8},
    "sparseloco": {"training.sparseloco-share": KEPT / 8},
    "gt": {"training.gamma": "auto"},
    "dsgd": {"training.gamma": "auto"},
    "squarm": {
        "training.local-steps": 2,
        "training.momentum": 0.5,
        "training.squarm-threshold": THRESHOLD,
    },
    "fedavg": {"training.local-steps": 3, "training.weighting": "examples"},
}


def start():
    x = np.tile(X0, (5, 1))
    return SimpleNamespace(x=x, h=x, v=grad(x), g=0 * x, e=0 * x, E=0, G=0, sent=[])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_follows_its_equations(name):
    values = {"training.algorithm": name, "training.gamma": GAMMA} | OWN.get(name, {})
    run, state = simulation(PROBLEM | values), start()
    state.recipe = run.recipe
    for _ in range(40):
        run.step()
        globals()[name.replace("-", "_")](state)
        np.testing.assert_allclose(run.models.x, state.x, atol=1e-5)
    if name == "squarm":
        assert 0.2 < np.mean(state.sent) < 0.9  # the threshold both held and let pass


def test_long_rounds_mix_after_the_step_and_by_weight():
    values = {"training.local-steps": 2, "training.weighting": "examples", "training.gamma": GAMMA}
    run, s = simulation(PROBLEM | values | {"training.tracker-interval": 3}), start()
    flows, counts = 0 * s.x, np.arange(1.0, 6)
    for round_ in range(1, 41):
        run.step()
        first = grad(s.x)
        v = first + grad(s.x - LR * first) + flows
        s.x = s.x - LR * v
        s.h = s.h + top(s.x - s.h)
        s.x = s.x + GAMMA * mix(s.h, counts)
        if round_ % 3 == 2:
            s.g = s.g + top(v - s.g)
            flows = flows + run.recipe.tracker_gamma * mix(s.g, counts)
        np.testing.assert_allclose(run.models.x, s.x, atol=1e-5)


def test_the_four_errors_are_those_of_the_proof():
    run, s = simulation(PROBLEM | {"training.gamma": GAMMA}), start()
    for _ in range(10):
        run.step()
        v, g = s.v, s.g  # those that this round's step uses
        beer(s)
    differences = {
        "model_compression": s.h - s.x,
        "tracker_compression": g - v,
        "model_consensus": s.x - s.x.mean(axis=0),
        "tracker_consensus": v - v.mean(axis=0),
    }
    expected = {key: (each**2).sum(axis=1).mean() for key, each in differences.items()}
    assert run.algorithm.errors() == pytest.approx(expected, rel=1e-3)


def test_a_baseline_with_momentum_takes_a_moving_average():
    run = simulation(PROBLEM | {"training.algorithm": "direct", "training.momentum": 0.6})
    x = start().x
    m = grad(x)
    for _ in range(10):
        run.step()
        m = 0.6 * m + 0.4 * grad(x)
        x = x - LR * top(m).mean(axis=0)
    np.testing.assert_allclose(run.models.x, x, atol=1e-5)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_ends_with_one_model_and_shared_buffers(name):
    values = {"task.use": use("Everything"), "fleet.nodes": 4, "training.rounds": 150}
    values |= {"fleet.topology": "complete" if name == MESH else "ring", "training.stc-share": 0.3}
    values["training.sparseloco-share"] = 1  # With less, its mean has a bias.
    models = finished(values | {"training.algorithm": name, "training.lr": 0.1}).models
    assert np.ptp(models.x, axis=0).max() < 0.01
    np.testing.assert_allclose(models.buffers, 1.5, atol=0.01)
    assert models.x.mean() == pytest.approx(1.5, abs=0.2)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_one_node_alone_learns(name):
    run = finished({"fleet.nodes": 1, "training.rounds": 100, "training.algorithm": name})
    assert run.objectives.fleet_metrics(run.mean_model(), [0])["accuracy"] > 0.8


def test_tracking_does_not_drift_in_a_long_run():
    run = simulation(PROBLEM | {"training.compressor": "sign", "training.rounds": 2000})
    for _ in range(2000):
        run.step()
    assert np.abs(grad(run.models.x.astype(float)).mean(axis=0)).max() < 1e-5


@needs_reference_data
def test_it_matches_the_trajectories_of_the_authors_code():
    cases = json.loads(Path(REFERENCE_DATA, "reference_trajectories.json").read_text())
    checked = 0
    for case in cases:
        for wanted in case["runs"]:
            values = {
                f"training.{k}": wanted[k] for k in ("algorithm", "compressor", "lr", "gamma")
            }
            values["task.options"] = {key: case[key] for key in ("A", "b", "x0")}
            values |= {"fleet.nodes": len(case["A"]), "fleet.topology": case["edges"]}
            run = simulation(PROBLEM | values)
            for round_ in range(1, 41):
                run.step()
                if x := wanted["x_after_round"].get(str(round_)):
                    np.testing.assert_allclose(run.models.x, x, atol=2e-6)
                    checked += 1
    assert checked == 30
