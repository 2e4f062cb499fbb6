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
