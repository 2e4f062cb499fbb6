"""`beer pull`, and the final model for those who were not there at the end."""

import asyncio
import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from beer_flwr.errors import RefusedError, UnreachableError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.relays import dial_order
from beer_flwr.net.admin.pull import pull_models
from beer_flwr.net.channels import Dialer
from beer_flwr.net.downloads import download
from beer_flwr.net.ports import free_address
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.model_files import LARGE_BYTES
from tests.support import scored
from tests.support.processes import beer, eventually
from tests.support.scored import COUNTING


def deposited(deployment, indices):
    return [deployment.summary(index)["nodes"][0]["deposit_bytes_sent"] for index in indices]


def trained(deployment, fleet, indices=(0, 1)):
    deployment.init({"fleet.nodes": 2, "fleet.grace": 3, "training.rounds": 20} | fleet)
    relays = [deployment.relay(index) for index in range(len(deployment.values["fleet.relays"]))]
    for client in [deployment.client(index) for index in indices]:
        client.ends()
    return relays


def refused(deployment, *arguments, status=1):
    out = deployment.folder / "refused"
    printed = beer("pull", deployment.bundles / "admin", "--out", out, *arguments, status=status)
    assert not [*out.rglob("*.safetensors")]
    return printed.stderr


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_the_admin_and_a_device_that_was_down_get_the_final_model(deployment, topology):
    fleet = {"fleet.nodes": 3, "fleet.topology": topology, "fleet.evaluate-every": 0}
    fleet |= {"fleet.relays": [free_address(), free_address()], "task.options.size": 20_000}
    relays = trained(deployment, fleet, [0, 2])
    final = deployment.model(0)["x"]
    sent, nothing = deposited(deployment, [0, 2])
    assert not nothing and (80_000 < sent < 82_000 if topology == "ring" else 0 < sent < 2000)
    verdict, [own] = deployment.summary(0)["verdict"], deployment.summary(0)["nodes"]
    assert "Handing over its model" in verdict["findings"][0]
    assert verdict["bytes_sent"] > own["bytes_sent"] + own["deposit_bytes_sent"]
    assert any("that of node-1 for 20." in warning for warning in verdict["warnings"])

    relays[1].says("stored the final model")
    for path in deployment.folder.glob("state/relay-*/log/*"):
        assert final[:4].tobytes() not in path.read_bytes()
    assert deployment.status()["deposit"] == "stored"
    relays[0].crash()  # which the result was left at
    np.testing.assert_equal(deployment.pull()[0], {"x": final})
    deployment.client(1).ends()
    assert np.array_equal(deployment.model(1)["x"], final)
    assert deployment.summary(1)["nodes"][0]["left_at"] == 0


def test_the_log_gives_the_file_that_the_task_exports(deployment):
    fleet = {"task.use": f"{scored.__file__}:Exporting", "task.options.size": 20_000}
    trained(deployment, COUNTING | fleet | {"fleet.evaluate-every": 5, "task.options.peak": 10})
    assert sum(deposited(deployment, [0, 1])) < 4000
    own, (pulled, _) = deployment.model(1), deployment.pull()
    np.testing.assert_equal(pulled, own)
    assert {key: each.dtype for key, each in pulled.items()} == {k: v.dtype for k, v in own.items()}
    best, printed = deployment.pull("--best")
    assert "of round 10" in printed and best["tied"][0] == best["sum"] / 20_000 == 10


