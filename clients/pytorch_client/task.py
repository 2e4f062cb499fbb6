"""The model, optimizer and data: as a Task for `beer simulate`, and in parts for train.py."""

import torch
from fashion_mnist import loaders
from models import MODELS
from torch import nn

from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.tasks import NodeInfo
from beer_flwr.torch import TorchTask

OPTIMIZERS = {"sgd": (torch.optim.SGD, 0.05), "adam": (torch.optim.Adam, 0.001)}
DEFAULTS = {
    "model": "mlp",
    "optimizer": "sgd",
    "lr": None,
    "data": None,
    "partition": "by-label",
    "batch-size": 32,
    "workers": 0,
}


def parts(node: NodeInfo, device: str = "cpu", **overrides):
    """The model, its optimizer, this node's loader and the test batches, by `task.options`."""
    options = DEFAULTS | dict(node.options) | {k: v for k, v in overrides.items() if v is not None}
    for key in options.keys() - DEFAULTS.keys():
        raise ConfigError(f"there is no option {key!r}. {suggestion(key, DEFAULTS)}")
    torch.manual_seed(node.seed)  # optional: with equal models, the start costs no transfer
    model = _choose(MODELS, "model", options)().to(device)
    kind, usual_lr = _choose(OPTIMIZERS, "optimizer", options)
    optimizer = kind(model.parameters(), lr=usual_lr if options["lr"] is None else options["lr"])
    data = [options[key] for key in ("data", "partition", "batch-size", "workers")]
    return model, optimizer, *loaders(node, *data)


def make(node: NodeInfo) -> TorchTask:
    model, optimizer, train, test = parts(node)
    task = TorchTask(model, train, nn.CrossEntropyLoss(), optimizer=optimizer, test=test)
    task.shared_evaluation = True  # every node has the same test set, so one can judge for all
    return task


def _choose(choices: dict, key: str, options: dict):
    name = str(options[key]).lower()
    if name not in choices:
        raise ConfigError(f"there is no {key} {name!r}. {suggestion(name, choices)}")
    return choices[name]
