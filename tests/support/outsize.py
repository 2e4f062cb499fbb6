"""A task with `count` tensors of `size` values each. They take no memory."""

import numpy as np


class Outsize:
    def __init__(self, node):
        self.options = node.options

    def initial_parameters(self):
        zeros = np.broadcast_to(np.float32(0), self.options.get("size", 1))
        name = self.options.get("name", "x")
        return {f"{name}{index}": zeros for index in range(self.options.get("count", 1))}

    def gradient(self, parameters):
        return 0.0, parameters