def test_a_large_starting_model_is_not_left_and_the_admin_supplies_it(deployment, tmp_path):
    values = LARGE_BYTES // 4 + 1
    fleet = {"task.options.size": values, "training.rounds": 2, "training.compressor": "sign"}
    trained(deployment, fleet | {"fleet.nodes": 1, "fleet.evaluate-every": 0}, [0])
    assert deployment.summary(0)["verdict"]["bytes_sent"] < values
    assert "with --base" in refused(deployment)
    save_file({"x": np.ones(values, np.float32)}, base := tmp_path / "base.safetensors")
    assert "not the model that the run started from" in refused(
        deployment, "--base", base, status=2
    )
    save_file({"x": np.zeros(values, np.float16)}, base)
    np.testing.assert_equal(deployment.pull("--base", base)[0], deployment.model(0))


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_a_restarted_device_replaces_a_result_that_is_of_no_use(deployment, topology):
    fleet = {"fleet.nodes": 3, "fleet.topology": topology, "fleet.evaluate-every": 0}
    trained(deployment, fleet, [0, 2])
    path = deployment.state("relay-0") / "log" / "final.sealed"
    damaged = bytearray(path.read_bytes())
    damaged[-100] ^= 1
    path.write_bytes(damaged)
    deployment.client(0).ends()
    assert path.read_bytes() != damaged and deployment.status()["deposit"] == "stored"

    deployment.init({}, renew=["node-0", "node-1"])  # The first has signed it.
    deployment.apply()
    eventually(lambda: deployment.status()["deposit"] == "missing")
    deployment.client(2).ends()
    pulled, printed = deployment.pull()
    assert np.array_equal(pulled["x"], deployment.model(2)["x"]) and "No device" not in printed
    deployment.client(1).ends()
    assert np.array_equal(deployment.model(1)["x"], pulled["x"])


def test_a_device_that_is_added_after_the_end_gets_the_result_but_not_the_admins_log(deployment):
    trained(deployment, {"fleet.topology": "ring"})
    bundle = Bundle.load(deployment.node_bundle(1), "node")
    request = pb.PullRequest(log=pb.LogFrame(fetch=pb.Fetch()))
    with pytest.raises(RefusedError, match="role 'admin'"):
        asyncio.run(download(Dialer(bundle), dial_order(bundle.relays, [])[0], request, 40))
    deployment.init({"fleet.nodes": 3})
    deployment.apply()
    assert "takes the final model" in deployment.client(2).ends()
    assert np.array_equal(deployment.model(2)["x"], deployment.model(0)["x"])


def test_each_shift_goes_on_from_the_log_and_the_verdict_names_the_missing_data(deployment):
    fleet = {"fleet.nodes": 2, "fleet.min-nodes": 1, "fleet.grace": 1, "training.rounds": 40}
    deployment.init(COUNTING | fleet | {"fleet.evaluate-every": 5, "task.options.peak": 10})
    deployment.relay()
    day = deployment.client(0, *deployment.gate(16))
    deployment.reach(15)
    day.terminate()
    day.ends()
    between, printed = deployment.pull()
    assert between["x"][0] == 15 and "the log's round 15" in printed

    night = deployment.client(1).ends()
    assert "that of node-0 for 25, node-1 for 15." in night
    assert deployment.pull()[0]["x"][0] == deployment.model(1)["x"][0] >= 40
    assert deployment.pull("--best")[0]["x"][0] == 10


