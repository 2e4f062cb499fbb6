"""The built-in task: a small network that reads 8x8 handwritten digits.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0): its 1,797 test images, as scikit-learn distributes them.
"""

from functools import cache
from pathlib import Path

import numpy as np

from beer_flwr.core.layout import Array
from beer_flwr.errors import ConfigError, suggestion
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


class Digits:
    """One hidden layer of ReLUs. Each node trains on its share and is tested on all digits."""

    def __init__(self, node: NodeInfo) -> None:
        for key, value in node.options.items():
            if key not in _OPTIONS:
                raise ConfigError(f"digits has no option {key!r}. {suggestion(key, _OPTIONS)}")
            if key != "partition" and not (type(value) is int and value > 0):
                raise ConfigError(f"task.options.{key}: must be a whole number from 1.")
        options = {**_OPTIONS, **node.options}
        images, labels, self._test_images, self._test_labels = _data()
        own = partition(labels, node, options["partition"])
        self._images, self._labels = images[own], labels[own]
        self._hidden, self._batch_size = options["hidden"], options["batch-size"]
        self._seed = node.seed
        self._rng = np.random.default_rng([node.seed, node.index])
        self.num_examples = len(own)

    def initial_parameters(self) -> dict[str, Array]:
        rng = np.random.default_rng(self._seed)
        return {
            "hidden.weight": rng.normal(0, (2 / 64) ** 0.5, (64, self._hidden)),
            "hidden.bias": np.zeros(self._hidden),
            "output.weight": rng.normal(0, self._hidden**-0.5, (self._hidden, 10)),
            "output.bias": np.zeros(10),
        }

    def gradient(self, parameters: dict[str, Array]) -> tuple[float, dict[str, Array]]:
        batch = self._rng.integers(self.num_examples, size=self._batch_size)
        images, labels = self._images[batch], self._labels[batch]
        hidden, log_probabilities = _forward(parameters, images)
        output_error = np.exp(log_probabilities)
        output_error[np.arange(len(labels)), labels] -= 1
        output_error /= len(labels)
        hidden_error = (output_error @ parameters["output.weight"].T) * (hidden > 0)
        return _cross_entropy(log_probabilities, labels), {
            "hidden.weight": images.T @ hidden_error,
            "hidden.bias": hidden_error.sum(axis=0),
            "output.weight": hidden.T @ output_error,
            "output.bias": output_error.sum(axis=0),
        }

    def evaluate(self, parameters: dict[str, Array]) -> dict[str, float]:
        _, log_probabilities = _forward(parameters, self._test_images)
        return {
            "accuracy": float(np.mean(log_probabilities.argmax(axis=1) == self._test_labels)),
            "loss": _cross_entropy(log_probabilities, self._test_labels),
        }


def _forward(parameters: dict[str, Array], images: Array) -> tuple[Array, Array]:
    hidden = np.maximum(images @ parameters["hidden.weight"] + parameters["hidden.bias"], 0)
    logits = hidden @ parameters["output.weight"] + parameters["output.bias"]
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def _cross_entropy(log_probabilities: Array, labels: Array) -> float:
    return float(-log_probabilities[np.arange(len(labels)), labels].mean())
