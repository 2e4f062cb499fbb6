"""A network with one hidden layer of ReLUs. The same arithmetic serves one node or a fleet."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np

from beer_flwr.core.layout import Array
from beer_flwr.tasks.batches import Shard, stacked_batches
from beer_flwr.tasks.task import NodeInfo, Stack

Examples = tuple[Array, Array]
"""Rows of float32 features, and their labels, which count from 0."""


class Classifier:
    """The task of one node, which draws its batches from its own `shard` of `train`."""

    shared_evaluation = True
    max_loss = 100  # after such a step the ReLUs die, and the loss calms down to that of a guess

    def __init__(
        self, node: NodeInfo, train: Examples, test: Examples, shard: Shard, hidden: int
    ) -> None:
        self.train, self.shard = train, shard
        self._batches = stacked_batches([shard])
        self.num_examples = len(shard.indices)
        self._test, self._hidden, self._seed = test, hidden, node.seed

    @property
    def label_counts(self) -> dict[int, int]:
        return Counter(self.train[1][self.shard.indices].tolist())

    def initial_parameters(self) -> dict[str, Array]:
        rng = np.random.default_rng(self._seed)
        inputs, classes = self.train[0].shape[1], int(self.train[1].max()) + 1
        return {
            "hidden.weight": rng.normal(0, (2 / inputs) ** 0.5, (inputs, self._hidden)),
            "hidden.bias": np.zeros(self._hidden),
            "output.weight": rng.normal(0, self._hidden**-0.5, (self._hidden, classes)),
            "output.bias": np.zeros(classes),
        }

    def gradient(self, parameters: dict[str, Array]) -> tuple[float, dict[str, Array]]:
        loss, gradients = _gradient(parameters, self.train, next(self._batches)[0])
        return float(loss), gradients

    def evaluate(self, parameters: dict[str, Array]) -> dict[str, float]:
        features, labels = self._test
        _, log_probabilities = _forward(parameters, features)
        return {
            "accuracy": float(np.mean(log_probabilities.argmax(axis=1) == labels)),
            "loss": float(_cross_entropy(log_probabilities, _one_hot(labels, log_probabilities))),
        }

    @staticmethod
    def stack(tasks: Sequence["Classifier"]) -> Stack | None:
        shared = all(task.train[0] is tasks[0].train[0] for task in tasks)
        return _Stack(tasks) if shared else None


class _Stack:
    def __init__(self, tasks: Sequence[Classifier]) -> None:
        self._train = tasks[0].train
        self._batches = stacked_batches([task.shard for task in tasks])

    def gradient(self, parameters: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        return _gradient(parameters, self._train, next(self._batches))


def _gradient(
    parameters: dict[str, Array], examples: Examples, batch: Array
) -> tuple[Array, dict[str, Array]]:
    features, labels = examples[0][batch], examples[1][batch]
    hidden, log_probabilities = _forward(parameters, features)
    right = _one_hot(labels, log_probabilities)
    output_error = np.exp(log_probabilities)
    output_error -= right
    output_error /= batch.shape[-1]
    hidden_error = (output_error @ _transposed(parameters["output.weight"])) * (hidden > 0)
    return _cross_entropy(log_probabilities, right), {
        "hidden.weight": _transposed(features) @ hidden_error,
        "hidden.bias": hidden_error.sum(axis=-2),
        "output.weight": _transposed(hidden) @ output_error,
        "output.bias": output_error.sum(axis=-2),
    }


def _forward(parameters: dict[str, Array], features: Array) -> tuple[Array, Array]:
    hidden = features @ parameters["hidden.weight"] + parameters["hidden.bias"][..., None, :]
    np.maximum(hidden, 0, out=hidden)
    logits = hidden @ parameters["output.weight"] + parameters["output.bias"][..., None, :]
    logits -= logits.max(axis=-1, keepdims=True)
    return hidden, logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def _one_hot(labels: Array, like: Array) -> Array:
    return cast(Array, labels[..., None] == np.arange(like.shape[-1]))


def _cross_entropy(log_probabilities: Array, right: Array) -> Array:
    return cast(Array, log_probabilities.sum((-2, -1), where=right) / np.float32(-right.shape[-2]))


def _transposed(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)
