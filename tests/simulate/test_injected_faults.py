"""`beer simulate --restart` and `--stop`."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.config import load_fleet
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.relay.engine import run_with_relays
from beer_flwr.simulate.relay.faults import Injection, parse_faults
from tests.support import quadratic
from tests.support.manual import Page
from tests.support.processes import QUADRATIC, beer, simulate


@pytest.mark.parametrize("topology", ["auto", "ring"])
def test_a_restarted_node_returns_and_a_stopped_one_counts_no_more(tmp_path, topology):
    rounds = 200 if topology == "ring" else 350  # On the mesh, node-3's estimate has to fade.
    values = {"task.use": QUADRATIC, "fleet.nodes": 5, "training.rounds": rounds}
    values["fleet.min-nodes"] = 4  # so that the fleet waits for node-1, however long it takes
    values["fleet.topology"] = topology
    faults = Page("docs/simulation.md").arguments("--restart")[1:]
    summary = simulate(tmp_path, values, *faults, "--processes", "1")

    left_at = [node["left_at"] for node in summary["nodes"]]
    assert left_at == [None, None, None, 10, None]
    for folder in ("", "nodes/node-0", "nodes/node-1"):
        x = load_file(tmp_path / folder / "model.safetensors")["x"]
        assert quadratic.error(x, [0, 1, 2, 4]) < (1e-3 if topology == "ring" else 1e-2)

    history = History.load(tmp_path)
    assert {(fault.node, fault.what) for fault in history.faults if fault.what != "relinked"} == {
        ("node-1", "restarted"),
        ("node-1", "rejoined"),
        ("node-3", "stopped"),
    }
    change = ("node-2", "linked to node-4") if topology == "ring" else ("node-0", "lost node-3")
    assert any(f.node == change[0] and change[1] in f.detail for f in history.faults)
    assert any("that of node-3 for" in warning for warning in summary["verdict"]["warnings"])
    assert summary["verdict"]["agreed"]
    assert history.round == summary["rounds"] + summary["consensus_rounds"]
    assert (np.diff([step.bytes_sent for step in history.steps]) >= 0).all()
    page = (tmp_path / "report.html").read_text()
    assert "round 40: node-1 restarted" in page and "left in round 10" in page


@pytest.mark.parametrize(
    "route", [[], ["fleet.topology=ring"], ["fleet.topology=ring", "training.consensus-rounds=0"]]
)
def test_a_restart_in_the_last_round_does_not_hang_the_run(tmp_path, route):
    fleet = load_fleet(None, ["fleet.nodes=3", "training.rounds=5", *route])
    faults = parse_faults(fleet, ["node-0@5"], [])
    summary = run_with_relays(fleet, RunFolder(tmp_path), Observer(), faults=faults, processes=1)
    assert [node.left_at for node in summary.nodes][1:] == [None, None]
    assert History.load(tmp_path).outcome == "finished"


def test_the_vector_engine_has_no_node_to_restart(tmp_path):
    refused = beer("simulate", "--engine", "vector", "--stop", "node-1@5", cwd=tmp_path, status=2)
    assert "need the relay engine" in refused.stderr
    assert not list(tmp_path.iterdir())


def test_faults_are_read_in_any_case_and_put_in_order():
    assert parse_faults(load_fleet(), ["Node-2 @ 30", "node-1@5"], ["node-2@40"]) == [
        Injection("restart", "node-1", 5),
        Injection("restart", "node-2", 30),
        Injection("stop", "node-2", 40),
    ]


@pytest.mark.parametrize(
    ("restarts", "stops", "words"),
    [
        (["node-1"], [], "NAME@ROUND"),
        (["nod-1@5"], [], "Did you mean 'node-1'"),
        (["node-1@0"], [], "from 1 to 600"),
        ([], ["node-0@601"], "from 1 to 600"),
        (["node-0@9"], ["node-0@9"], "stops for good in round 9"),
        ([], ["node-1@5"], "would cut off node-0"),
        ([], ["node-0@5", "node-3@6"], "fleet.min-nodes=2"),
    ],
)
def test_a_fault_that_cannot_be_is_refused(restarts, stops, words):
    path = load_fleet(None, ["fleet.nodes=4", "fleet.topology=[[0,1],[1,2],[2,3]]"])
    with pytest.raises(ConfigError, match=words):
        parse_faults(path, restarts, stops)


def test_the_last_node_that_may_aggregate_is_not_stopped():
    limited = load_fleet(None, ["fleet.nodes=5000", "fleet.aggregators=['node-1', 'node-2']"])
    assert parse_faults(limited, [], ["node-1@5"]) == [Injection("stop", "node-1", 5)]
    with pytest.raises(ConfigError, match="no node that may aggregate"):
        parse_faults(limited, [], ["node-1@5", "node-2@9"])
