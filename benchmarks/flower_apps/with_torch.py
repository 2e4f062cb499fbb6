"""What the PyTorch apps share."""

import torch
from flwr.app import ArrayRecord
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.flower_apps.common import batches, own_data, reply, seed_of, test_set


def mlp():
    return nn.Sequential(nn.Linear(196, 96), nn.ReLU(), nn.Linear(96, 10))


def drawn(network):
    def initial(seed):
        torch.manual_seed(seed)
        return ArrayRecord(network().state_dict())

    return initial


def loaded(network, arrays):
    model = network()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


def epoch(model, optimizer, data, seed, penalty=lambda: 0):
    """The mean loss."""
    (images, labels), losses = map(torch.from_numpy, data), []
    for batch in batches(len(labels), seed):
        optimizer.zero_grad()
        loss = cross_entropy(model(images[batch]), labels[batch])
        (loss + penalty()).backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(losses) / len(losses)


def train_by_sgd(model, message, context, penalty=lambda: 0):
    optimizer = torch.optim.SGD(model.parameters(), message.content["config"]["lr"], momentum=0.9)
    data = own_data(context)
    loss = epoch(model, optimizer, data, seed_of(message, context), penalty)
    return reply(message, len(data[1]), ArrayRecord(model.state_dict()), train_loss=loss)


@torch.no_grad()
def accuracy(model, data=None):
    images, labels = map(torch.from_numpy, data or test_set())
    return (model.eval()(images).argmax(1) == labels).float().mean().item()
