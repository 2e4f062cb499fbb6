"""Apps made of one function: `step(arrays, node, round)` changes the arrays and returns a count."""

from functools import cache

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from beer_flwr.flower.arrays import from_record, to_record
from tests.flower.grid import FaultyGrid


def starts_at_zero(**shapes):
    def mark(step):
        step.initial = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        return step

    return mark


def client(step, mods=None):
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        arrays, config = from_record(message.content["arrays"]), message.content["config"]
        examples = step(arrays, context.node_config["partition-id"], config["server-round"])
        content = {"arrays": to_record(arrays), "metrics": MetricRecord({"num-examples": examples})}
        return Message(RecordDict(content), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        total = float(message.content["arrays"]["w"].numpy().sum())
        metrics = MetricRecord({"num-examples": 1, "total": total})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def server(step, rounds):
    app = ServerApp()
    app.main()(lambda grid, _: FedAvg().start(grid, to_record(step.initial), rounds))
    return app


@cache
def fedavg(step, nodes, rounds):
    result = FedAvg().start(FaultyGrid(client(step), nodes), to_record(step.initial), rounds)
    return from_record(result.arrays)


def point(node):
    return np.random.default_rng(node).normal(size=50).astype(np.float32)


@starts_at_zero(w=50)
def nine_tenths(arrays, node, round_):
    arrays["w"] += 0.9 * (point(node) - arrays["w"])
    return 70 if node == 0 else 10


@starts_at_zero(w=4)
def add_one(arrays, node, round_):
    arrays["w"] += 1
    return 10


@starts_at_zero(w=4, **{"bn.running_mean": 2})
def lopsided_statistics(arrays, node, round_):
    arrays["bn.running_mean"][:] = 10 if node else 0
    return 10 if node else 980


@starts_at_zero(w=4)
def late_data(arrays, node, round_):
    if node == 2 and round_ < 3:
        return 0
    arrays["w"] += 0.3 * (node - arrays["w"])
    return 10


@starts_at_zero(w=4)
def no_data(arrays, node, round_):
    return 0


@cache
def _examples(seed, count=60):
    """Inputs whose features fall off in size, as real ones do, and their outputs."""
    inputs = np.random.default_rng(seed).normal(size=(count, 300)) / np.arange(1, 301)
    return inputs, inputs @ np.random.default_rng(0).normal(size=(300, 32))


@starts_at_zero(w=(300, 32))
def regression(arrays, node, round_):
    inputs, outputs = _examples(node + 1)
    for _ in range(10):
        arrays["w"] -= 0.5 * inputs.T @ (inputs @ arrays["w"] - outputs) / len(inputs)
    return 10 * (node + 1)


def regression_loss(w):
    inputs, outputs = _examples(99, 500)
    return np.mean((inputs @ w - outputs) ** 2)
