"""A task in which each node pulls towards a point of its own, so that the optimum is their mean."""

import time
from pathlib import Path

import numpy as np


def point(index, size=40, kind="normal"):
    rng = np.random.default_rng([7, index])
    values = rng.standard_cauchy(size) if kind == "heavy" else rng.normal(size=size)
    return (values * (rng.random(size) < 0.05) if kind == "sparse" else values).astype(np.float32)


def error(x, indices, size=40, kind="normal"):
    optimum = np.mean([point(i, size, kind) for i in indices], axis=0)
    return float(np.linalg.norm(x - optimum) / np.linalg.norm(optimum))


class Quadratic:
    """Options: `size`, `kind`, `seconds` a gradient, and a `gate` to wait for in step `gate-at`."""

    def __init__(self, node):
        self.options = node.options
        self.point = point(node.index, node.options.get("size", 40), node.options.get("kind"))
        self.num_examples = node.index + 1
        self.steps = 0

    def initial_parameters(self):
        return {"x": np.zeros_like(self.point)}

    def gradient(self, parameters):
        self.steps += 1
        time.sleep(self.options.get("seconds", 0))
        while self.steps == self.options.get("gate-at") and not Path(self.options["gate"]).exists():
            time.sleep(0.02)
        offset = parameters["x"] - self.point
        return float(offset @ offset) / 2, {"x": offset}

    def evaluate(self, parameters):
        return {"norm": float(np.linalg.norm(parameters["x"]))}
