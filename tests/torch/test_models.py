"""A loop under `join`: its evaluations, where it starts, its final model, and live changes."""

import threading

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from beer_flwr.report.history import History
from beer_flwr.wire.model_files import LARGE_BYTES
from tests.support.processes import beer, eventually
from tests.torch.support import EXACT


class Counter(nn.Module):
    """Under SGD at the rate 1, each step adds 1 to `x`."""

    def __init__(self, start=0.0):
        super().__init__()
        self.x = nn.Parameter(torch.full([4], start))

    def forward(self):
        return -self.x.sum()


def steps(optimizer, model):
    for _ in optimizer.batches([0]):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
        yield optimizer.round


def peaked(model):
    return {"accuracy": 1 - abs(model.x[0].item() - 20) / 100}


@pytest.mark.parametrize("how", ["evaluate", "metrics"])
def test_the_best_and_final_models_outlast_the_scripts(fleet, deployment, how):
    values = {"fleet.grace": 2, "fleet.min-nodes": 2, "fleet.evaluate-every": 10}
    fleet.start(3, 40, EXACT | values)

    def node(index):
        model, options = Counter(), {"evaluate": peaked} if how == "evaluate" else {}
        with fleet.join(
            index, model, torch.optim.SGD(model.parameters(), 1), **options
        ) as optimizer:
            for round_ in steps(optimizer, model):
                if how == "metrics" and round_ % 10 == 0:
                    optimizer.metrics.update(peaked(model))
        return model.x[0].item()

    assert fleet.run(lambda index: index == 2 or node(index))[:2] == pytest.approx([40, 40])
    rows = History.load(deployment.out(0)).evaluations
    assert [row.round for row in rows] == [10, 20, 30, 40]
    assert deployment.summary(0)["metrics"] == pytest.approx({"accuracy": 0.8})
    eventually(lambda: deployment.status()["evaluation"]["round"] == 40)
    np.testing.assert_allclose(deployment.pull()[0]["x"], 40, rtol=1e-5)
    np.testing.assert_allclose(deployment.pull("--best")[0]["x"], 20, rtol=1e-5)
    assert node(2) == pytest.approx(40)  # it was down as the run ended


def test_evaluate_changes_no_bit(fleet):
    def run(evaluate):
        fleet.start(1, 12, {"training.local-steps": 3, "fleet.evaluate-every": 2})
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 1))
        adam = torch.optim.Adam(model.parameters())
        with fleet.join(0, model, adam, evaluate=evaluate) as optimizer:
            for _ in optimizer.batches([0]):
                optimizer.zero_grad()
                model(torch.randn(8, 40)).square().mean().backward()
                optimizer.step()
        return model.state_dict()

    plain = run(None)
    evaluated = run(lambda model: {"loss": model(torch.randn(8, 40)).square().mean()})
    torch.testing.assert_close(evaluated, plain, rtol=0, atol=0)
    assert fleet.deployment.status()["evaluation"]


def test_two_of_three_scripts_load_a_model_that_start_from_names(fleet, tmp_path):
    save_file(Counter(77.0).state_dict(), tmp_path / "trained.safetensors")
    fleet.start(3, 3, EXACT | {"training.start-from": str(tmp_path / "trained.safetensors")})

    def node(index):
        model = Counter(77.0 * bool(index))
        with fleet.join(index, model, torch.optim.SGD(model.parameters(), 1)) as optimizer:
            first = model.x[0].item()
            [*steps(optimizer, model)]
        return first, model.x[0].item()

    assert fleet.run(node) == [(77, pytest.approx(80))] * 3


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_a_loop_follows_a_new_lr_more_rounds_a_stop_and_an_extension(fleet, deployment, topology):
    fleet.start(3, 10**6, EXACT | {"fleet.topology": topology})
    admin, seen = deployment.bundles / "admin", {}

    def steer():
        eventually(lambda: seen)
        deployment.init({"training.lr": 0.5, "training.rounds": 2 * 10**6})
        deployment.apply()
        changed = max(seen)
        eventually(lambda: max(seen) > changed + 10)
        beer("stop", admin)

    def node(index):
        model = Counter()
        sgd = torch.optim.SGD(model.parameters(), 1)
        with fleet.join(index, model, sgd) as optimizer:
            scheduler = torch.optim.lr_scheduler.LambdaLR(sgd, lambda step: 1)
            for round_ in steps(optimizer, model):
                scheduler.step()
                if index == 0:
                    seen[round_] = model.x[0].item(), optimizer.rounds
        return model.x[0].item()

    steering = threading.Thread(target=steer)
    steering.start()
    [stopped_at] = set(fleet.run(node))
    steering.join()
    last = max(seen)
    assert (seen[1], seen[last][1]) == ((1, 10**6), last)
    assert 2 * 10**6 in {rounds for _, rounds in seen.values()}
    assert seen[last - 1][0] - seen[last - 2][0] == pytest.approx(0.5, abs=0.01)
    summary, history = deployment.summary(0), History.load(deployment.out(0))
    assert (summary["rounds"], summary["settings"]["lr"]) == (last, 0.5)
    assert (history.start.rounds, history.start.settings["lr"]) == (last, 0.5)
    assert history.round == last + summary["consensus_rounds"]

    deployment.init({"training.rounds": last + 10})
    deployment.apply()
    assert fleet.run(node) == pytest.approx([stopped_at + 5] * 3, abs=0.01)
    assert deployment.summary(0)["rounds"] == last + 10


def test_a_large_frozen_base_is_not_left_at_the_relay(fleet, deployment):
    fleet.start(2, 3, EXACT | {"fleet.grace": 1, "fleet.min-nodes": 1})

    def node(index):
        model = Counter()
        model.base = nn.Parameter(torch.ones(LARGE_BYTES // 4 + 1), requires_grad=False)
        with fleet.join(index, model, torch.optim.SGD([model.x], 1)) as optimizer:
            [*steps(optimizer, model)]

    node(0)
    assert 0 < deployment.summary(0)["nodes"][0]["deposit_bytes_sent"] < 2000
    pulled, printed = deployment.pull()
    assert list(pulled) == ["x"] and "load it over the base model" in printed
    node(1)
    assert deployment.model(1)["x"][0] == 3 and deployment.model(1)["base"].all()
