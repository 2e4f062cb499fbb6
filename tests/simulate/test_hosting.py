"""Many nodes in each worker process of the relay engine."""

import json
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.config import load_fleet
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate import memory
from beer_flwr.simulate.isolation import Generators
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.relay import placement
from beer_flwr.simulate.relay.engine import run_with_relays
from beer_flwr.simulate.relay.placement import Footprint, Placement
from beer_flwr.simulate.relay.snapshots import MAX_BYTES, Snapshots
from beer_flwr.simulate.vector.engine import run_with_vectors
from tests.simulate.vector.problems import fleet
from tests.support.processes import QUADRATIC, ROOT, beer, settings

CARELESS = """
import os, random
import numpy as np

np.random.seed(1)
ORDER = np.random.permutation(8)
NOISE = np.random.default_rng(2)

class Task:
    def __init__(self, node):
        self.node = node

    def initial_parameters(self):
        return {"x": np.zeros(3)}

    def gradient(self, parameters):
        if self.node.index == self.node.options.get("dying"):
            os._exit(7)
        noise = np.random.normal(size=3) + random.random() + NOISE.random()
        return 1.0, {"x": parameters["x"] - ORDER[self.node.index] + noise}

    def evaluate(self, parameters):
        return {"process": os.getpid()}
"""


@pytest.fixture
def careless(tmp_path):
    """A task that keeps its random state in globals."""
    (tmp_path / "careless.py").write_text(CARELESS)
    return {"task.use": f"{tmp_path / 'careless.py'}:Task", "fleet.nodes": 2, "training.rounds": 20}


def test_where_a_node_is_hosted_changes_no_bit(tmp_path, careless):
    engines = {
        "apart": run_with_relays,
        "together": partial(run_with_relays, processes=1),
        "vector": run_with_vectors,
    }
    models, processes = [], []
    for name, engine in engines.items():
        summary = engine(fleet(careless), RunFolder.create(tmp_path / name), Observer())
        processes.append(len({node.metrics["process"] for node in summary.nodes}))
        models.append(load_file(tmp_path / name / "model.safetensors")["x"])
    assert processes == [2, 1, 1]
    np.testing.assert_array_equal(models, [models[0]] * 3)


def test_generators_go_on_from_where_their_node_left_them():
    draws = [np.random.normal, np.random.normal, int, np.random.random, random.random] * 3
    draws += [lambda: np.random.seed(3), np.random.normal, int, np.random.normal]
    with Generators(0, 1):
        alone = [draw() for draw in draws]
    ours, theirs = Generators(0, 1), Generators(0, 2)
    for draw, expected in zip(draws, alone, strict=True):
        with theirs:
            assert np.random.normal() != expected
        with ours:
            assert draw() == expected


TINY_TORCH = """
state = "unseeded"
def manual_seed(seed): global state; state = seed
def get_rng_state(): return state
"""
TWO_NODES = """
from beer_flwr.simulate.isolation import Generators
for index in (0, 1, 0):
    with Generators(0, index):
        import torch
        print(torch.state)
"""


def test_torch_is_seeded_for_the_node_that_imports_it(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text(TINY_TORCH)
    command = [sys.executable, "-c", TWO_NODES]
    importing, other, again = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert importing == again != other


def test_a_worker_that_dies_is_named_and_the_run_is_recorded(tmp_path, careless):
    arguments = ["--processes", "1", *settings(careless | {"task.options.dying": 1})]
    failed = beer("simulate", "--out", tmp_path / "run", *arguments, status=1)
    assert "the process of node-0 and 1 more exited with status 7" in failed.stderr
    assert "This run failed" in (tmp_path / "run" / "report.html").read_text()


def test_256_nodes_over_grpc_stay_within_the_estimate_and_2_gb():
    values = {"fleet.nodes": 256, "training.rounds": 3, "training.consensus-rounds": 0}
    command = [sys.executable, ROOT / "benchmarks" / "relay_scale.py", "--processes", "2"]
    measured = json.loads(subprocess.check_output([*command, *settings(values)]))
    assert (measured["nodes"], measured["processes"]) == (256, 4)
    estimate = Placement(load_fleet(None, ["fleet.nodes=256"]), 2).estimate(2, Footprint(2410))
    assert measured["peak_megabytes"] * 1e6 < estimate < 2e9


@pytest.mark.parametrize("compressor", ["lowrank", "none"])
def test_the_mesh_stays_within_its_estimate(compressor):
    values = {"task.use": QUADRATIC, "task.options.size": 500_000, "fleet.nodes": 12}
    values |= {"training.rounds": 3, "training.compressor": compressor}
    command = [sys.executable, ROOT / "benchmarks" / "relay_scale.py", "--processes", "1"]
    peak = json.loads(subprocess.check_output([*command, *settings(values)]))["peak_megabytes"]
    assert peak * 1e6 < Placement(fleet(values), 1).estimate(1, Footprint(500_000)) < peak * 3e6


def test_a_model_too_large_for_the_fleet_is_refused_before_the_nodes_are_made(tmp_path):
    values = {"task.use": QUADRATIC, "task.options.size": 10**7, "fleet.nodes": 150}
    large = fleet(values | {"fleet.topology": "complete", "training.algorithm": "beer"})
    words = "150 nodes with 10,000,000 parameters and 11,175 links need about .* TB of memory"
    with pytest.raises(ConfigError, match=words):
        run_with_relays(large, RunFolder(tmp_path), Observer(), processes=1)
    assert not list(tmp_path.iterdir())


def test_too_many_connections_are_refused_before_any_process_starts(monkeypatch):
    monkeypatch.setattr(placement, "available_memory", lambda: 2 * 10**9)
    with pytest.raises(ConfigError, match=r"10,000 nodes need about \d\.\d GB .* 2.0 GB is"):
        Placement(load_fleet(None, ["fleet.nodes=10000"]), None)


def test_a_users_nodes_share_processes_once_memory_is_short(monkeypatch):
    monkeypatch.setattr(placement, "available_memory", lambda: 8 * 10**9)
    monkeypatch.setattr(placement, "usable_cores", lambda: 2)
    own = Placement(load_fleet(None, [f"task.use={QUADRATIC}"]), None)
    assert own.processes(Footprint()) == 8
    assert own.processes(Footprint(process=10**9)) == 2
    assert Placement(load_fleet(), None).processes(Footprint()) == 2


@pytest.mark.parametrize(("limit", "left"), [("5000\n", 3000), ("1000\n", 0), ("max\n", None)])
def test_a_containers_limit_counts(tmp_path, monkeypatch, limit, left):
    (tmp_path / "memory.max").write_text(limit)
    (tmp_path / "memory.stat").write_text("anon 2000\nfile 2500\n")
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", {tmp_path / "memory.max": "anon"})
    available = memory.available_memory()
    assert available > 10**6 if left is None else available == left


@pytest.mark.parametrize("floats", [10, 10**6, 10**8])
def test_snapshots_for_the_curves_keep_to_their_room(tmp_path, floats):
    kept = Snapshots(tmp_path).affordable_rounds(600, 8, floats)
    assert len(kept) * 9 * 4 * floats <= MAX_BYTES
    assert kept[:1] == ([600] if floats < 10**8 else [])
