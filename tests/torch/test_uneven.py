"""`join` and TorchTask with a slow device, and with a bad batch."""

import time

import pytest
import torch
from torch import nn

from tests.torch.support import Point, half_square, pull_to, train

on_both = pytest.mark.parametrize("topology", ["auto", "ring"])


@on_both
@pytest.mark.parametrize("local_steps", [1, 8])
def test_a_slow_loop_takes_fewer_steps_and_its_data_counts(fleet, topology, local_steps):
    values = {"fleet.pace": "typical", "fleet.topology": topology, "training.lr": 0.1}
    fleet.start(3, 240 // local_steps, values | {"training.local-steps": local_steps})

    def node(index):
        model, steps = Point(), 0
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        with fleet.join(index, model, sgd) as optimizer:
            for inputs, target in optimizer.batches(pull_to((3, 1, -1)[index])):
                time.sleep(0.1 if index == 0 else 0.005)
                optimizer.zero_grad()
                half_square(model(inputs), target).backward()
                optimizer.step()
                steps += 1
        return steps, model.x.detach()

    (steps, x), *others = fleet.run(node)
    assert steps < 200 and all(torch.equal(x, theirs) for _, theirs in others)
    assert 0.1 < x.mean() < 1.3  # the optimum is 1, and 0 without the slow node


@pytest.mark.parametrize("local_steps", [1, 3])
@pytest.mark.parametrize("fault", ["ignored labels", "NaN inputs"])
def test_a_bad_batch_is_skipped(fleet, fault, local_steps):
    fleet.start(2, 30, {"training.local-steps": local_steps})
    labels = torch.tensor([0, 1]).repeat(8)
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(0)) + 4 * labels[:, None]
    bad = (inputs, labels * 0 - 100) if fault == "ignored labels" else (inputs * torch.nan, labels)

    models = [nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)) for _ in range(2)]

    def node(index):
        model = models[index]
        with fleet.join(index, model, torch.optim.Adam(model.parameters(), 0.05)) as optimizer:
            batches = [(inputs, labels)] * 4 + [bad] * index
            train(optimizer, model, batches, nn.functional.cross_entropy)
        return model.eval()(inputs).argmax(1)

    assert all(torch.equal(answers, labels) for answers in fleet.run(node))
    skipped = fleet.deployment.summary(1)["nodes"][0]["health"]["skipped_batches"]
    assert skipped == 6 * local_steps * (fault == "NaN inputs")
