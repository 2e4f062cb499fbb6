from dataclasses import replace

import numpy as np
import pytest

from beer_flwr.core.step.settings import Training
from beer_flwr.core.topology import listed_topology, named_topology
from beer_flwr.errors import DivergedError
from tests.support import quadratic
from tests.support.lockstep import run_in_lockstep

KITE = listed_topology([[0, 1], [0, 2], [1, 2], [2, 3], [3, 4]], list("abcde"))
rng = np.random.default_rng(3)
A, B, X0 = rng.normal(size=(5, 4, 8)) / 2, rng.normal(size=(5, 4)), rng.normal(size=8)


def gradient(node, x):
    return A[node].T @ (A[node] @ x - B[node]) + 0.1 * np.sin(x)


def gradients(X):
    return np.array([gradient(node, x) for node, x in enumerate(X)])


def top_3(Z):
    return Z * (abs(Z) >= np.sort(abs(Z), axis=1)[:, [-3]])


def matrix_form(tracking, compress, gamma, momentum, lr, rounds, damping=0):
    """The paper's equations in float64, one row a node, with H starting at the initial model."""
    mix = np.zeros((5, 5))
    for (a, b), weight in KITE.weights.items():
        mix[a, b] = mix[b, a] = weight
    mix -= np.diag(mix.sum(axis=1))
    X = H = np.tile(X0, (5, 1))
    V = M = gradients(X) * (1 - momentum if damping else 1)
    G = lean = 0 * V
    for _ in range(rounds):
        X = X + gamma * mix @ H - lr * (V + damping * lean)
        H = H + compress(X - H)
        M, old_M = momentum * M + (1 - momentum) * gradients(X), M
        lean = gamma * mix @ G
        V = V + lean + M - old_M if tracking else M
        G = G + compress(V - G)
    return X


@pytest.mark.parametrize("rounds", [1, 2, 3, 30])
@pytest.mark.parametrize(
    ("algorithm", "compressor", "gamma", "momentum"),
    [
        ("beer", "topk:3", 0.4, 0),
        ("beer", "topk:3", 0.4, 0.9),
        ("beer", "none", 0.8, 0),
        ("choco", "topk:3", 0.4, 0),
        ("gt", "none", 1, 0),
        ("dsgd", "none", 1, 0),
    ],
)
def test_nodes_compute_the_matrix_form(algorithm, compressor, gamma, momentum, rounds):
    training = Training(
        algorithm, compressor, rounds, 0.05, "constant", gamma, momentum, consensus_rounds=0
    )
    compress = top_3 if compressor == "topk:3" else lambda Z: Z
    expected = matrix_form(algorithm in ("beer", "gt"), compress, gamma, momentum, 0.05, rounds)
    np.testing.assert_allclose(run_in_lockstep(KITE, training, X0, gradient), expected, atol=1e-5)


@pytest.mark.parametrize("rounds", [1, 2, 3, 4, 30])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_damped_nodes_compute_the_matrix_form(momentum, rounds):
    training = Training(
        "beer", "topk:3", rounds, 0.05, "constant", 0.4, momentum, consensus_rounds=0, damping=1.4
    )
    expected = matrix_form(True, top_3, 0.4, momentum, 0.05, rounds, damping=1.4)
    np.testing.assert_allclose(run_in_lockstep(KITE, training, X0, gradient), expected, atol=1e-5)


def test_damping_holds_nodes_together_whose_own_losses_curve_down():
    """The mean loss is convex, but on each coordinate some nodes' losses are not."""
    curvatures = 1 + 3 * np.cos(np.pi / 3 * np.add.outer(np.arange(6), np.arange(96)))

    def distance(damping):
        training = Training(
            rounds=300, lr=0.1, schedule="constant", damping=damping, consensus_rounds=0
        )
        graph, start = named_topology("complete", 6), np.linspace(1, 2, 96)
        return abs(run_in_lockstep(graph, training, start, lambda i, x: curvatures[i] * x)).max()

    assert distance(None) < 1e-4 < distance(0)


def test_one_node_alone_is_plain_sgd_to_the_bit():
    x = np.float32(X0)
    for _ in range(20):
        x = x - np.float32(0.1) * np.float32(gradient(0, x))
    training = Training(rounds=20, lr=0.1, schedule="constant")
    assert np.array_equal(run_in_lockstep(named_topology("ring", 1), training, X0, gradient)[0], x)


