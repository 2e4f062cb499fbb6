"""A 784-64-10 network on Fashion-MNIST.

Options: `data` (a folder), `partition`, `batch-size` and `hidden`.
"""

from data_sets import fashion_mnist

from beer_flwr.tasks import partition
from beer_flwr.tasks.batches import Shard
from beer_flwr.tasks.classifier import Classifier


def make(node):
    train, test = fashion_mnist(node.options.get("data"))
    own = partition(train[1], node, node.options.get("partition", "by-label"))
    shard = Shard(own, node, node.options.get("batch-size", 32))
    return Classifier(node, train, test, shard, hidden=node.options.get("hidden", 64))
