"""Tasks that train as a Flower app does: in each round, many steps of a new optimizer.

The option `app` names one of APPS. The algorithm `fedavg` is then that app's FedAvg.
"""

import re
import sys
import sysconfig
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from beer_flwr.tasks import partition
from benchmarks import networks
from benchmarks.fleet import ROOT

sys.path.append(str(ROOT / "paper"))
from data_sets import fashion_mnist

SKEW = "dirichlet:0.3"
PACKAGES = ["asyncio", "email", "logging", "xml", "unittest"]
PACKAGES += ["http", "multiprocessing", "importlib", "urllib", "concurrent"]


def pictures(node, count):
    """This node's part of the first `count` of Fashion-MNIST, and the whole test set."""
    (images, labels), test = fashion_mnist()
    own = partition(labels[:count], node, SKEW)
    return [(x.reshape(-1, 1, 28, 28), y) for x, y in ((images[own], labels[own]), test)]


def source_bytes(node):
    """Each node reads another package of Python's own library. The test has some of all."""
    texts = [np.frombuffer(source_of(package), np.uint8) for package in PACKAGES]
    windows = [_shuffled_rows(text, networks.CONTEXT + 1) for text in texts]
    own, test = windows[node.index][100:], np.concatenate([each[:100] for each in windows])
    return [(each[:, :-1], each[:, 1:]) for each in (own, test)]


def source_words(node):
    """Runs of 16 words from those packages, to be told apart by their package."""
    words, labels = _labelled_words()
    own = 4000 + partition(labels[4000:], node, SKEW)
    return (words[own], labels[own]), (words[:4000], labels[:4000])


@cache
def _labelled_words():
    runs = []
    for package in PACKAGES:
        words = [
            zlib.crc32(word) % networks.WORDS for word in re.findall(rb"\w+", source_of(package))
        ]
        runs.append(_shuffled_rows(np.array(words), 16))
    labels = np.repeat(np.arange(len(runs)), [len(each) for each in runs])
    order = np.random.default_rng(0).permutation(len(labels))
    return np.concatenate(runs)[order], labels[order]


@cache
def source_of(package):
    folder = Path(sysconfig.get_path("stdlib"), package)
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))


def _shuffled_rows(values, length):
    rows = values[: len(values) // length * length].reshape(-1, length)
    return np.random.default_rng(0).permutation(rows).astype(np.int64)


@dataclass(frozen=True)
class Plan:
    network: Callable
    data: Callable
    optimizer: Callable
    batch: int = 32
    steps: int | None = None  # in a round. Else it is one pass over the node's data


SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9, fused=True)
ADAM = partial(torch.optim.Adam, lr=0.003, fused=True)
APPS = {
    "mlp": Plan(networks.mlp, partial(pictures, count=16_000), SGD),
    "quickstart": Plan(networks.quickstart, partial(pictures, count=16_000), SGD),
    "cnn": Plan(networks.cnn, partial(pictures, count=12_000), SGD),
    "transformer": Plan(networks.Transformer, source_bytes, ADAM, batch=8, steps=12),
    "resnet": Plan(networks.resnet, partial(pictures, count=60_000), SGD, batch=16, steps=6),
    "embedding": Plan(networks.bag_of_words, source_words, ADAM),
}


class App:
    lr = 1.0
    is_app = True
    shared_evaluation = True

    def __init__(self, node):
        self._plan = plan = APPS[node.options["app"]]
        torch.manual_seed(node.seed)
        self._network = plan.network().to(memory_format=torch.channels_last)
        self._state = {key: value.numpy() for key, value in self._network.state_dict().items()}
        self._train, self._test = (
            (torch.from_numpy(x), torch.from_numpy(y.astype(np.int64))) for x, y in plan.data(node)
        )
        self._order = torch.Generator().manual_seed(1000 * node.seed + node.index)
        self.num_examples = len(self._train[0])
        self.roles = {key: "buffer" for key in self._state if ".running_" in key}

    def initial_parameters(self):
        return {key: array.copy() for key, array in self._state.items() if array.dtype.kind == "f"}

    def gradient(self, parameters):
        self._load(parameters)
        plan, (inputs, labels), losses = self._plan, self._train, []
        optimizer = plan.optimizer(self._network.train().parameters())
        order = torch.randperm(len(inputs), generator=self._order)
        for batch in order.split(plan.batch)[: plan.steps]:
            optimizer.zero_grad()
            loss = cross_entropy(self._network(inputs[batch]), labels[batch].flatten())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        for key in self.roles:
            parameters[key][...] = self._state[key]
        trained = parameters.keys() - self.roles.keys()
        return np.mean(losses), {key: parameters[key] - self._state[key] for key in trained}

    @torch.no_grad()
    def evaluate(self, parameters):
        self._load(parameters)
        network, (inputs, labels) = self._network.eval(), self._test
        logits, labels = torch.cat([network(each) for each in inputs.split(250)]), labels.flatten()
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"accuracy": accuracy.item(), "loss": cross_entropy(logits, labels).item()}

    def _load(self, parameters):
        for key, array in parameters.items():
            self._state[key][...] = array
