"""Quadratics whose nodes differ in their optimum, their curvature and their count of examples.

A node's loss is `(x - point)' curvature (x - point) / 2`, summed over the columns of `x`. Its
largest curvature is 1, so an lr of 1 solves its steepest direction in one step. The options are
those of a `Case` in sweep.py.
"""

import numpy as np

SHAPE = (12, 48)  # too large for lowrank to send it almost exactly


class Bowl:
    def __init__(self, node):
        options, rng = node.options, np.random.default_rng([node.seed, node.index])
        rotation = np.linalg.qr(rng.normal(size=(SHAPE[0], SHAPE[0])))[0]
        steepness = np.geomspace(1, options["flattest"], SHAPE[0])
        self.curvature = np.float32(rotation * steepness @ rotation.T)
        shared = np.random.default_rng(node.seed)
        self.point = np.float32(shared.normal(size=SHAPE) + rng.standard_t(3, size=SHAPE) / 2)
        if options["one-giant"]:
            self.num_examples = options["imbalance"] ** (node.index == shared.integers(node.count))
        else:
            self.num_examples = round(options["imbalance"] ** rng.random())
        self.slope = self.curvature
        if options["app"]:  # its gradient is the whole way of its local steps
            self.lr, self.is_app = 1, True
            way = 1 - (1 - options["lr"] * steepness) ** options["steps"]
            self.slope = np.float32(rotation * way @ rotation.T)

    def initial_parameters(self):
        return {"x": np.zeros(SHAPE)}

    def gradient(self, parameters):
        offset = parameters["x"] - self.point
        gradient = self.slope @ offset
        return np.einsum("...ij,...ij", offset, gradient) / 2, {"x": gradient}

    @staticmethod
    def stack(tasks):
        return _Bowls(tasks)


class _Bowls(Bowl):
    def __init__(self, tasks):
        self.slope = np.stack([task.slope for task in tasks])
        self.point = np.stack([task.point for task in tasks])
