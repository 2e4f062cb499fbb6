"""Small tasks whose right verdict is known."""

import numpy as np

ESCAPE = "\x1b]0;title\x07\x1b[2J"


def point(index):
    return np.random.default_rng([3, index]).normal(size=6)


class Pull:
    """Each node pulls towards its own point. Options have a value for each node."""

    def __init__(self, node):
        self.point = point(node.index)
        self.optimum = np.mean([point(index) for index in range(node.count)], axis=0)
        for name, values in node.options.items():
            setattr(self, name, values[node.index])

    def initial_parameters(self):
        return {"x": np.zeros(6)}

    def gradient(self, parameters):
        offset = parameters["x"] - self.point
        return offset @ offset / 2, {"x": offset}


class MeasuredPull(Pull):
    def evaluate(self, parameters):
        return {"error": np.linalg.norm(parameters["x"] - self.optimum)}


class Escaping(Pull):
    fails = False

    def gradient(self, parameters):
        if self.fails:
            raise ValueError(ESCAPE)
        return super().gradient(parameters)

    def evaluate(self, parameters):
        return {f"loss{ESCAPE}": float(np.sum(parameters["x"] ** 2))}


class Normalized:
    """Logistic regression behind a BatchNorm. With `sorted`, a node has one class of two."""

    def __init__(self, node):
        self.roles = {"norm.running_mean": "buffer"}
        self.rng = np.random.default_rng(node.index)
        self.label = node.index % 2 if node.options["sorted"] else None

    def initial_parameters(self):
        return {"w": np.ones(2), "norm.running_mean": np.zeros(2)}

    def gradient(self, parameters):
        labels = np.arange(64) % 2 if self.label is None else np.full(64, self.label)
        inputs = self.rng.normal(size=(64, 2)) + 4 * labels[:, None]
        running = parameters["norm.running_mean"]
        running += 0.1 * (inputs.mean(axis=0) - running)
        inputs -= inputs.mean(axis=0)
        scores = inputs @ parameters["w"]
        loss = np.mean(np.logaddexp(0, scores) - labels * scores)
        return loss, {"w": inputs.T @ (1 / (1 + np.exp(-scores)) - labels) / 64}

    def evaluate(self, parameters):
        labels = np.arange(200) % 2
        inputs = np.random.default_rng(99).normal(size=(200, 2)) + 4 * labels[:, None]
        scores = (inputs - parameters["norm.running_mean"]) @ parameters["w"]
        return {"accuracy": np.mean((scores > 0) == labels)}


class Turns(Pull):
    """An app whose four nodes train in turns, and report no loss."""

    lr, is_app, is_sampled, num_examples = 0.5, True, True, 1

    def __init__(self, node):
        super().__init__(node)
        self.index = node.index

    def begin_round(self, number):
        self.num_examples = int(number % 4 == self.index)

    def gradient(self, parameters):
        return (None, super().gradient(parameters)[1]) if self.num_examples else None


class LoudAndQuiet:
    def __init__(self, node):
        self.rng = np.random.default_rng(node.index)

    def initial_parameters(self):
        return {"loud": np.zeros(600), "quiet": np.zeros(600)}

    def gradient(self, parameters):
        return 1.0, {"loud": 1e4 * self.rng.normal(size=600), "quiet": parameters["quiet"] - 1}
