"""What a node takes with it across a restart."""

import signal

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

from tests.support.processes import eventually
from tests.torch.scripts import Script
from tests.torch.support import (
    ALONE,
    FUSED,
    Point,
    Zoo,
    assert_same,
    pull_to,
    seeded,
    token_batches,
    train,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_restart_goes_on_exactly_with_the_optimizers_state(fleet, dtype):
    def run(seed, until=None):
        model = seeded(Zoo, seed).to(dtype)
        with fleet.join(0, model, optim.AdamW(model.parameters(), 0.01, fused=FUSED)) as optimizer:
            train(optimizer, model, token_batches(0, 1), cross_entropy, until)
        return model

    fleet.start(1, 12, ALONE)
    expected = run(0)
    fleet.start(1, 12, ALONE)
    run(0, until=5)
    assert_same(run(seed=1), expected)
    assert_same(run(seed=2), expected)  # after the end, from the last checkpoint


def test_a_restart_with_another_optimizer_starts_it_afresh(fleet, caplog):
    fleet.start(1, 8)
    for options, until in (({}, 3), ({"amsgrad": True}, None)):
        model = Point()
        with fleet.join(0, model, optim.Adam(model.parameters(), **options)) as optimizer:
            train(optimizer, model, pull_to(1), until=until)
    assert optimizer.state[model.x]["step"] == 5
    assert "another optimizer" in caplog.text


def test_state_that_cannot_be_stored_does_not_cost_the_checkpoint(fleet, caplog):
    fleet.start(1, 8)
    for until, start in ((3, 0), (None, 3)):
        model = Point()
        with fleet.join(0, model, optim.SGD(model.parameters())) as optimizer:
            assert optimizer.round == start
            optimizer.state[model.x]["odd"] = object()
            train(optimizer, model, pull_to(1), until=until)
    assert "leave out the optimizer's state" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adamax",
        "ASGD",
        "Muon",
        "NAdam",
        "RMSprop",
        "Rprop",
        "SGD",
    ],
)
def test_each_kind_of_optimizer_state_comes_back(fleet, name):
    if not hasattr(optim, name):
        pytest.skip("needs a newer PyTorch")
    options = {"momentum": 0.9} if name in ("RMSprop", "SGD") else {}
    loader = [(torch.eye(3), torch.ones(3, 2))]

    def make(seed):
        model = seeded(lambda: nn.Linear(3, 2, bias=False), seed)
        return model, getattr(optim, name)(model.parameters(), lr=0.05, **options)

    expected, plain = make(0)
    for inputs, target in loader * 6:
        plain.zero_grad()
        nn.functional.mse_loss(expected(inputs), target).backward()
        plain.step()
    fleet.start(1, 6, ALONE)
    for seed, until in ((0, 3), (1, None)):
        model, inner = make(seed)
        with fleet.join(0, model, inner) as optimizer:
            train(optimizer, model, loader, until=until)
    assert_same(model, expected)
    torch.testing.assert_close(inner.state_dict()["state"], plain.state_dict()["state"])


STOPS_ITSELF = """
import os, sys, torch
from torch.utils.data import DataLoader
from beer_flwr.torch import join
from tests.torch.support import Point, pull_to, train

bundle, state, number = sys.argv[1:]
model = Point()
loader = DataLoader(pull_to(1), batch_size=None, num_workers=1, persistent_workers=True)
with join(bundle, model, torch.optim.Adam(model.parameters(), 0.1), state=state) as optimizer:
    train(optimizer, model, loader, until=7)
    os.kill(os.getpid(), int(number))
    train(optimizer, model, loader)
"""


@pytest.mark.parametrize(
    ("number", "status", "checkpoint"), [(signal.SIGKILL, -9, 5), (signal.SIGTERM, 143, 7)]
)
def test_a_killed_process_goes_on_from_its_checkpoint(fleet, number, status, checkpoint):
    def run():
        model = Point()
        with fleet.join(0, model, optim.Adam(model.parameters(), 0.1)) as optimizer:
            first = optimizer.round
            train(optimizer, model, pull_to(1))
        return first, model

    deployment = fleet.deployment
    fleet.start(1, 12, ALONE | {"fleet.checkpoint-rounds": 5})
    arguments = [deployment.node_bundle(0), deployment.state("node-0"), int(number)]
    (deployment.folder / "loop.py").write_text(STOPS_ITSELF)
    process = Script(deployment, deployment.folder, "loop.py", *arguments)
    assert "Traceback" not in process.ends(status)
    first, model = run()
    assert first == checkpoint
    fleet.start(1, 12, ALONE)
    assert_same(model, run()[1])


FORKS = """
import gc, sys, torch
from torch.utils.data import DataLoader
from beer_flwr.torch import join
from tests.torch.support import Point, pull_to, train

def collect(_):
    print("collected:", gc.collect(), flush=True)

gc.disable()  # so that the garbage of the failed connection is still there
model = Point()
loader = DataLoader(pull_to(1), batch_size=None, num_workers=1, worker_init_fn=collect)
with join(sys.argv[1], model, torch.optim.SGD(model.parameters())) as optimizer:
    train(optimizer, model, loader)
"""


def test_a_loaders_worker_leaves_the_garbage_of_a_lost_connection_alone(deployment):
    deployment.init({"fleet.nodes": 1, "training.rounds": 1})
    (deployment.folder / "loop.py").write_text(FORKS)
    node = Script(deployment, deployment.folder, "loop.py", deployment.node_bundle(0))
    eventually(lambda: "is not connected" in node.log)
    deployment.relay()
    assert "collected: 0\n" in node.ends()
