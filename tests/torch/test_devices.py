"""A module away from the CPU must train as one on it.

The lazy device computes on the CPU but, like CUDA, refuses `.numpy()` and mixing with CPU tensors.
"""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn, optim

from beer_flwr.torch import TorchTask
from tests.torch.support import half_square, needs_cuda, seeded, train


@cache
def start_lazy_backend():
    pytest.importorskip("torch._lazy.ts_backend").init()


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    if request.param == "lazy":
        start_lazy_backend()
    with pytest.raises(TypeError, match="can't convert"):
        torch.ones(1).to(request.param).numpy()
    return request.param


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 2)
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.level, self.calls = (self.level + x.mean()) / 2, self.calls + 1
        return self.head(self.frozen(x))


def batches(seed, device="cpu", dtype=torch.float32):
    values = torch.randn(4, 5, generator=torch.Generator().manual_seed(seed)).to(dtype)
    return [(values[:, :3].to(device), values[:, 3:].to(device))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_a_node_joins_trains_and_restarts(fleet, device, dtype, tolerance):
    def node(index, model, device, until=None):
        optimizer = optim.Adam(model.parameters(), lr=0.05)
        with fleet.join(index, model, optimizer, max_grad_norm=1.0) as optimizer:
            train(optimizer, model, batches(index, device, dtype), half_square, until=until)
        kept = [*model.state_dict().values(), optimizer.state[model.head.bias]["exp_avg"]]
        assert {tensor.device.type for tensor in kept} == {device}
        return fleet.deployment.model(index) if optimizer.finished else None

    def run(device):
        def network(seed):
            return seeded(Network, seed).to(dtype).to(device)

        fleet.start(2, 3, {"training.compressor": "none"})
        models = [network(0), network(1)]
        together = fleet.run(lambda index: node(index, models[index], device))
        fleet.start(1, 3, {"training.local-steps": 2})
        node(0, network(0), device, until=1)
        restarted = node(0, network(1), device)
        fleet.deployment.values["training.local-steps"] = 1
        return [*together, restarted]

    torch.testing.assert_close(run(device), run("cpu"), rtol=0, atol=tolerance)


def test_a_task_moves_its_batches(device):
    def run(device):
        model = seeded(Network).to(device)
        task = TorchTask(model, batches(0), half_square, test=batches(1))
        parameters = {name: np.array(a) for name, a in task.initial_parameters().items()}
        return task.gradient(parameters), task.evaluate(parameters), task.export(parameters)

    torch.testing.assert_close(run(device), run("cpu"), rtol=0, atol=1e-4)
