"""Nodes on threads of the test's own process, which imports torch once, and small models."""

import asyncio
import queue
import shutil
import threading

import pytest
import torch
from torch import nn

from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.client.host import _network_loop
from beer_flwr.net.relay.server import RelayServer
from beer_flwr.torch import join
from tests.support.processes import PATIENCE

EXACT = {"training.compressor": "none", "training.momentum": 0, "training.schedule": "constant"}

# Alone on a graph, a node hands its optimizer the very gradient that the loop has computed.
ALONE = {"training.algorithm": "beer", "training.schedule": "constant"}

FUSED = torch.__version__ >= "2.4"  # the first with fused optimizers for the CPU

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Fleet:
    """A real relay, over gRPC and TLS. It shares the nodes' network thread."""

    def __init__(self, deployment):
        self.deployment = deployment
        self._stop, self._serving = asyncio.Event(), None

    def start(self, nodes, rounds, values=None):
        self.stop()
        # With a memory of an unfinished run, the fleet would wait for `beer apply --replace-run`.
        shutil.rmtree(self.deployment.state("relay-0"), ignore_errors=True)
        for plan in list(self.deployment.folder.rglob("plan-*.json")):
            plan.unlink()
        size = {"fleet.nodes": nodes, "training.rounds": rounds, "fleet.grace": PATIENCE}
        self.deployment.init(size | (values or {}), new_run=True)
        bundle = Bundle.load(self.deployment.bundles / "relays" / "relay-0", "relay")
        server = RelayServer(bundle, self.deployment.state("relay-0"))
        self._stop = asyncio.Event()
        self._serving = asyncio.run_coroutine_threadsafe(
            server.run(None, self._stop), _network_loop()
        )

    def stop(self):
        if self._serving:
            _network_loop().call_soon_threadsafe(self._stop.set)
            self._serving.result(PATIENCE)
            self._serving = None

    def join(self, index, model, optimizer, **options):
        folders = {
            "state": self.deployment.state(f"node-{index}"),
            "out": self.deployment.out(index),
        }
        return join(self.deployment.node_bundle(index), model, optimizer, **folders | options)

    def run(self, node):
        """Calls `node(index)` for every node at once, and returns the results."""
        count, done = len(self.deployment.fleet.names), queue.SimpleQueue()

        def host(index):
            try:
                done.put((index, node(index), None))
            except BaseException as error:
                done.put((index, None, error))

        for index in range(count):
            threading.Thread(target=host, args=[index], daemon=True).start()
        results = [None] * count
        for _ in range(count):
            index, results[index], error = done.get(timeout=PATIENCE)
            if error:
                raise error
        return results


def train(optimizer, model, loader, loss=nn.functional.mse_loss, until=None):
    for inputs, target in optimizer.batches(loader):
        optimizer.zero_grad()
        loss(model(inputs), target).backward()
        optimizer.step()
        if optimizer.round == until:
            break


class Point(nn.Module):
    """With a squared loss, each node pulls it to its own target, so the optimum is their mean."""

    def __init__(self, size=8, start=0.0):
        super().__init__()
        self.x = nn.Parameter(torch.full((size,), start))

    def forward(self, _):
        return self.x


def pull_to(value, size=8, dtype=torch.float32):
    """A loader for Point."""
    return [(torch.zeros(1), torch.full((size,), float(value), dtype=dtype))]


def half_square(output, target):
    return (output - target).square().sum() / 2


class Zoo(nn.Module):
    """One of everything that a module can hold. It reads 4 tokens of 20, and names a token."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6, sparse=True)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.conv = nn.Conv2d(6, 6, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(6)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.head = nn.Linear(6, 20)
        self.unused = nn.Linear(2, 2)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mask", torch.tensor([0.0] * 19 + [-torch.inf]))
        self.register_buffer("scratch", torch.rand(3), persistent=False)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, tokens):
        grid = self.frozen(self.embedding(tokens)).view(-1, 2, 2, 6).permute(0, 3, 1, 2)
        features = self.norm(self.conv(grid)).flatten(1)
        if self.training:
            self.level = 0.9 * self.level + 0.1 * features.detach().abs().mean()
        features = features + self.second(self.first(features).tanh())
        return self.head(features) * self.temperature + self.mask


def token_batches(seed, count=4, device="cpu"):
    """For Zoo: the target is the first token. Tokens from 4 up never occur."""
    tokens = torch.randint(4, (count, 16, 4), generator=torch.Generator().manual_seed(seed))
    return [(batch.to(device), batch[:, 0].to(device)) for batch in tokens]


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


def line(index):
    """A loader. Two nodes' slopes are 1 and 3, so together they fit 2."""
    x = torch.linspace(-1, 1, 16)[:, None]
    return [(x, x * (1 + 2 * index))]


def slope(model):
    return (model(torch.ones(1, 1)) - model(torch.zeros(1, 1))).item()


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
