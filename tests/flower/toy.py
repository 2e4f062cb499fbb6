"""Small apps of both APIs. Each node pulls the model to its own target, so the optimum is known."""

from functools import cache

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from beer_flwr.flower.arrays import from_record, to_record

SHAPES = [(20, 32), (7,)]


def initial():
    return [np.full(shape, 0.5, np.float32) for shape in SHAPES]


@cache
def target(partition):
    rng = np.random.default_rng(partition)
    return [rng.normal(size=shape).astype(np.float32) for shape in SHAPES]


def examples(partition):
    return 10 * (partition + 1)


def optimum(partitions, weighted=True):
    weights = [examples(partition) if weighted else 1 for partition in partitions]
    return np.average([flat(target(partition)) for partition in partitions], 0, weights)


def error(arrays, partitions, weighted=True):
    """The root mean square distance from the optimum. With one node more or less it is over 0.1."""
    return float(np.mean((flat(arrays) - optimum(partitions, weighted)) ** 2) ** 0.5)


def flat(arrays):
    arrays = arrays.to_numpy_ndarrays() if isinstance(arrays, ArrayRecord) else arrays
    return np.concatenate([array.ravel() for array in arrays])


def pulled(weights, partition, lr):
    return [w - np.float32(lr) * (w - t) for w, t in zip(weights, target(partition), strict=True)]


def distance(weights, partition):
    return float(np.mean((flat(weights) - flat(target(partition))) ** 2))


def count_call(context):
    calls = context.state.config_records.setdefault("toy", ConfigRecord({"calls": 0}))
    calls["calls"] += 1
    return calls["calls"]


def message_app(mods=None, noise=0.0):
    """With `noise`, no two calls on a node return the same, as with real minibatches."""
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        partition, config = context.node_config["partition-id"], message.content["config"]
        weights = message.content["arrays"].to_numpy_ndarrays()
        calls = count_call(context)
        metrics = {
            "loss": distance(weights, partition),
            "round": config["server-round"],
            "calls": calls,
            "num-examples": examples(partition),
        }
        weights = pulled(weights, partition, config.get("lr", 0.2))
        weights[1] += np.random.default_rng(calls).normal(0, noise / calls**2, SHAPES[1])
        content = RecordDict({"arrays": ArrayRecord(weights), "metrics": MetricRecord(metrics)})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        partition = context.node_config["partition-id"]
        metrics = {
            "loss": distance(message.content["arrays"], partition),
            "round": message.content["config"]["server-round"],
            "calls": context.state.get("toy", {}).get("calls", 0),
            "num-examples": examples(partition),
        }
        return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)

    return app


class Client(NumPyClient):
    def __init__(self, context):
        self.partition = context.node_config["partition-id"]

    def get_parameters(self, config):
        return initial()

    def fit(self, parameters, config):
        metrics = {"loss": distance(parameters, self.partition), "note": "text"}
        weights = pulled(parameters, self.partition, config.get("lr", 0.2))
        return weights, examples(self.partition), metrics

    def evaluate(self, parameters, config):
        metrics = {"round": config["server-round"]}
        return distance(parameters, self.partition), examples(self.partition), metrics


def numpy_app(mods=None):
    return ClientApp(lambda context: Client(context).to_client(), mods=mods)


def changing(change):
    """A mod that hands the arrays of each train reply, as a list, to `change(arrays, context)`."""

    def mod(message, context, call_next):
        reply = call_next(message, context)
        for key, record in reply.content.array_records.items():
            reply.content[key] = ArrayRecord(change(record.to_numpy_ndarrays(), context))
        return reply

    return mod


def app_of(step):
    """An app whose training is `step(arrays by name, partition) -> arrays by name`."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        arrays = step(from_record(message.content["arrays"]), context.node_config["partition-id"])
        content = {"arrays": to_record(arrays), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    return app
