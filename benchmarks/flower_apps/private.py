"""Opacus clips each example's gradient and adds noise. The noise is seeded only to compare."""

import warnings

import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from benchmarks.flower_apps.common import own_data, reply, seed_of, serving
from benchmarks.flower_apps.with_torch import accuracy, drawn, epoch, loaded

warnings.filterwarnings("ignore", "Full backward hook")

client = ClientApp()


def network():
    return nn.Sequential(nn.Linear(196, 32), nn.Tanh(), nn.Linear(32, 10))


@client.train()
def train(message, context):
    model, seed = loaded(network, message.content["arrays"]), seed_of(message, context)
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), 0.4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        expected_batch_size=32,
        generator=torch.Generator().manual_seed(seed),
    )
    data = own_data(context)
    epoch(GradSampleModule(model), optimizer, data, seed)
    return reply(message, len(data[1]), ArrayRecord(model.state_dict()))


server = serving(
    lambda: FedAvg(fraction_evaluate=0),
    drawn(network),
    lambda arrays: accuracy(loaded(network, arrays)),
)
