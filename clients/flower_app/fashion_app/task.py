"""The data and the model. Nothing here knows of Flower or of BEER."""

import gzip
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

LAYERS = (784, 64, 10)


@cache
def load_split(folder, split):
    """The images and labels of "train" or "t10k"."""

    def read(name, header_bytes):
        path = Path(folder).expanduser() / f"{split}-{name}-ubyte.gz"
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} is missing. Install Debian's dataset-fashion-mnist, or set data-dir to "
                "a folder with the four .gz files of Fashion-MNIST."
            )
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, LAYERS[0]), read("labels-idx1", 8)


@cache
def load_partition(folder, split, index, count, alpha, seed):
    """One node's examples. It has the same share of each class in both splits."""
    images, labels = load_split(folder, split)
    own = []
    for label, shares in enumerate(np.random.default_rng(seed).dirichlet([alpha] * count, 10)):
        examples = np.flatnonzero(labels == label)
        own.append(np.split(examples, (shares.cumsum()[:-1] * len(examples)).astype(int))[index])
    own = np.concatenate(own)
    return images[own], labels[own]


def initial_weights(seed):
    rng = np.random.default_rng(seed)
    weights = []
    for inputs, outputs in pairwise(LAYERS):
        weights.append(rng.normal(0, (2 / inputs) ** 0.5, (outputs, inputs)).astype(np.float32))
        weights.append(np.zeros(outputs, np.float32))
    return weights


def forward(weights, images, labels):
    """The mean loss, and each layer's values."""
    w1, b1, w2, b2 = weights
    inputs = images / np.float32(255)
    hidden = np.maximum(inputs @ w1.T + b1, 0)
    logits = hidden @ w2.T + b2
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return -float(logits[np.arange(len(labels)), labels].mean()), inputs, hidden, np.exp(logits)


def train(weights, images, labels, steps, batch_size, lr, rng):
    """SGD on `weights`, in place. Returns the mean loss."""
    if not len(labels):
        return 0.0
    total = 0.0
    for batch in rng.integers(len(labels), size=(steps, batch_size)):
        loss, inputs, hidden, error = forward(weights, images[batch], labels[batch])
        error[np.arange(batch_size), labels[batch]] -= 1
        error *= lr / batch_size
        back = (error @ weights[2]) * (hidden > 0)
        moves = (back.T @ inputs, back.sum(axis=0), error.T @ hidden, error.sum(axis=0))
        for weight, move in zip(weights, moves, strict=True):
            weight -= move
        total += loss
    return total / steps


def test(weights, images, labels):
    if not len(labels):
        return {"loss": 0.0, "accuracy": 0.0}
    loss, _, _, chances = forward(weights, images, labels)
    return {"loss": loss, "accuracy": float(np.mean(chances.argmax(axis=1) == labels))}
