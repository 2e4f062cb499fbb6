"""What an operator does while a fleet runs."""

import json
import random
import shutil
import time
from pathlib import Path

import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.numpy import load_file

from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.storage import lock_folder
from beer_flwr.net.client.training import TaskNode
from beer_flwr.net.ports import free_address
from tests.support import quadratic
from tests.support.processes import beer, eventually
from tests.support.raw_node import secure_channel


def test_status_and_pull_while_a_node_holds_the_fleet_up(deployment, tmp_path):
    relays = [free_address(), free_address()]
    deployment.init({"fleet.nodes": 3, "fleet.topology": "ring", "fleet.relays": relays})
    admin = deployment.bundles / "admin"
    assert "Is `beer relay` running?" in beer("status", admin, status=1).stderr
    deployment.relay(0)
    deployment.relay(1)
    with secure_channel(admin, "admin") as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING

    deployment.client(0), deployment.client(1, *deployment.gate(31)), deployment.client(2)
    eventually(lambda: [node["round"] for node in deployment.status()["nodes"]] == [31, 30, 31])
    eventually(lambda: deployment.status()["holding_up"] == ["node-1"])
    status = json.loads(beer("status", admin, "--json").stdout)
    assert (status["state"], status["round"], status["rounds"]) == ("training", 30, 600)
    waiting = status["nodes"][0]
    assert (waiting["state"], waiting["waiting_for"]) == ("waiting", ["node-1"])
    assert (
        waiting["loss"] > 0 and waiting["bytes_sent"] > 0 and waiting["last_contact_seconds"] < 30
    )
    assert "Holding the fleet up: node-1" in beer("status", admin).stdout

    assert "node-1: round 30" in beer("pull", admin, "--out", tmp_path / "pulled").stdout
    models = [load_file(path)["x"] for path in (tmp_path / "pulled/nodes").glob("*/*")]
    mean = load_file(tmp_path / "pulled/model.safetensors")["x"]
    assert len(models) == 3
    np.testing.assert_allclose(mean, np.mean(models, axis=0), atol=1e-6)
    assert "is not empty" in beer("pull", admin, "--out", tmp_path / "pulled", status=2).stderr


def test_apply_adds_one_device_and_revokes_another(deployment):
    deployment.init({"fleet.nodes": 3, "training.rounds": 300})
    deployment.relay()
    clients = [
        deployment.client(0, *deployment.gate(20)),
        deployment.client(1),
        deployment.client(2),
    ]
    deployment.reach(19)

    assert not deployment.init({"fleet.nodes": ["node-0", "node-1", "node-3"]}).new_run
    early = deployment.client(3)
    early.says("until `beer apply` has run")
    changes = beer("apply", deployment.bundles / "admin").stdout
    assert changes.splitlines() == ["Plan 2 will:", "  revoke node-2", "  add node-3", "Applied."]
    assert "it was revoked" in clients.pop().ends(3)
    clients.append(early)
    early.says("has the neighbours")
    deployment.open_gate()
    for client in clients:
        client.ends()
    assert quadratic.error(deployment.model(3)["x"], range(3)) < 1e-3  # it took the third index


def test_a_new_run_on_the_same_certificates_starts_from_nothing(deployment, tmp_path):
    first = deployment.init({"fleet.nodes": 2, "training.rounds": 10}).run
    admin = deployment.bundles / "admin"
    relay = deployment.relay()
    clients = deployment.clients("--stay")
    for client in clients:
        client.says("stays")
    trained = deployment.model(0)["x"]
    beer("pull", admin, "--out", tmp_path / "pulled", "--node", "node-0")
    assert np.array_equal(load_file(tmp_path / "pulled/model.safetensors")["x"], trained)

    second = deployment.init({"training.lr": 0}, new_run=True).run
    assert deployment.apply() == [f"start run {second}"]
    eventually(lambda: all(client.log.count("stays") == 2 for client in clients))
    assert f"seeds run {second} at round 0" in relay.log
    assert not deployment.model(0)["x"].any()
    [earlier] = (deployment.out(0) / "earlier").iterdir()
    assert json.loads((earlier / "summary.json").read_text())["run"] == first != second
    assert np.array_equal(load_file(earlier / "model.safetensors")["x"], trained)


def test_a_new_run_trains_the_new_code_and_never_the_old(deployment, tmp_path):
    task, source = tmp_path / "task.py", Path(quadratic.__file__).read_text()
    task.write_text(source)
    fleet = {"fleet.nodes": 2, "fleet.min-nodes": 1, "fleet.grace": 3, "training.rounds": 5}
    deployment.init(fleet | {"task.use": f"{task}:Quadratic"})
    outdated = shutil.copytree(deployment.node_bundle(1), tmp_path / "outdated")
    deployment.relay()
    client = deployment.client(0, "--stay")
    client.says("stays")

    task.write_text(source.replace('"norm"', '"length"'))
    assert deployment.init({}).new_run
    assert deployment.status()["unapplied_plan"]
    deployment.client(1).says("waits for `beer apply`")
    deployment.apply()
    assert "has another task or seed" in beer("client", outdated, status=2).stderr
    eventually(lambda: client.log.count("stays") == 2)
    assert list(deployment.summary(0)["metrics"]) == ["length"]


def test_a_device_with_the_next_runs_model_waits_for_that_run(deployment):
    deployment.init({"fleet.nodes": 1, "training.rounds": 5})
    relay = deployment.relay()
    deployment.client(0).ends()
    run = deployment.init({"task.options.size": 9}).run
    early = deployment.client(0)
    early.says("waits for `beer apply`")
    shown = beer("status", deployment.bundles / "admin").stdout
    assert f"a new run, {run}, which waits for `beer apply`." in shown
    deployment.apply()
    early.ends()
    assert relay.log.count("refused node-0") in (1, 2)  # 2 if a new period has begun
    assert deployment.model(0)["x"].size == 9


def test_a_new_run_does_not_end_a_live_one_unasked(deployment):
    deployment.init({"fleet.nodes": 1})
    admin = deployment.bundles / "admin"
    deployment.relay()
    client = deployment.client(0, "--set", "task.options.seconds=0.5")
    client.says("trains on the mesh")
    deployment.init({}, new_run=True)
    assert "--replace-run" in beer("apply", admin, status=3).stderr
    preview = beer("apply", admin, "--dry-run").stdout
    assert "start run" in preview and "that takes --replace-run" in preview
    assert "with one model on every device" in beer("apply", admin, "--replace-run").stdout
    client.ends()
    assert deployment.model(0)["x"].any() and deployment.summary(0)["rounds"] < 600


def test_a_client_waits_for_its_relay_and_says_so(deployment):
    deployment.init({"fleet.nodes": 1, "training.rounds": 5})
    client = deployment.client(0, "--insecure")
    client.says("nothing listens there")
    deployment.relay(0, "--insecure")
    client.ends()


def test_a_client_refuses_an_out_folder_that_another_writes_to(deployment):
    deployment.init({"fleet.nodes": 1})
    lock = lock_folder(deployment.out(0), "out")
    assert "give each its own --out" in deployment.client(0).ends(2)
    lock.release()


def test_dialing_again_leaves_the_global_generator_alone(deployment):
    deployment.init({"fleet.nodes": 1})
    node = TaskNode(Bundle.load(deployment.node_bundle(0), "node"), state=None)
    before = random.getstate()
    with node.client:
        time.sleep(1)
    assert random.getstate() == before
