"""The fleet's model and data: as a Task for `beer simulate`, and in parts for train.py."""

import torch
from fashion_mnist import loaders
from models import MODELS
from torch import nn

from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.tasks import NodeInfo
from beer_flwr.torch import TorchTask

DEFAULTS = {"model": "mlp", "data": None, "partition": "by-label", "batch-size": 32, "workers": 0}


def parts(node: NodeInfo, **overrides):
    """The model, this node's training loader and the test batches, by `task.options`."""
    options = DEFAULTS | dict(node.options) | {k: v for k, v in overrides.items() if v is not None}
    for key in options.keys() - DEFAULTS.keys():
        raise ConfigError(f"there is no option {key!r}. {suggestion(key, DEFAULTS)}")
    name = str(options["model"]).lower()
    if name not in MODELS:
        raise ConfigError(f"there is no model {name!r}. {suggestion(name, MODELS)}")
    torch.manual_seed(node.seed)  # optional: with equal models, the start costs no transfer
    data = [options[key] for key in ("data", "partition", "batch-size", "workers")]
    return MODELS[name](), *loaders(node, *data)


def make(node: NodeInfo) -> TorchTask:
    model, train, test = parts(node)
    task = TorchTask(model, train, nn.CrossEntropyLoss(), test=test)
    task.shared_evaluation = True  # every node has the same test set, so one can judge for all
    return task
