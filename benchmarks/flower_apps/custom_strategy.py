"""A CNN with BatchNorm, under a strategy that lowers lr and notes each round's loss."""

from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from benchmarks.flower_apps.common import serving
from benchmarks.flower_apps.with_torch import accuracy, drawn, loaded, train_by_sgd

client = ClientApp()


def network():
    return nn.Sequential(
        nn.Unflatten(1, (1, 14, 14)),
        nn.Conv2d(1, 12, 4, stride=2),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(432, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


class Decaying(FedAvg):
    def start(self, *args, **kwargs):
        self.losses = []
        return super().start(*args, **kwargs)

    def configure_train(self, server_round, arrays, config, grid):
        if server_round % 5 == 0:
            config["lr"] *= 0.7
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.losses.append(metrics["train_loss"])
        return arrays, metrics


@client.train()
def train(message, context):
    return train_by_sgd(loaded(network, message.content["arrays"]), message, context)


server = serving(
    lambda: Decaying(fraction_evaluate=0),
    drawn(network),
    lambda arrays: accuracy(loaded(network, arrays)),
    lr=0.02,
)
