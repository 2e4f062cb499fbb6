"""What the apps share: their data, their replies and their ServerApp."""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import ServerApp

from beer_flwr.tasks import NodeInfo, partition
from benchmarks.fleet import ROOT

sys.path.append(str(ROOT / "paper"))
from data_sets import fashion_mnist

EXAMPLES = 8000


@cache
def halved():
    """Fashion-MNIST at 14 by 14 pixels."""
    (images, labels), test = fashion_mnist()
    return [
        (x.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(len(x), -1), y.astype(np.int64))
        for x, y in ((images[:EXAMPLES], labels[:EXAMPLES]), test, (images[-2000:], labels[-2000:]))
    ]


def test_set():
    return halved()[1]


def public_data():
    """Examples that no node has."""
    return halved()[2]


def own_data(context):
    (images, labels), node = halved()[0], context.node_config
    info = NodeInfo("", node["partition-id"], node["num-partitions"], context.run_config["seed"])
    own = partition(labels, info, "dirichlet:0.3")
    return images[own], labels[own]


def seed_of(message, context):
    """So that a node draws the same batches and noise by every route."""
    numbers = context.run_config["seed"], context.node_config["partition-id"]
    sequence = np.random.SeedSequence([*numbers, message.content["config"]["server-round"]])
    return int(sequence.generate_state(1)[0])


def batches(count, seed, size=32):
    return np.array_split(np.random.default_rng(seed).permutation(count), -(-count // size))


def reply(message, examples, arrays=None, **metrics):
    content = RecordDict({"metrics": MetricRecord({"num-examples": examples, **metrics})})
    if arrays is not None:
        content["arrays"] = arrays
    return Message(content, reply_to=message)


def serving(make_strategy, initial, accuracy=None, **config):
    """`accuracy` scores the final arrays. Without it, the nodes' last evaluation counts."""
    app = ServerApp()

    @app.main()
    def main(grid, context):
        run, strategy = context.run_config, make_strategy()
        rounds, arrays = run["num-server-rounds"], initial(run["seed"])
        result = strategy.start(grid, arrays, rounds, train_config=ConfigRecord(config))
        if accuracy:
            score = accuracy(result.arrays)
        else:
            score = result.evaluate_metrics_clientapp[rounds]["accuracy"]
        Path(run["score-file"]).write_text(json.dumps(score))

    return app
