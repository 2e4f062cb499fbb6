"""Runs that start from a saved model."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from beer_flwr.core.layout import Layout, Model, Role, Tensor
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.saved_models import load_by_name
from tests.support import scored
from tests.support.processes import beer, eventually, settings, simulate
from tests.support.scored import COUNTING

FLEET = COUNTING | {"fleet.nodes": 3, "training.rounds": 10}


@pytest.fixture
def saved(tmp_path):
    save_file({"x": np.full(8, 100, np.float32)}, tmp_path / "saved.safetensors")
    return tmp_path / "saved.safetensors"


def test_the_fleet_waits_for_a_device_that_holds_the_file(deployment, saved):
    fleet = {"training.start-from": str(saved), "fleet.min-nodes": 1, "fleet.grace": 3}
    deployment.init(FLEET | fleet | {"fleet.topology": "ring"})
    holders = sorted(path.parent.name for path in deployment.bundles.rglob("*.safetensors"))
    assert holders == ["node-0", "node-1"]
    deployment.relay()
    without = deployment.client(2)
    waits = "starts from saved.safetensors, which no node here holds. Waiting for node-0 or node-1"
    eventually(lambda: waits in deployment.status()["reason"])
    deployment.client(1).ends()
    without.ends()
    np.testing.assert_allclose(deployment.model(2)["x"], 110, rtol=1e-4)


def test_on_the_mesh_the_file_goes_to_a_device_that_may_aggregate(deployment, saved):
    deployment.init(FLEET | {"training.start-from": str(saved), "fleet.aggregators": ["node-2"]})
    assert [path.parent.name for path in deployment.bundles.rglob("*.safetensors")] == ["node-2"]
    relay = deployment.relay()
    for client in deployment.clients():
        client.ends()
    assert "node-2 leads" in relay.log
    np.testing.assert_allclose(deployment.model(0)["x"], 110, rtol=1e-5)
    np.testing.assert_equal(deployment.pull()[0], deployment.model(0))


def test_new_code_starts_from_the_last_run_that_began(deployment, tmp_path):
    task, source = tmp_path / "task.py", Path(scored.__file__).read_text()
    task.write_text(source)
    fleet = {"task.use": f"{task}:Scored", "fleet.nodes": 2, "fleet.checkpoint-rounds": 1}
    deployment.init(FLEET | fleet)
    relay = deployment.relay()
    clients = deployment.clients(*deployment.gate(8))
    eventually(lambda: [node["checkpoint"] for node in deployment.status()["nodes"]] == [7, 7])
    for process in (relay, *clients):
        process.crash()

    grown = source.replace('return {"x": x}', 'return {"head": np.ones(2), "x": x}')
    task.write_text(grown.replace('return 1.0, {"x"', 'return 1.0, {"head": np.zeros(2), "x"'))
    deployment.init({"training.start-from": "last"})
    deployment.relay()
    beer("apply", deployment.bundles / "admin", "--replace-run")
    assert "lacks the model's 'head'" in deployment.client(0).ends(2)

    assert deployment.init({"training.start-without": ["he*"], "training.seed": 1}).new_run
    deployment.apply()
    for client in deployment.clients():
        client.ends()
    np.testing.assert_allclose(deployment.model(1)["x"], 17, rtol=1e-5)
    assert deployment.model(1)["head"].tolist() == [1, 1]


def test_which_changes_start_a_new_run(deployment, saved):
    with pytest.raises(ConfigError, match="no run yet"):
        deployment.init(FLEET | {"training.start-from": "last"})
    assert not deployment.bundles.exists()
    deployment.init({"training.start-from": str(saved)})
    assert not deployment.init({}).plan_changed

    save_file({"x": np.ones(8, np.float32)}, saved)
    result = deployment.init({})
    assert result.new_run and result.updated == ["nodes/node-0", "nodes/node-1"]
    saved.unlink()
    assert not deployment.init({"fleet.nodes": 4}).new_run
    assert (deployment.node_bundle(0) / "start.safetensors").exists()
    with pytest.raises(ConfigError, match="there is no file"):
        deployment.init({}, new_run=True)

    assert deployment.init({"training.start-from": "Last"}).new_run
    assert not deployment.init({}).plan_changed
    assert not deployment.init({"training.start-from": ""}).new_run
    assert not [*deployment.bundles.rglob("*.safetensors")]


@pytest.mark.parametrize("engine", ["relay", "vector"])
def test_simulating(tmp_path, saved, engine):
    values = FLEET | {"training.start-from": str(saved)}
    simulate(
        tmp_path / "run", values, "--engine", engine, *["--processes", 1] * (engine == "relay")
    )
    np.testing.assert_allclose(load_file(tmp_path / "run/model.safetensors")["x"], 110, rtol=1e-5)


def test_a_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"PK\3\4 and so on")
    arguments = settings({"training.start-from": "model.pt"})
    refused = beer("simulate", *arguments, "--out", "run", cwd=tmp_path, status=2)
    assert "model.pt is not a whole safetensors file" in refused.stderr


LAYOUT = Layout.of(
    [Tensor("w", (2,)), Tensor("mean", (1,), Role.BUFFER), Tensor("base", (1,), Role.FROZEN)]
)
OWN = Model(np.zeros(2, np.float32), np.zeros(1, np.float32), {"base": np.zeros(1, np.float32)})
GOOD = {"w": np.array([1.0, 2.0]), "mean": np.array([3], np.float16), "count": np.array(7)}


def test_tensors_are_matched_by_name():
    model = load_by_name(LAYOUT, OWN, GOOD, "it")
    assert [*model.x, *model.buffers] == [1, 2, 3] and model.frozen is OWN.frozen
    assert load_by_name(LAYOUT, OWN, GOOD | {"base": np.ones(1)}, "it").frozen["base"] == 1
    assert not OWN.x.any()


@pytest.mark.parametrize(
    ("tensors", "without", "message"),
    [
        ({"mean": np.ones(1), "module.w": np.ones(2)}, [], "lacks the model's 'w'.*'module.w'"),
        (GOOD | {"w": np.ones((1, 2))}, [], r"'w' with shape \(1, 2\), and the model with \(2,\)"),
        (GOOD | {"w": np.array([1, 1e300])}, [], "'w' that are not finite"),
        (GOOD, ["haed.*"], "'haed.\\*' matches none"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tensors, without, message):
    with pytest.raises(ConfigError, match=message):
        load_by_name(LAYOUT, OWN, tensors, "it", without)


def test_comparing(tmp_path, saved):
    values = FLEET | {"training.start-from": str(saved)}
    beer("compare", "--out", tmp_path / "compared", *settings(values))
    models = [load_file(path)["x"] for path in tmp_path.glob("compared/runs/*/model.safetensors")]
    assert models and np.allclose(models, 110)
