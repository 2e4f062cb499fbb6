"""The samples of docs/pytorch.md. Each file's name is in its first line."""

import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from beer_flwr.torch import join
from tests.support.manual import Page, follow, use_free_port
from tests.support.processes import summary
from tests.torch.scripts import Script, start_forked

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


def run_sample(name, fleet, **given):
    bundle = fleet.deployment.node_bundle(0)
    return runpy.run_path(name, given | {"torch": torch, "join": join, "bundle": bundle})


def accuracy(model):
    points, labels = runpy.run_path("mine.py")["make_loader"](0, 1).dataset.tensors
    return (model(points).argmax(1) == labels).float().mean()


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_loop_trains_unseeded_nodes_whose_loaders_have_workers(deployment, folder, method):
    def start(deployment, line, folder):
        if "out-1" not in line:  # one node of the two is enough to start its workers that way
            return start_forked(deployment, line, folder)
        environment = os.environ | {"PYTHONPATH": str(folder / "site")}
        command = sys.executable, *line.split()[1:]
        return deployment.start("python", command, cwd=folder, env=environment)

    assert "num_workers=1" in (folder / "mine.py").read_text()
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(
        f"import multiprocessing; multiprocessing.set_start_method({method!r}); print({method!r})"
    )
    *_, node = follow(deployment, MANUAL.sample("sh", "beer init"), folder, start=start)
    assert method in node.log and "Traceback" not in node.log
    assert accuracy(runpy.run_path("load.py")["model"]) > 0.9  # a node has one class of two
    first, second = (load_file(f"out-{index}/model.safetensors") for index in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_mixed_precision_loop(fleet, folder):
    mine = runpy.run_path("mine.py")
    model, loader = mine["make_model"](), list(mine["make_loader"](0, 1))
    fleet.start(1, 100)
    after = run_sample("mixed_precision.py", fleet, model=model, loader=loader, device="cpu")
    assert after["count"] >= 400 and after["optimizer"].state[model[0].bias]["step"] == 100
    assert accuracy(model) > 0.8


def test_the_private_loop(fleet, folder):
    mine = runpy.run_path("mine.py")
    model, loader = mine["make_model"](), DataLoader(mine["make_loader"](0, 1).dataset, 32)
    fleet.start(1, 40)
    given = {"model": model, "loader": loader, "opacus": pytest.importorskip("opacus")}
    after = run_sample("private.py", fleet, **given)
    assert 1 < after["optimizer"].metrics["epsilon"] < 5
    assert accuracy(model) > 0.9


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_the_frameworks_train_one_model_and_restart(fleet, folder, framework):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")

    def start(index, *stop):
        bundle, script = fleet.deployment.node_bundle(index), Path(__file__).with_name("recipes.py")
        return Script(fleet.deployment, folder, script, framework, bundle, *stop)

    fleet.start(2, 30, {"fleet.min-nodes": 2})
    first = start(0)
    assert "InterruptedError" in start(1, 10).ends(1)
    assert "no longer changes" not in start(1).ends() + first.ends()
    assert "The run learned" in first.log and "leaves the fleet" not in first.log
    models = [load_file(f"node-{index}.safetensors") for index in range(2)]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    model = runpy.run_path("mine.py")["make_model"]()
    model.load_state_dict(models[0])
    assert accuracy(model) > 0.9  # a node has one class of two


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
