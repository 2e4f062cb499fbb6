"""Apps written as Flower's own PyTorch templates are."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as legacy
from flwr.serverapp import ServerApp

from beer_flwr.core.layout import Role
from beer_flwr.flower import BeerStrategy, wrap
from beer_flwr.flower.arrays import Schema
from beer_flwr.flower.project import Project
from tests.flower import toy
from tests.flower.folder import task_of
from tests.flower.grid import FaultyGrid, train
from tests.support.manual import Page
from tests.support.processes import simulate

torch = pytest.importorskip("torch")

MANUAL = Page("docs/flower.md")
APP = Path(__file__).with_name("pytorch_app")


@pytest.fixture
def task(tmp_path, monkeypatch):
    """The app's module `task`, from a copy that is in the working directory."""
    shutil.copytree(APP, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    yield __import__("pytorchexample.task").task
    for name in [name for name in sys.modules if name.startswith("pytorchexample")]:
        del sys.modules[name]


def accuracy(task, state):
    model = task.Net()
    model.load_state_dict(state, strict=True)
    assert (state["1.running_var"] > 0).all()
    return task.test(model, task.load_data(100, size=200))[1]


def test_the_manuals_diff_moves_the_template_to_beer(task, tmp_path):
    MANUAL.apply_diff(tmp_path / "pytorchexample")
    project = Project(tmp_path, {})
    grid = FaultyGrid(project.load("clientapp", ClientApp), 3, project.run_config)
    project.load("serverapp", ServerApp)(grid, Context(1, 1, {}, RecordDict(), project.run_config))
    assert "update" in grid.calls[0].reply.content["beer.answer"]
    assert accuracy(task, torch.load("final_model.pt", weights_only=True)) > 0.95


def test_the_unedited_template_is_simulated_with_no_option(task, tmp_path):
    from safetensors.torch import load_file

    values = {"task.use": "flower:.", "fleet.nodes": 2, "training.rounds": 15}
    summary = simulate(tmp_path / "out", values)
    state = load_file(tmp_path / "out" / "model.safetensors")
    assert accuracy(task, state) > 0.95 < summary["metrics"]["eval_acc"]
    assert state["1.num_batches_tracked"] == pytest.approx(15 * 10 / 3, abs=10)
    saved = torch.load("final_model.pt", weights_only=True)
    assert list(saved) == list(task.Net().state_dict())
    assert all(torch.equal(saved[name], state[name]) for name in state)
    assert summary["metrics"]["server/accuracy"] == accuracy(task, state)


def test_nodes_draw_one_model_from_its_class(task, tmp_path):
    options = {"initial": "pytorchexample.task:Net"}
    tasks = [task_of(tmp_path, i, 2, **options) for i in range(2)]
    np.testing.assert_array_equal(*(toy.flat(t.initial_parameters().values()) for t in tasks))
    assert tasks[0].roles == {"1.running_mean": "buffer", "1.running_var": "buffer"}


def test_the_older_numpy_client_template_runs_as_the_manual_wraps_it(task):
    def weights_of(net):
        return [value.numpy() for value in net.state_dict().values()]

    def state_of(weights):
        return dict(zip(task.Net().state_dict(), map(torch.tensor, weights), strict=True))

    class Client(NumPyClient):
        def __init__(self, context):
            self.loader = task.load_data(context.node_config["partition-id"])

        def fit(self, parameters, config):
            net = task.Net()
            net.load_state_dict(state_of(parameters), strict=True)
            loss = task.train(net, self.loader, 1, config["lr"] / 5)
            return weights_of(net), len(self.loader.dataset), {"train_loss": loss}

    def server_fn(context):
        def keep(number, weights, config):
            saved[:] = weights

        strategy = legacy.FedAvg(
            fraction_evaluate=0,
            initial_parameters=ndarrays_to_parameters(weights_of(task.Net())),
            on_fit_config_fn=lambda _: {"lr": 0.1},
            evaluate_fn=keep,
        )
        return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=15))

    saved, names = [], {"server_fn": server_fn, "client_fn": lambda c: Client(c).to_client()}
    exec(MANUAL.sample("python", "server_fn"), names)
    names["server_app"](FaultyGrid(names["client_app"], 3), Context(1, 1, {}, RecordDict(), {}))
    assert accuracy(task, state_of(saved)) > 0.95


def test_batchnorm_statistics_are_found_in_a_plain_list(task):
    def buffers(arrays):
        return Schema.of({str(i): array for i, array in enumerate(arrays)}).names(Role.BUFFER)

    pretrained = [value.numpy() + 3 for value in task.Net().state_dict().values()]
    assert buffers(map(np.asarray, pretrained)) == ["4", "5"]
    keras = [np.ones((3, 4)), np.zeros(4), np.ones(4), np.zeros(4), np.zeros(4), np.ones(4)]
    assert buffers(keras) == ["4", "5"]
    assert buffers(keras[:4]) == []


def test_flowers_local_privacy_mod_clips_what_travels():
    mod = LocalDpMod(clipping_norm=0.01, sensitivity=1e-9, epsilon=1, delta=0.1)
    strategy = BeerStrategy(fraction_evaluate=0)
    clipped = strategy.start(
        FaultyGrid(wrap(toy.message_app([mod])), 2), ArrayRecord(toy.initial())
    )
    free = train(FaultyGrid(wrap(toy.message_app()), 2), 3)
    moved = [np.linalg.norm(toy.flat(r.arrays) - toy.flat(toy.initial())) for r in (clipped, free)]
    assert 0 < moved[0] < 0.03 < 1 < moved[1]