def test_a_finished_fleet_is_restarted_and_then_extended(deployment):
    fleet = {"fleet.nodes": 2, "training.rounds": 30, "fleet.deposit": False}
    fleet["fleet.aggregators"] = ["node-0"]  # Its bytes would otherwise depend on who comes first.
    deployment.init(COUNTING | fleet | {"fleet.evaluate-every": 0})
    relay = deployment.relay()
    for client in deployment.clients():
        client.ends()
    first = deployment.summary(0)
    assert first["seconds"] > 0 and first["nodes"][0]["bytes_sent"] > 0
    assert "Try again while a device that has the model runs" in refused(deployment)
    assert not first["nodes"][0]["deposit_bytes_sent"] and not deployment.status()["deposit"]

    relay.crash()
    deployment.relay()
    deployment.client(0).ends()
    assert deployment.summary(0) == first
    deployment.init({"fleet.deposit": True})
    deployment.apply()
    deployment.client(0).ends()
    assert deployment.pull()[0]["x"][0] == pytest.approx(30)

    deployment.init({"training.rounds": 50})
    deployment.apply()
    for client in deployment.clients():
        client.ends()
    assert deployment.pull()[0]["x"][0] == pytest.approx(50)
    second, history = deployment.summary(0), History.load(deployment.out(0))
    assert (second["rounds"], history.start.rounds, history.round) == (50, 50, 50)
    assert second["seconds"] > first["seconds"]
    assert second["nodes"][0]["bytes_sent"] > 1.4 * first["nodes"][0]["bytes_sent"]

    deployment.init({"training.rounds": 60, "fleet.aggregators": ["node-1"]})
    deployment.apply()
    for client in deployment.clients():
        client.ends()
    # Its bytes go on from the earlier ones, so the verdict must still explain those.
    assert "its work as an aggregator" in deployment.summary(0)["verdict"]["findings"][0]


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_pulls_in_mid_run(deployment, tmp_path, topology):
    fleet = {"fleet.nodes": 3, "fleet.topology": topology, "training.rounds": 10**6}
    deployment.init(COUNTING | fleet | {"task.options.size": 20_000})
    relay, clients = deployment.relay(), deployment.clients("--set", "task.options.seconds=0.005")
    deployment.reach(5)
    admin = deployment._admin()

    async def pull_often():
        status = await admin.status()
        return [await admin.pull(status.nodes[0], status) for _ in range(20)]

    for round_, tensors in asyncio.run(pull_often()):
        np.testing.assert_allclose(tensors["x"], round_, atol=0.3)  # both are of one moment
    downloads = deployment.pull()[1].count(": round ")
    assert downloads == (1 if topology == "complete" else 3)
    assert len([*tmp_path.glob("tmp*/nodes/*")]) == (0 if topology == "complete" else 3)

    if topology == "ring":
        folder = RunFolder.create(tmp_path / "cut")
        status = asyncio.run(admin.status(with_plan=True))
        status.nodes[1].relay = status.nodes[2].relay = ""  # as when their relay has just died
        with (
            mock.patch.object(admin, "status", return_value=status),
            pytest.raises(UnreachableError, match="node-1, node-2 are not connected"),
        ):
            asyncio.run(pull_models(admin, folder, [], print))
        pull = partial(pull_models, admin, folder, [], lambda line: relay.crash())
        with pytest.raises(
            UnreachableError, match=r"node-1 did not arrive(?s:.*)Nothing was saved"
        ):
            asyncio.run(pull())
        assert not [*folder.path.iterdir()]

    clients[0].terminate()  # the run is abandoned
    log, [left] = clients[0].ends(), deployment.state("node-0").glob("*/unfinished.safetensors")
    assert f"its model of round {load_file(left)['x'][0]:.0f} in {left}" in log


@pytest.mark.parametrize("new_run", [True, False])
def test_a_relay_from_an_old_backup_gives_no_final_model(deployment, tmp_path, new_run):
    folders = deployment.state("relay-0"), deployment.bundles / "relays"
    deployment.init({"fleet.nodes": 1, "training.rounds": 5, "fleet.deposit": True})
    relay = deployment.relay()
    deployment.client(0).ends()
    for folder in folders:
        shutil.copytree(folder, tmp_path / "backup" / folder.name)
    deployment.init({"training.rounds": 9}, new_run=new_run)
    deployment.apply()
    relay.crash()
    for folder in folders:
        shutil.copytree(tmp_path / "backup" / folder.name, folder, dirs_exist_ok=True)
    deployment.relay()
    refusal = beer("pull", deployment.bundles / "admin", "--out", tmp_path / "pulled", status=1)
    assert ("is in run" if new_run else "has ended it after round 5") in refusal.stderr
    assert not [*tmp_path.glob("pulled/*.safetensors")]
