"""Tasks that sleep for `seconds` in each gradient, and `factor` times as long on `slow` nodes."""

import sys
import time
from pathlib import Path

import numpy as np

SIZE = 1000


def point(index):
    return np.random.default_rng(index).standard_normal(SIZE, np.float32)


class Quadratic:
    def __init__(self, node):
        self._point = point(node.index)

    def initial_parameters(self):
        return {"x": np.zeros(SIZE)}

    def gradient(self, parameters):
        offset = parameters["x"] - self._point
        return float(offset @ offset) / 2, {"x": offset}


def quadratic(node):
    return _sleeping(Quadratic(node), node)


def fashion(node):
    sys.path.insert(0, str(Path(__file__).parents[1] / "paper"))
    from fashion import make

    return _sleeping(make(node), node)


def _sleeping(task, node):
    options, gradient = node.options, task.gradient
    seconds = options["seconds"] * (options["factor"] if node.index in options["slow"] else 1)

    def slowly(parameters):
        time.sleep(seconds)
        return gradient(parameters)

    task.gradient = slowly
    return task
