"""A task whose model counts the rounds, so that a model shows which round it is of.

With `COUNTING`, every value of the model of round r is r. Its accuracy peaks at round `peak`.
Options for `evaluate`: it `draws` from every generator, `fails`, `lies` about the accuracy, takes
`evaluate-seconds`, or waits for the `gate` at round `hang-at`. Options of Quadratic hold too.
"""

import random
import time
from pathlib import Path

import numpy as np

USE = f"{__file__}:Scored"
COUNTING = {
    "task.use": USE,
    "training.lr": 1,
    "training.schedule": "constant",
    "training.momentum": 0,
    "training.compressor": "none",
}

MODULE_GENERATOR = np.random.default_rng(5)


class Scored:
    def __init__(self, node):
        self.options, self.index = node.options, node.index
        self.generator = np.random.default_rng(node.index)
        self.round = 0
        random.seed(node.index)
        np.random.seed(node.index)

    def initial_parameters(self):
        x = np.zeros(self.options.get("size", 8), np.float32)
        own = self.options.get("unlike", 0)  # so many of the last values differ between nodes
        x[x.size - own :] = self.index + 1
        return {"x": x}

    def begin_round(self, number):
        self.round = number

    def gradient(self, parameters):
        time.sleep(self.options.get("seconds", 0))
        if self.round == self.options.get("gate-at"):
            self.wait()
        noise = self.draw() if self.options.get("draws") else 0
        return 1.0, {"x": np.full_like(parameters["x"], noise - 1)}

    def evaluate(self, parameters):
        options, round_ = self.options, round(float(parameters["x"][0]))
        time.sleep(options.get("evaluate-seconds", 0))
        if round_ == options.get("hang-at"):
            self.wait()
        if options.get("fails"):
            raise OSError("the test set is gone")
        if options.get("draws"):
            self.draw()
        accuracy = 0.9 - abs(round_ - options.get("peak", 20)) / 1000 - self.index / 10
        return {"accuracy": round_ * 1e6 if options.get("lies") else accuracy, "regret": round_}

    def draw(self):
        own = self.generator.random() + MODULE_GENERATOR.random()
        return (random.random() + np.random.random() + own) / 100

    def wait(self):
        while not Path(self.options["gate"]).exists():
            time.sleep(0.02)


class Exporting(Scored):
    def export(self, parameters):
        x = parameters["x"]
        wide = x.astype(np.float64).reshape(2, -1)
        return {"tied": x, "wide": wide, "sum": np.array(x.sum()), "count": np.arange(3)}
