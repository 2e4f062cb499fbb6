"""Each node keeps its last layer to itself, and is scored on a fifth of its own examples."""

import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.flower_apps.common import own_data, reply, seed_of, serving
from benchmarks.flower_apps.with_torch import accuracy, drawn, epoch, mlp

client = ClientApp()


def personal(message, context):
    """The model, the data to train on, and the data to be scored on."""
    model, (images, labels) = mlp(), own_data(context)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict(), strict=False)
    if "head" in context.state:
        model[2].load_state_dict(context.state["head"].to_torch_state_dict())
    held = torch.arange(len(labels)).numpy() % 5 == 0
    return model, (images[~held], labels[~held]), (images[held], labels[held])


@client.train()
def train(message, context):
    model, data, _ = personal(message, context)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    loss = epoch(model, optimizer, data, seed_of(message, context))
    context.state["head"] = ArrayRecord(model[2].state_dict())
    return reply(message, len(data[1]), ArrayRecord(model[:2].state_dict()), train_loss=loss)


@client.evaluate()
def evaluate(message, context):
    model, _, data = personal(message, context)
    return reply(message, len(data[1]), accuracy=accuracy(model, data))


server = serving(FedAvg, drawn(mlp))
