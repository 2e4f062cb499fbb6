import pytest

from beer_flwr.report.history import History
from tests.support.processes import simulate

TASK = """
import numpy as np

class Counting:
    def __init__(self, node):
        self.told = []

    def initial_parameters(self):
        return {"x": np.ones(1)}

    def begin_round(self, number):
        self.round = number

    def gradient(self, parameters):
        self.told.append(self.round)
        return 0.0, parameters

    def evaluate(self, parameters):
        return {"told": int("".join(map(str, self.told)))}
"""


def test_a_task_is_told_the_round_of_each_gradient(tmp_path):
    (tmp_path / "counting.py").write_text(TASK)
    values = {
        "task.use": f"{tmp_path / 'counting.py'}:Counting",
        "fleet.nodes": 1,
        "training.rounds": 3,
        "training.local-steps": 2,
    }
    assert simulate(tmp_path / "out", values)["metrics"] == {"told": 112233}


RESTING = """
import numpy as np

class Resting:
    lr = 1.0

    def __init__(self, node):
        self.index, self.num_examples, self.seen = node.index, 1, {}

    def initial_parameters(self):
        return {"x": np.zeros(1)}

    def prepare(self, recipe):
        self.seen["rounds"] = recipe.rounds

    def gradient(self, parameters):
        self.num_examples = 1 - self.index
        return (2.0, {"x": -np.ones(1)}) if self.num_examples else None

    def end_round(self, number, parameters):
        self.seen[f"after {number}"] = parameters["x"][0]

    def evaluate(self, parameters):
        return self.seen
"""


@pytest.mark.parametrize("engine", ["relay", "vector"])
def test_a_task_may_rest_and_is_told_the_recipe_and_each_rounds_model(tmp_path, engine):
    (tmp_path / "resting.py").write_text(RESTING)
    values = {
        "task.use": f"{tmp_path / 'resting.py'}:Resting",
        "fleet.nodes": 2,
        "training.rounds": 2,
        "training.schedule": "constant",
        "training.weighting": "examples",
    }
    resting = simulate(tmp_path / "out", values, "--engine", engine)["nodes"][1]
    assert resting["metrics"] == pytest.approx({"rounds": 2, "after 1": 1, "after 2": 2}, abs=0.01)
    assert [step.loss for step in History.load(tmp_path / "out").steps] == [2, 2]
