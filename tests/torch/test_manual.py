"""The samples of docs/pytorch.md. Each file's name is in its first line."""

import runpy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from beer_flwr.torch import join
from tests.support.manual import Page, follow, use_free_port
from tests.support.processes import summary
from tests.torch.scripts import start_forked

MANUAL = Page("docs/pytorch.md")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "manual"
    folder.mkdir()
    MANUAL.write_files(folder)
    use_free_port(folder / "fleet.toml")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    return folder


def accuracy(model):
    points, labels = runpy.run_path("mine.py")["make_loader"](0, 1).dataset.tensors
    return (model(points).argmax(1) == labels).float().mean()


def test_the_loop_trains_unseeded_nodes_whose_loaders_have_workers(deployment, folder):
    assert "num_workers=1" in (folder / "mine.py").read_text()
    follow(deployment, MANUAL.sample("sh", "beer init"), folder, start=start_forked)
    assert accuracy(runpy.run_path("load.py")["model"]) > 0.9  # a node has one class of two
    first, second = (load_file(f"out-{index}/model.safetensors") for index in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_mixed_precision_loop(fleet, folder):
    mine = runpy.run_path("mine.py")
    model, loader = mine["make_model"](), list(mine["make_loader"](0, 1))
    fleet.start(1, 100)
    given = {"torch": torch, "join": join, "model": model, "loader": loader, "device": "cpu"}
    after = runpy.run_path(
        "mixed_precision.py", given | {"bundle": fleet.deployment.node_bundle(0)}
    )
    assert after["count"] >= 400 and after["optimizer"].state[model[0].bias]["step"] == 100
    assert accuracy(model) > 0.8


def test_the_engines_agree_on_the_task(deployment, folder):
    follow(deployment, MANUAL.sample("sh", "beer simulate"), folder, start=start_forked)
    assert summary(folder / "run")["metrics"]["accuracy"] > 0.9
    relay, vector = (load_file(f"{run}/model.safetensors") for run in ("run", "vector-run"))
    torch.testing.assert_close(vector, relay, rtol=0, atol=1e-3)


def test_without_torch_the_import_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; import beer_flwr.torch"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install 'beer-flwr[torch]'" in result.stderr.splitlines()[-1]
