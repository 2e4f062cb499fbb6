"""A small transformer that predicts the next byte. Each node reads a package of Python's own."""

import sysconfig
from pathlib import Path

import torch
from torch import nn

from beer_flwr.torch import TorchTask

PACKAGES = ["asyncio", "email", "logging", "xml", "unittest", "http"]
CONTEXT, WIDTH, BATCH = 32, 48, 16


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)
        self.out = nn.Linear(WIDTH, 256)

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.out(self.layer(self.bytes(text) + self.places.weight, mask)).flatten(0, 1)


def batches(package):
    folder = Path(sysconfig.get_path("stdlib"), package)
    text = torch.tensor(list(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))))
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return [(batch[:, :-1], batch[:, 1:].flatten()) for batch in windows.split(BATCH)]


def make(node):
    torch.manual_seed(node.seed)
    test = [batch for package in PACKAGES for batch in batches(package)[:20]]
    own = batches(PACKAGES[node.index])[20:]
    task = TorchTask(Transformer(), own, nn.CrossEntropyLoss(), test=test)
    task.shared_evaluation = True
    return task
