"""A service manager may send SIGTERM to a client and to its DataLoader's workers at once."""

import os
import re
import signal

import psutil

from tests.support.processes import ROOT, eventually
from tests.torch.scripts import Script

TASK = """
import torch
from torch.utils.data import DataLoader, TensorDataset
from beer_flwr.torch import TorchTask

def make(node):
    points = TensorDataset(torch.randn(50_000, 4), torch.randn(50_000, 1))
    return TorchTask(torch.nn.Linear(4, 1), DataLoader(points, num_workers=2), torch.nn.MSELoss())
"""


def test_a_client_whose_workers_are_stopped_with_it_leaves_a_checkpoint(deployment, tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    long = {"training.rounds": 10**6, "fleet.checkpoint-rounds": 10**6, "fleet.nodes": 1}
    deployment.init(long | {"task.use": f"{tmp_path / 'task.py'}:make"})
    deployment.relay()
    state, main = deployment.state("node-0"), ROOT / "beer_flwr" / "__main__.py"
    client = Script(
        deployment, tmp_path, main, "client", deployment.node_bundle(0), "--state", state
    )
    deployment.reach(2)
    process = psutil.Process(client.pid)
    eventually(lambda: len(process.children()) == 2)
    for each in [process, *process.children()]:
        os.kill(each.pid, signal.SIGTERM)
    # A worker that is cut off while it hands over a batch may print a traceback of its own.
    assert not re.search(r'File ".*beer_flwr|DataLoader worker', client.ends())
    assert [*state.glob("*/checkpoint.safetensors")]
