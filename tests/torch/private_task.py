"""Two clouds of points, of which each node has one, for fleets with [privacy]."""

import os
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from beer_flwr.torch import TorchTask

EXAMPLES = 1003


def data(*classes):
    labels = torch.tensor(classes).repeat(EXAMPLES)[:EXAMPLES]
    noise = torch.randn(EXAMPLES, 4, generator=torch.Generator().manual_seed(sum(classes)))
    return TensorDataset(noise + 3 * labels[:, None] - 1.5, labels)


def loader(*classes, **options):
    return DataLoader(data(*classes), 20, **options)


def model():
    return nn.Linear(4, 2)


def make(node):
    def loss(output, labels):
        if task.round == node.options.get("killed-in"):
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.cross_entropy(output, labels)

    task = TorchTask(model(), loader(node.index % 2), loss, test=[data(0, 1).tensors], lr=0.5)
    task.round, task.begin_round = 0, lambda number: setattr(task, "round", number)
    return task
