"""The manual's commands, on a small copy of the example app, in Flower's real runtimes."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from safetensors.numpy import load_file

from beer_flwr.flower.project import Project
from tests.flower import known, toy
from tests.flower.grid import FaultyGrid
from tests.support.manual import Page
from tests.support.processes import ROOT, summary

MANUAL = Page("docs/flower.md")

ROUNDS = 3

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def example(tmp_path, monkeypatch):
    """A folder with clients/flower_app in it, set to a few rounds on a few made-up images."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    rng = np.random.default_rng(0)
    pictures, labels = rng.integers(2, size=(10, 784)) * 255, np.arange(300) % 10
    for split in ("train", "t10k"):
        for name, header, values in (
            ("images-idx3", 16, pictures[labels]),
            ("labels-idx1", 8, labels),
        ):
            data = bytes(header) + values.astype(np.uint8).tobytes()
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(data))

    app = tmp_path / "clients" / "flower_app"
    shutil.copytree(ROOT / "clients" / "flower_app", app)
    for name, old, new in [
        ("pyproject.toml", "rounds = 40", f"rounds = {ROUNDS}"),
        ("pyproject.toml", "local-steps = 100", "local-steps = 5"),
        ("pyproject.toml", "/usr/share/datasets/fashion-mnist", str(tmp_path)),
        ("pyproject.toml", 'save-to = ""', f'save-to = "{tmp_path}/model.npz"'),
        ("fleet.toml", "rounds = 40", f"rounds = {ROUNDS}"),
        ("fleet.toml", "nodes = 10", "nodes = 3"),
    ]:
        text = (app / name).read_text()
        assert old in text
        (app / name).write_text(text.replace(old, new))
    return tmp_path


def shell(folder, script, *through):
    (folder / "flwr").mkdir()
    if "flower-superlink" in script:
        (folder / "flwr" / "config.toml").write_text(MANUAL.sample("toml", "superlink"))
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "FLWR_HOME": str(folder / "flwr"),
    }
    command = [*through, "bash", "-ec", script]
    try:
        with (folder / "log").open("w") as log:
            subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, check=True)
    finally:  # after a timeout too
        print(text := (folder / "log").read_text())
    return text


def saved_model(folder):
    with np.load(folder / "model.npz") as file:
        return toy.flat(file.values())


def in_one_process(folder, nodes, **run_config):
    project = Project(folder / "clients" / "flower_app", {"run-config": run_config})
    grid = FaultyGrid(project.load("clientapp", ClientApp), nodes, project.run_config)
    project.load("serverapp", ServerApp)(grid, Context(1, 1, {}, RecordDict(), project.run_config))
    return saved_model(folder)


def assert_compressed(log):
    assert float(re.search(r"which is ([\d.]+) times as much", log)[1]) > 3


def assert_close(first, second):
    """Flower sums the replies in the order of their arrival, so runs differ a little."""
    start = toy.flat(sys.modules["fashion_app.task"].initial_weights(0))
    assert np.linalg.norm(first - second) < 0.1 * np.linalg.norm(second - start)


@pytest.mark.skipif(" " in sys.prefix, reason="Flower fails when installed in a path with a space")
def test_the_simulation_runtime(example, offline):
    log = shell(example, MANUAL.sample("sh", "num-supernodes=10"), offline)
    assert log.count("Received 10 results and 0 failures") >= 2 * ROUNDS - 1
    assert_compressed(log)
    assert_close(saved_model(example), in_one_process(example, 10))


def test_a_superlink_with_supernodes(example, offline):
    with (example / "clients" / "flower_app" / "pyproject.toml").open("a") as settings:
        settings.write("fraction-evaluate = 0.0\n")  # here each message costs a new process
    log = shell(example, MANUAL.sample("sh", "flower-superlink"), offline)
    assert_compressed(log)
    assert_close(saved_model(example), in_one_process(example, 2))


@pytest.mark.skipif(
    "BEER_SLOW_TESTS" not in os.environ, reason="takes minutes; set BEER_SLOW_TESTS"
)
def test_lost_replies_and_a_restarted_supernode_on_a_real_superlink(tmp_path, offline):
    drill = shutil.copytree(Path(__file__).with_name("drill_app"), tmp_path / "app")
    shell(tmp_path, (drill / "drill.sh").read_text(), offline)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["replies"] == [3, 0, 3, 3, 3]
    # The lost replies have put every node out of step, and the restarted one begins anew.
    assert result["whole models"] == [3, 0, 3, 1, 0]
    assert result["loss"] < 1.3 * known.regression_loss(known.fedavg(known.regression, 3, 4)["w"])


def test_beer_simulate(example):
    fleet_file = (ROOT / "clients" / "flower_app" / "fleet.toml").read_text()
    assert tomllib.loads(MANUAL.sample("toml", "flower:")) == tomllib.loads(fleet_file)
    shell(example, MANUAL.sample("sh", "beer simulate"))
    (run,) = (example / "runs").iterdir()
    model = load_file(run / "model.safetensors")
    np.testing.assert_array_equal(toy.flat([model[k] for k in "0123"]), saved_model(example))
    assert_close(toy.flat([model[k] for k in "0123"]), in_one_process(example, 3))
    assert summary(run)["metrics"]["accuracy"] > 0.3


def test_one_setting_picks_fedavg(example):
    fedavg = in_one_process(example, 3, strategy="fedavg")
    uncompressed = in_one_process(example, 3, **{"beer.compressor": "none"})
    np.testing.assert_allclose(uncompressed, fedavg, atol=1e-5)
    assert np.abs(in_one_process(example, 3) - fedavg).max() > 1e-3
