"""Real processes, of which one is slow, frozen or broken."""

import signal
from pathlib import Path

import pytest

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.config import load_fleet
from beer_flwr.simulate.relay.faults import parse_slow
from tests.support import faulty
from tests.support.processes import beer, eventually, settings, simulate

FAULTY = f"{Path(faulty.__file__)}:Faulty"
FLEET = {"task.use": FAULTY, "fleet.nodes": 4, "training.rounds": 150}
on_both = pytest.mark.parametrize("topology", ["auto", "ring"])


def node(deployment, index):
    return deployment.status()["nodes"][index]


def status_text(deployment):
    return beer("status", deployment.bundles / "admin").stdout


@on_both
def test_a_device_with_unscaled_pixels_joins_and_the_model_survives(deployment, topology):
    fleet = {"fleet.topology": topology, "fleet.grace": 1, "fleet.min-nodes": 3}
    slow = {"task.options.bright": [3], "task.options.seconds": 0.01, "training.rounds": 100_000}
    deployment.init(FLEET | fleet | slow | {"training.lr": 0.2})
    deployment.relay()
    for index in range(3):
        deployment.client(index)
    eventually(lambda: (node(deployment, 0)["loss"] or 9) < 0.4)
    bright = deployment.client(3)
    bright.says("node-3 is set aside for now. Its updates are far larger than the others'")
    eventually(lambda: node(deployment, 3)["aside_rounds"])
    assert "aside" in status_text(deployment)
    assert min(each["loss"] for each in deployment.status()["nodes"][:3]) < 0.6


@on_both
def test_steep_gradients_harm_nobody_else_and_the_verdict_names_their_node(tmp_path, topology):
    values = FLEET | {"fleet.topology": topology, "task.options.steep": [2]}
    summary = simulate(tmp_path, values, "--processes", "1")
    assert summary["metrics"]["accuracy"] > 0.9
    [warning] = summary["verdict"]["warnings"]
    assert warning.startswith("node-2 was clipped in") and "Check that its data" in warning
    assert "set aside for" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("engine", ["relay", "vector"])
def test_a_bad_batch_is_skipped_and_counted(tmp_path, engine):
    values = FLEET | {"task.options.nan": [1], "training.rounds": 35, "training.local-steps": 4}
    summary = simulate(tmp_path, values, "--engine", engine)
    assert summary["metrics"]["accuracy"] > 0.9
    assert [each["health"]["skipped_batches"] for each in summary["nodes"]] == [0, 20, 0, 0]
    assert "node-1: skipped 20 bad batches." in summary["verdict"]["findings"]


@pytest.mark.parametrize("rounds", [1, 150])
def test_if_bad_batches_last_the_message_points_at_that_nodes_data(tmp_path, rounds):
    values = FLEET | {"task.options.all-nan": [1], "training.rounds": rounds}
    failed = beer("simulate", "--engine", "vector", *settings(values), cwd=tmp_path, status=1)
    assert "node-1 stopped in round" in failed.stderr
    assert "Check that node's data" in failed.stderr


@pytest.mark.parametrize(("topology", "local_steps"), [("auto", 1), ("ring", 10)])
def test_simulate_rehearses_a_slow_device(tmp_path, topology, local_steps):
    values = FLEET | {"fleet.topology": topology, "task.options.seconds": 0.01}
    values |= {"training.local-steps": local_steps, "training.rounds": 200 // local_steps}
    summary = simulate(tmp_path, values, "--slow", "node-2:20", "--processes", "4")
    assert summary["metrics"]["accuracy"] > 0.9
    health = summary["nodes"][2]["health"]
    assert health["slow"] and 0 < health["work"] < 0.5
    assert any(line.startswith("node-2: slow") for line in summary["verdict"]["findings"])


def test_the_mesh_goes_on_without_a_frozen_device_which_then_catches_up(deployment):
    patient = {"fleet.grace": 1000, "fleet.stall": 1000, "training.rounds": 100_000}
    deployment.init(FLEET | patient | {"fleet.pace": "typical", "task.options.seconds": 0.05})
    relay = deployment.relay()
    clients = deployment.clients()
    eventually(lambda: deployment.status()["state"] == "training" and node(deployment, 0)["work"])
    clients[0].send_signal(signal.SIGSTOP)
    relay.says("node-0 aggregates no more: it is silent")
    reached = node(deployment, 1)["round"] + 20
    eventually(lambda: node(deployment, 1)["round"] > reached)
    clients[0].send_signal(signal.SIGCONT)
    eventually(lambda: node(deployment, 0)["member"] and node(deployment, 0)["round"] > reached)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["node-1"], "takes NAME:FACTOR"),
        (["node-9:2"], "there is no node 'node-9'"),
        (["node-1:0.5"], "from 1 to 1,000"),
        (["node-1:2", "NODE-1:3x"], "names node-1 twice"),
    ],
)
def test_a_wrong_slow_is_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        parse_slow(load_fleet(None, []), words)
