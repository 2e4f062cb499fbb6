"""The built-in task: a small network that reads 8x8 handwritten digits.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0): its 1,797 test images, as scikit-learn distributes them.
"""

from functools import cache
from pathlib import Path

import numpy as np

from beer_flwr.core.layout import Array
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.tasks.batches import Shard
from beer_flwr.tasks.classifier import Classifier
from beer_flwr.tasks.partition import partition
from beer_flwr.tasks.task import NodeInfo

_OPTIONS = {"partition": "by-label", "hidden": 32, "batch-size": 32}


@cache
def _data() -> tuple[Array, Array, Array, Array]:
    """Training images and labels, then test images and labels: every fifth image."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.uint8)
    images, labels = table[:, :-1] / np.float32(16), table[:, -1]
    images -= np.float32(0.3)  # about the mean pixel
    test = np.arange(len(table)) % 5 == 0
    return images[~test], labels[~test], images[test], labels[test]


class Digits(Classifier):
    """Each node trains on its share and is tested on all digits."""

    def __init__(self, node: NodeInfo) -> None:
        for key, value in node.options.items():
            if key not in _OPTIONS:
                raise ConfigError(f"digits has no option {key!r}. {suggestion(key, _OPTIONS)}")
            if key != "partition" and not (type(value) is int and value > 0):
                raise ConfigError(f"task.options.{key}: must be a whole number from 1.")
        options = {**_OPTIONS, **node.options}
        images, labels, test_images, test_labels = _data()
        shard = Shard(partition(labels, node, options["partition"]), node, options["batch-size"])
        super().__init__(
            node, (images, labels), (test_images, test_labels), shard, options["hidden"]
        )
