"""Under `overlap`, a loop takes the next round's first steps while the last one is exchanged."""

import json
import logging
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim

from beer_flwr.errors import ConfigError
from beer_flwr.net.client.client import Client
from tests.support.processes import PATIENCE
from tests.torch.scripts import Script
from tests.torch.support import EXACT, Point, assert_same, half_square, pull_to, train

STEPS = {"training.local-steps": 4, "fleet.pace": "slowest"}


def step(optimizer, model, slope):
    """The gradient is the same wherever the model is, so a step's effect is known exactly."""
    optimizer.zero_grad()
    (slope * model.x).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("overlap", [3, 4, 100])
def test_it_steps_on_while_another_node_holds_the_round_up_and_no_step_is_lost(
    fleet, overlap, dtype
):
    fleet.start(2, 5, EXACT | STEPS)
    is_ahead = threading.Event()

    def node(index):
        model, taken = Point().to(dtype), 0
        options = {"overlap": overlap} if index else {}
        with fleet.join(index, model, optim.SGD(model.parameters(), 0.25), **options) as optimizer:
            assert index or is_ahead.wait(PATIENCE)
            while not optimizer.finished:
                step(optimizer, model, 1 + 2 * index)
                if (taken := taken + 1) == 6 and index:
                    assert optimizer.round == 1 and model.x[0] == -6 * 0.25 * 3
                    is_ahead.set()
        return taken, model.x[0].item()

    assert fleet.run(node) == [(20, pytest.approx(-20 * 0.25 * 2))] * 2


def test_with_the_default_compressor_all_end_at_the_optimum(fleet):
    fleet.start(3, 40, STEPS)

    def node(index):
        model = Point(3000)
        with fleet.join(index, model, optim.SGD(model.parameters(), 0.1), overlap=4) as optimizer:
            train(optimizer, model, pull_to(index + 1, 3000), half_square)
        return model

    models = fleet.run(node)
    assert_same(models[0], models[2])
    assert np.abs(models[0].x.detach().numpy() - 2).max() < 0.02


@pytest.fixture
def slow_exchange(monkeypatch):
    def slow(client, exchange=Client.exchange_in_background):
        return SimpleNamespace(done=lambda: False, result=exchange(client).result)

    monkeypatch.setattr(Client, "exchange_in_background", slow)


def test_the_loops_own_metrics_are_recorded_for_their_rounds(fleet, slow_exchange):
    fleet.start(1, 9, STEPS | {"fleet.evaluate-every": 3})
    model = Point()
    with fleet.join(0, model, optim.SGD(model.parameters(), 0.1), overlap=4) as optimizer:
        while not optimizer.finished:
            before = optimizer.round
            step(optimizer, model, 1)
            if optimizer.round > before and optimizer.round % 3 == 0:
                optimizer.metrics["at"] = float(optimizer.round)
    rows = map(json.loads, (fleet.deployment.out(0) / "metrics.jsonl").read_text().splitlines())
    found = {(row["round"], row["mean"]["at"]) for row in rows if row["kind"] == "evaluation"}
    assert found == {(3, 3), (6, 6), (9, 9)}


@pytest.mark.parametrize("overlap", [0, 4])
def test_a_schedule_ends_with_the_run_although_a_restart_repeats_steps(fleet, overlap):
    def run(stop_after=None):
        model, taken = Point(), 0
        with fleet.join(0, model, optim.SGD(model.parameters(), 0.1), overlap=overlap) as optimizer:
            scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
            while not optimizer.finished and taken != stop_after:
                step(optimizer, model, 1)
                scheduler.step()
                taken += 1
        return scheduler.last_epoch

    fleet.start(1, 5, STEPS | {"fleet.checkpoint-rounds": 100})
    assert run(stop_after=11) == 11
    assert run() == 20


def test_statistics_are_learned_however_slow_the_exchange_is(fleet, slow_exchange):
    fleet.start(1, 20, EXACT | STEPS)
    model = nn.BatchNorm1d(1)
    with fleet.join(0, model, optim.SGD(model.parameters(), 0.1), overlap=4) as optimizer:
        train(optimizer, model, [(torch.tensor([[4.0], [6.0]]), torch.zeros(2, 1))], half_square)
    assert model.running_mean.item() == pytest.approx(5, rel=0.02)


def test_a_loop_can_leave_while_its_exchange_waits(fleet):
    fleet.start(2, 5, EXACT | STEPS)
    has_left = threading.Event()

    def node(index):
        model = Point()
        with fleet.join(index, model, optim.SGD(model.parameters(), 0.25), overlap=3) as optimizer:
            for _ in range(5 * index):
                step(optimizer, model, 1)
            assert index or has_left.wait(PATIENCE)
        has_left.set()
        return optimizer.finished

    assert fleet.run(node) == [False, False]


def test_it_says_when_it_cannot_overlap(fleet, caplog):
    fleet.start(1, 2)
    model = Point()
    sgd = optim.SGD(model.parameters(), 0.1)
    for wrong in (True, -1, 0.5):
        with pytest.raises(ConfigError, match="a number of local steps"):
            fleet.join(0, model, sgd, overlap=wrong).__enter__()
    with caplog.at_level(logging.WARNING), fleet.join(0, model, sgd, overlap=2) as optimizer:
        train(optimizer, model, pull_to(1))
    assert "overlap has no effect" in caplog.text


FORKS = """
import os, threading, time
from beer_flwr.net.client.forks import no_fork

entered, steps = threading.Event(), []

def work():
    with no_fork():
        entered.set()
        time.sleep(0.3)
        steps.append("done")

threading.Thread(target=work).start()
entered.wait()
if not os.fork():
    with no_fork():
        print("the child sees", steps, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_fork_waits_for_the_work_in_the_background(deployment):
    (deployment.folder / "forks.py").write_text(FORKS)
    assert "the child sees ['done']" in Script(deployment, deployment.folder, "forks.py").ends()