def worst_error(graph, nodes, training, **preferences):
    """Normal, heavy-tailed and sparse points side by side, each with its own error."""
    kinds, size = ("normal", "heavy", "sparse"), 96
    points = [np.concatenate([quadratic.point(i, size, k) for k in kinds]) for i in range(nodes)]
    models = run_in_lockstep(
        named_topology(graph, nodes),
        training,
        0 * points[0],
        lambda i, x: x - points[i],
        **preferences,
    )
    return max(
        quadratic.error(part, range(nodes), size, kind)
        for x in models
        for part, kind in zip(np.split(x, 3), kinds, strict=True)
    )


@pytest.mark.parametrize(
    ("graph", "nodes"), [("ring", 2), ("ring", 8), ("star", 8), ("torus", 16), ("complete", 6)]
)
def test_defaults_reach_the_mean_of_the_points(graph, nodes):
    assert worst_error(graph, nodes, Training(consensus_rounds=0)) < 1e-3


@pytest.mark.parametrize("graph", ["star", "torus"])
@pytest.mark.parametrize(
    "compressor", ["none", "quant:2", "quant:4", "topk:20%", "randk:40%", "gsgd:5", "topsign:30%"]
)
def test_auto_gamma_suits_every_compressor(graph, compressor):
    assert worst_error(graph, 4, Training(compressor=compressor, rounds=300)) < 1e-2


def test_without_tracking_a_constant_step_leaves_the_optimum():
    settings = {"schedule": "constant", "consensus_rounds": 0, "rounds": 300, "lr": 0.1}
    assert worst_error("ring", 4, Training("dsgd", **settings)) > 0.1
    assert worst_error("ring", 4, Training("gt", **settings)) < 1e-4


def test_closing_gives_every_node_the_mean():
    training = Training("choco", rounds=150, lr=0.05, schedule="constant")
    apart = run_in_lockstep(KITE, replace(training, consensus_rounds=0), X0, gradient)
    closed = run_in_lockstep(KITE, training, X0, gradient)
    assert apart.std(axis=0).max() > 0.01
    assert (closed == closed[0]).all()
    np.testing.assert_allclose(closed[0], apart.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("algorithm", ["gt", "beer-mesh"])
def test_long_rounds_among_all_without_compression_are_fedavg(algorithm):
    x = X0
    for _ in range(6):
        x = x - np.mean([0.2 * gradient(node, x) for node in range(5)], axis=0)
    training = Training(algorithm, "none", rounds=6, lr=0.2, consensus_rounds=0)
    models = run_in_lockstep(named_topology("complete", 5), training, X0, gradient, app=True)
    np.testing.assert_allclose(models, np.tile(x, (5, 1)), atol=1e-5)


@pytest.mark.parametrize("app", [False, True])
@pytest.mark.parametrize("heavy", [7, 1000])
@pytest.mark.parametrize(("algorithm", "graph"), [("beer", "ring"), ("beer-mesh", "complete")])
def test_a_node_with_far_more_data_counts_for_that_much(algorithm, graph, heavy, app):
    points, counts = [quadratic.point(node) for node in range(8)], [heavy] + [1] * 7
    models = run_in_lockstep(
        named_topology(graph, 8),
        Training(algorithm, rounds=300, lr=0.9 if app else None, weighting="examples"),
        0 * points[0],
        lambda node, x: x - points[node],
        lambda node, round_: counts[node] if round_ > 20 else 1 + (node + round_) % 3,
        app=app,
    )
    np.testing.assert_allclose(models[3], np.average(points, 0, counts), atol=1e-3)


def test_a_non_finite_value_is_never_published():
    with pytest.raises(DivergedError):
        run_in_lockstep(KITE, Training(lr=1e3), X0, lambda node, x: np.sign(x) * 1e38)


@pytest.mark.parametrize("graph", ["ring", "torus"])
def test_a_tracker_sent_every_fourth_round_still_finds_the_optimum(graph):
    training = Training(rounds=400, lr=0.5, tracker_interval=4, consensus_rounds=0)
    assert worst_error(graph, 6, training, app=True) < 1e-3
