"""Tasks for the vector engine's tests, and a quick way to run one."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from beer_flwr.fleet.config import load_fleet
from beer_flwr.simulate.vector.simulation import Simulation

REFERENCE_DATA = os.environ.get("BEER_REFERENCE_DATA")
needs_reference_data = pytest.mark.skipif(not REFERENCE_DATA, reason="BEER_REFERENCE_DATA is unset")


def use(task):
    return f"{Path(__file__)}:{task}"


def fleet(values):
    options = {f"task.options.{k}": v for k, v in values.get("task.options", {}).items()}
    flat = {key: value for key, value in values.items() if key != "task.options"} | options
    return load_fleet(None, [f"{key}={json.dumps(value)}" for key, value in flat.items()])


def simulation(values):
    return Simulation(fleet(values))


def finished(values):
    run = simulation(values)
    for _ in range(run.recipe.last_round):
        run.step()
    return run


class LeastSquares:
    """Options: `A` and `b`, with an entry for each node, and `x0`."""

    def __init__(self, node):
        self.a, self.b = (np.array(node.options[key][node.index]) for key in "Ab")
        self.x0 = np.array(node.options["x0"])
        self.num_examples = node.index + 1

    def initial_parameters(self):
        return {"x": self.x0}

    def gradient(self, parameters):
        x = parameters["x"]
        residual = self.a @ x - self.b
        return residual @ residual / 2, {"x": self.a.T @ residual + 0.1 * x / (1 + x**2) ** 2}


class Everything:
    """Every role of a tensor, the round's number, and draws from both global generators."""

    def __init__(self, node):
        self.roles = {"running": "buffer", "fixed": "frozen"}
        self.index, self.num_examples, self.round = node.index, 10 + node.index**2, 0
        self.size = node.options.get("size", 70)

    def initial_parameters(self):
        x, fixed = np.full(self.size, float(self.index)), np.full(3, self.index + 1.0)
        return {"x": x, "running": np.zeros(2), "fixed": fixed, "count": np.array([self.index])}

    def begin_round(self, number):
        self.round = number + random.random()

    def gradient(self, parameters):
        parameters["running"][:] = 0.9 * parameters["running"] + 0.1 * self.index
        noise = np.random.normal(size=self.size) + random.random() / self.round
        offset = parameters["x"] - self.index * parameters["fixed"][0] + noise
        return float(offset @ offset), {"x": offset}

    def evaluate(self, parameters):
        return {"distance": np.abs(parameters["x"] - self.index).mean()}


class Restless(Everything):
    def evaluate(self, parameters):
        return {"luck": np.random.random()}


class LateDrawer(Everything):
    def begin_round(self, number):
        self.round = number

    def gradient(self, parameters):
        return 1.0, {"x": np.random.normal(size=self.size) if self.round > 2 else np.ones(70)}


class Wide:
    """Options: `size`, and `ballast`, the bytes that each node holds besides."""

    def __init__(self, node):
        self.size = node.options["size"] + node.index * node.options.get("growing", 0)
        self.ballast = np.ones(node.options.get("ballast", 0), np.uint8)
        self.index = node.index

    def initial_parameters(self):
        return {"x": np.linspace(0, 1, self.size, dtype=np.float32)}

    def gradient(self, parameters):
        return 1.0, {"x": parameters["x"] - self.index}


class Stackable(Wide):
    """Its stack returns what the option `fault` asks for."""

    def __init__(self, node):
        super().__init__(node)
        self.fault = node.options.get("fault")

    @staticmethod
    def stack(tasks):
        return None if tasks[0].fault == "declines" else _Stack(tasks[0].fault, len(tasks))


class Overriding(Stackable):
    def gradient(self, parameters):
        return 7.0, {"x": parameters["x"]}


class _Stack:
    def __init__(self, fault, count):
        self.fault, self.count = fault, count

    def gradient(self, parameters):
        gradient = parameters["x"] - np.arange(self.count, dtype=np.float32)[:, None]
        if self.fault == "raises":
            raise KeyError("no such batch")
        if self.fault == "nan":
            gradient[2, 0] = np.nan
        if self.fault == "all nan":
            gradient[:] = np.nan
        losses = 2.0 if self.fault == "one loss" else np.full(self.count, 2.0)
        return losses, {"x": gradient[0] if self.fault == "one row" else gradient}
