"""An ordinary ClientApp. Only its last line knows of BEER."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from beer_flwr.flower import wrap
from fashion_app import task

app = ClientApp()


def load_data(context: Context, split: str):
    node, run = context.node_config, context.run_config
    place = int(node["partition-id"]), int(node["num-partitions"])
    return task.load_partition(run["data-dir"], split, *place, run["dirichlet-alpha"], run["seed"])


@app.train()
def train(message: Message, context: Context) -> Message:
    weights = message.content["arrays"].to_numpy_ndarrays()
    config, run = message.content["config"], context.run_config
    images, labels = load_data(context, "train")
    seed = [run["seed"], int(context.node_config["partition-id"]), config["server-round"]]
    rng = np.random.default_rng(seed)
    loss = task.train(
        weights, images, labels, run["local-steps"], run["batch-size"], config["lr"], rng
    )
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    images, labels = load_data(context, "t10k")
    metrics = task.test(message.content["arrays"].to_numpy_ndarrays(), images, labels)
    content = RecordDict({"metrics": MetricRecord({**metrics, "num-examples": len(labels)})})
    return Message(content, reply_to=message)


app = wrap(app)
