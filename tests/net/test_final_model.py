"""`beer pull`, and the final model for those who were not there at the end."""

import asyncio
import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.errors import RefusedError, UnreachableError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.relays import itinerary
from beer_flwr.net.channels import Dialer
from beer_flwr.net.export_calls import download, upload
from beer_flwr.net.ports import free_address
from beer_flwr.net.pull import pull_models
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.wire import beer_pb2 as pb
from tests.support.processes import beer, eventually
from tests.support.scored import COUNTING


def deposited(deployment, indices):
    return [deployment.summary(index)["nodes"][0]["deposit_bytes_sent"] for index in indices]


def test_the_admin_and_a_device_that_was_down_get_the_final_model(deployment):
    fleet = {"fleet.nodes": 3, "fleet.topology": "ring", "fleet.grace": 3, "training.rounds": 20}
    fleet |= {"fleet.relays": [free_address(), free_address()], "task.options.size": 20_000}
    deployment.init(fleet | {"fleet.evaluate-every": 0})
    relays = [deployment.relay(0), deployment.relay(1)]
    for client in [deployment.client(0), deployment.client(2)]:
        client.ends()
    final = deployment.model(0)["x"]
    sent, nothing = deposited(deployment, [0, 2])
    assert 80_000 < sent < 82_000 and not nothing
    verdict, [own] = deployment.summary(0)["verdict"], deployment.summary(0)["nodes"]
    assert "Leaving the model at a relay" in verdict["findings"][0]
    assert verdict["bytes_sent"] > own["bytes_sent"] + own["deposit_bytes_sent"]

    relays[1].says("stored the final model")
    for name in ("relay-0", "relay-1"):
        assert final[:4].tobytes() not in (deployment.state(name) / "final.sealed").read_bytes()
    assert deployment.status()["deposit"] == "stored"
    relays[0].crash()  # which took the deposit
    assert np.array_equal(deployment.pull()[0]["x"], final)
    assert "takes the final model of node-0" in deployment.client(1).ends()
    assert np.array_equal(deployment.model(1)["x"], final)
    assert deployment.summary(1)["nodes"][0]["left_at"] == 0


def test_a_deposit_is_made_again_when_a_key_that_it_needs_is_renewed(deployment):
    deployment.init({"fleet.nodes": 3, "fleet.grace": 3, "training.rounds": 5})
    deployment.relay()
    for client in [deployment.client(0), deployment.client(2)]:
        client.ends()
    for renewed in ("node-0", "node-1"):  # which has signed it, and for which it is sealed
        eventually(lambda: deployment.status()["deposit"] == "stored")
        deployment.init({}, renew=[renewed])
        deployment.apply()
        eventually(lambda: deployment.status()["deposit"] != "stored")
        deployment.client(2).ends()
        assert np.array_equal(deployment.pull()[0]["x"], deployment.model(2)["x"])
    assert "takes the final model of node-2" in deployment.client(1).ends()


def test_nothing_is_left_until_somebody_needs_it(deployment):
    deployment.init({"fleet.nodes": 2, "training.rounds": 5})
    relay = deployment.relay()
    staying, leaving = deployment.client(0, "--stay"), deployment.client(1)
    staying.says("stays")
    leaving.ends()
    assert deposited(deployment, [0, 1]) == [0, 0]
    assert not [*deployment.state("relay-0").glob("*.sealed")]

    def call(how, *arguments):
        bundle = Bundle.load(deployment.node_bundle(1), "node")
        return asyncio.run(how(Dialer(bundle), itinerary(bundle.relays, [])[0], *arguments))

    with pytest.raises(UnreachableError, match="ended the call"):
        call(upload, [np.zeros(100, np.uint8)])
    relay.says("a deposit that nobody has asked for")
    with pytest.raises(RefusedError, match="role 'admin'"):
        call(download, pb.CollectRequest(best=True), 40)

    deployment.init({"fleet.nodes": 3})
    deployment.apply()
    deployment.client(2).ends()
    assert np.array_equal(deployment.model(2)["x"], deployment.model(0)["x"])
    eventually(lambda: deposited(deployment, [0]) > [0])


def test_a_finished_fleet_is_restarted_and_then_extended(deployment, tmp_path):
    fleet = {"fleet.nodes": 2, "training.rounds": 30, "fleet.deposit": False}
    deployment.init(COUNTING | fleet | {"fleet.evaluate-every": 0})
    relay = deployment.relay()
    for client in deployment.clients():
        client.ends()
    first = deployment.summary(0)
    assert first["seconds"] > 0 and first["nodes"][0]["bytes_sent"] > 0
    refused = beer("pull", deployment.bundles / "admin", "--out", tmp_path / "none", status=1)
    assert "Start a device that trained it again" in refused.stderr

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

    if topology == "ring":
        folder, status = RunFolder.create(tmp_path / "cut"), asyncio.run(admin.status())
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
