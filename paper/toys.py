"""Small problems with full gradients, on which the theory can be seen at work."""

import numpy as np


class CounterExample:
    """Three nodes with f_i = (a_i . x)^2 + |x|^2 / 2. The optimum is 0."""

    def __init__(self, node):
        self.a = np.roll([-4.0, 3.0, 3.0], node.index)

    def initial_parameters(self):
        return {"x": np.ones(3)}

    def gradient(self, parameters):
        x = parameters["x"]
        return (self.a @ x) ** 2 + x @ x / 2, {"x": 2 * (self.a @ x) * self.a + x}

    def evaluate(self, parameters):
        return {"distance": np.linalg.norm(parameters["x"])}


class AtTheOptimum:
    """f_i = |x - p_i|^2 / 2 with points p_i on a circle. All start at its centre, the optimum."""

    def __init__(self, node):
        angle = 2 * np.pi * node.index / node.count
        self.point = np.array([np.cos(angle), np.sin(angle)])

    def initial_parameters(self):
        return {"x": np.zeros(2)}

    def gradient(self, parameters):
        offset = parameters["x"] - self.point
        return offset @ offset / 2, {"x": offset}

    def evaluate(self, parameters):
        return {"distance": np.linalg.norm(parameters["x"])}


class Tilted:
    """Least squares, made nonconvex by 2 * sum(x^2 / (1 + x^2)), plus a linear tilt on each node.

    The tilts sum to zero. So the option `difference`, their typical length, sets how far the
    nodes' gradients differ and leaves the fleet's objective as it is.
    """

    shared_evaluation = True

    def __init__(self, node):
        rng = np.random.default_rng(node.seed)
        self.features = rng.normal(size=(node.count, 40, 16))
        self.targets = self.features @ rng.normal(size=16) + rng.normal(size=(node.count, 40))
        tilts = rng.normal(size=(node.count, 16)) / 4
        self.tilts = node.options.get("difference", 1) * (tilts - tilts.mean(axis=0))
        self.index = node.index

    def initial_parameters(self):
        return {"x": np.zeros(16)}

    def gradient(self, parameters):
        return self.gradient_of(self.index, parameters["x"])

    def evaluate(self, parameters):
        gradient = self.gradient_of(slice(None), parameters["x"])[1]["x"].mean(axis=0)
        return {"squared_gradient_norm": gradient @ gradient}

    def gradient_of(self, nodes, x):
        features, tilt = self.features[nodes], self.tilts[nodes]
        r = (features @ x[..., None])[..., 0] - self.targets[nodes]
        loss = (r**2).mean(axis=-1) / 2 + (2 * x**2 / (1 + x**2) + tilt * x).sum(axis=-1)
        fit = (r[..., None, :] @ features)[..., 0, :] / r.shape[-1]
        return loss, {"x": fit + 4 * x / (1 + x**2) ** 2 + tilt}

    @staticmethod
    def stack(tasks):
        return TiltedStack(tasks[0])


class TiltedStack:
    def __init__(self, task):
        self.task = task

    def gradient(self, parameters):
        return self.task.gradient_of(slice(None), parameters["x"])
