"""The defaults reach the optimum on problems that are made to upset them."""

import numpy as np
import pytest

from benchmarks.sweep import GRAPHS, Case, failures, sweep
from tests.simulate.vector.problems import simulation

SHAPES = {"vector": [600], "matrix": [20, 30]}


def point(index, shape, kind):
    rng = np.random.default_rng(index)
    if kind == "heavy-tailed":
        return rng.standard_cauchy(shape)
    return rng.normal(size=shape) * (rng.random(shape) < (0.02 if kind == "sparse" else 1))


class Pull:
    def __init__(self, node):
        self.point = point(node.index, node.options["shape"], node.options["kind"])

    def initial_parameters(self):
        return {"x": np.zeros(self.point.shape)}

    def gradient(self, parameters):
        return 1.0, {"x": parameters["x"] - self.point}


@pytest.mark.parametrize("kind", ["normal", "heavy-tailed", "sparse"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_mesh_reaches_the_mean_of_its_members_points_at_a_constant_lr(shape, kind):
    task = {"task.use": f"{__file__}:Pull", "task.options": {"shape": shape, "kind": kind}}
    task |= {"training.compressor": "lowrank:30%"}  # the default for a larger model
    task |= {"fleet.nodes": 4, "training.rounds": 300, "training.schedule": "constant"}
    run = simulation(task)
    assert run.recipe.mesh and run.recipe.compressor.startswith("lowrank")
    mean = np.mean([point(index, shape, kind) for index in range(4)], axis=0).ravel()
    while np.linalg.norm(run.models.x - mean, axis=1).max() > 1e-3 * min(1, np.linalg.norm(mean)):
        assert run.algorithm.round < 300
        run.step()
    # It did compress. A heavy-tailed vector costs more, since its values seem to differ in units.
    dense, (sent, received) = run.algorithm.round * 4 * 600, run.traffic.of_a_member()
    assert sent < dense / (8 if kind == "heavy-tailed" else 10) and received < dense / 4


def test_the_defaults_diverge_nowhere_in_the_start_of_the_sweep():
    errors = sweep(range(8), GRAPHS)
    assert len(errors["fedavg"]) == 8 and not failures(errors)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("app", [False, True])
def test_a_giant_among_nodes_that_solve_their_own_problem(graph, app):
    exact = {"steps": 200 if app else 1, "lr": 1.0, "flattest": 0.3, "app": app}
    case = Case(seed=1, nodes=5, rounds=100, imbalance=1000, one_giant=True, **exact)
    assert case.error(graph) < 0.01
