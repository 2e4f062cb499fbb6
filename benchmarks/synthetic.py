"""A task of any size, whose gradient costs one pass over the model and `seconds` of waiting."""

import time

import numpy as np

COLUMNS = 1000


class Synthetic:
    def __init__(self, node):
        self._shape = node.options["size"] // COLUMNS, COLUMNS
        self._seconds = node.options.get("seconds", 0)
        self._target = np.float32(node.index + 1)

    def initial_parameters(self):
        return {"x": np.random.default_rng(0).standard_normal(self._shape, np.float32)}

    def gradient(self, parameters):
        time.sleep(self._seconds)
        return 1.0, {"x": parameters["x"] - self._target}  # a true loss would take a second pass
