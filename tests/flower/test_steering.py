"""A Flower app on devices: evaluated as it goes, started from a file, changed and stopped."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.flower.folder import Folder
from tests.support.processes import beer, eventually


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app").mkdir()
    return Folder(tmp_path / "app")


COUNTS_CALLS = """
def calls(context):
    return context.state.config_records.setdefault("calls", ConfigRecord({"n": 0}))

def counting(message, context, call_next):
    calls(context)["n"] += 1
    return call_next(message, context)

client = ClientApp(mods=[counting])
"""


def test_an_app_follows_its_fleet(app, deployment, tmp_path):
    app.write(before=COUNTS_CALLS, train='note("calls", node=node, n=calls(context)["n"])')
    save_file({"w": np.full(4, 9, np.float32)}, tmp_path / "w.safetensors")
    values = {"task.use": f"flower:{app.path}", "fleet.nodes": 2, "fleet.evaluate-every": 2}
    values |= {
        "training.start-from": str(tmp_path / "w.safetensors"),
        "training.compressor": "none",
    }
    deployment.init(values | {"fleet.best-by": "max:distance"})
    deployment.relay()
    clients = deployment.clients("--stay")
    for client in clients:
        client.says("stays")
    assert [each["n"] for each in app.events("calls") if each["node"] == 0] == [1, 1, 2, 3, 4]
    assert [each["round"] for each in app.events("evaluate") if each["node"] == 0] == [2, 4]
    optimum = 2 / 3
    np.testing.assert_allclose(
        deployment.pull("--best")[0]["w"], optimum + (9 - optimum) * 0.7**2, 1e-5
    )

    deployment.init({"training.rounds": 6, "training.lr": 0.5})
    deployment.apply()
    eventually(lambda: all(client.log.count("stays") == 2 for client in clients))
    assert [(each["round"], each["of"]) for each in app.events("train")[-2:]] == [(6, 6)] * 2
    left = (9 - optimum) * 0.7**4 * 0.85**2
    assert deployment.model(1)["w"] == pytest.approx(optimum + left, abs=0.02)


def test_an_app_with_a_fixed_number_of_rounds_can_be_stopped(app, deployment):
    app.write(
        main='context.run_config["num-server-rounds"] = 2000',
        train="import time; time.sleep(0.05)",
    )
    deployment.init({"task.use": f"flower:{app.path}", "fleet.nodes": 2, "training.rounds": 2000})
    deployment.relay()
    clients = deployment.clients()
    eventually(lambda: len(app.events("train")) > 6)
    beer("stop", deployment.bundles / "admin")
    for client in clients:
        client.ends()
    assert deployment.summary(0)["rounds"] == app.events("train")[-1]["round"] < 2000
