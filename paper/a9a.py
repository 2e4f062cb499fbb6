"""The paper's task: logistic regression with a nonconvex penalty, on a9a sorted by label.

Options: `data` (the folder of a9a and a9a.t), `partition`, `batch-size`, and `gradient-norm`
(false leaves out that metric, which takes most of an evaluation's time).
"""

import numpy as np
from data_sets import a9a

from beer_flwr.tasks import partition
from beer_flwr.tasks.batches import Shard, stacked_batches

PENALTY = 0.05
NODES_AT_ONCE = 40  # the batches of 10,000 would take 500 MB


class A9a:
    shared_evaluation = True

    def __init__(self, node):
        self.train, self.test = a9a(node.options.get("data"))
        own = partition(self.train[1], node, node.options.get("partition", "by-label"))
        self.shard = Shard(own, node, node.options.get("batch-size", 100))
        self.num_examples = len(own)
        self.node = node

    def initial_parameters(self):
        return {"x": np.random.default_rng(self.node.seed).random(self.train[0].shape[1])}

    def gradient(self, parameters):
        return batch_gradient(parameters, self.train, self.shard.batches(1)[0])

    def evaluate(self, parameters):
        features, labels = self.test
        metrics = {"accuracy": np.mean((features @ parameters["x"] > 0) == (labels > 0))}
        if self.node.options.get("gradient-norm", True):
            loss, gradient = batch_gradient(parameters, self.train, slice(None))
            metrics |= {"loss": loss, "gradient_norm": np.linalg.norm(gradient["x"])}
        return metrics

    @staticmethod
    def stack(tasks):
        return Stack(tasks)


class Stack:
    def __init__(self, tasks):
        self.train = tasks[0].train
        self.batches = stacked_batches([task.shard for task in tasks])

    def gradient(self, parameters):
        x, batches = parameters["x"], next(self.batches)
        losses, gradients = np.empty(len(x)), np.empty_like(x)
        for start in range(0, len(x), NODES_AT_ONCE):
            some = slice(start, start + NODES_AT_ONCE)
            losses[some], named = batch_gradient({"x": x[some]}, self.train, batches[some])
            gradients[some] = named["x"]
        return losses, {"x": gradients}


def batch_gradient(parameters, examples, batch):
    """For one node, or for many along a leading axis."""
    x, features, labels = parameters["x"], examples[0][batch], examples[1][batch]
    margins = labels * (features @ x[..., None])[..., 0]
    losses = np.maximum(-margins, 0) + np.log1p(np.exp(-np.abs(margins)))
    slopes = -labels * np.exp(-margins - losses) / labels.shape[-1]
    loss = losses.mean(axis=-1) + PENALTY * (x**2 / (1 + x**2)).sum(axis=-1)
    gradient = (slopes[..., None, :] @ features)[..., 0, :] + 2 * PENALTY * x / (1 + x**2) ** 2
    return loss, {"x": gradient}
