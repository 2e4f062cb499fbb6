"""What each release wrote, in tests/fixtures, still opens and resumes."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open

from beer_flwr.errors import ConfigError
from beer_flwr.fleet import accountants, bundle, checkpoints, ledger, plan_files, relay_state
from beer_flwr.fleet.accountants import Accountants
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.checkpoints import Checkpoints
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.fleet.provision import provision
from beer_flwr.fleet.schema import PrivacySection
from beer_flwr.fleet.storage import checked_json
from beer_flwr.net.ports import free_address
from beer_flwr.report.history import History
from beer_flwr.report.page import rebuild
from tests.support.processes import ROOT, beer, eventually

RELEASES = sorted((ROOT / "tests" / "fixtures").glob("[0-9]*"))
ENDED = [folder for release in RELEASES for folder in sorted(release.glob("ended*"))]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def old(request, tmp_path):
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def run_of(folder):
    return Bundle.load(folder / "bundles" / "admin", "admin").plan().run


def move_relay(bundles, address):
    for path in bundles.rglob("bundle.json"):
        manifest = json.loads(path.read_text())
        manifest["relays"][0]["address"] = address
        checked = manifest.pop("checksum", None)
        path.write_bytes(checked_json(manifest) if checked else json.dumps(manifest).encode())


def test_a_stopped_fleet_resumes(old, deployment):
    """The devices keep their bundles as they were."""
    devices = shutil.copytree(old / "bundles/nodes", old / "devices")
    beer("init", old / "fleet.toml", "--out", old / "bundles")
    shutil.rmtree(old / "bundles/nodes")
    devices.rename(old / "bundles/nodes")
    move_relay(deployment.bundles, free_address())
    has_log = (old / "state/relay-0/log").exists()
    relay = deployment.relay()
    # The relay knows this from its stored state alone.
    assert deployment.status()["rounds"] == 60
    for client in [deployment.client(index) for index in range(2)]:
        assert "has a checkpoint of round 20" in client.ends()
        assert "estimate" not in client.log  # as it would if that were unreadable
    resumed = "leads from round 20 on" if has_log else f"seeds run {run_of(old)} at round 20"
    assert resumed in relay.log

    for index in range(2):
        model = deployment.model(index)
        np.testing.assert_allclose(model["x"], 0.5, atol=0.05)
        for name in ("idle", "buffer", "frozen"):  # a fresh task would start these at 0
            np.testing.assert_allclose(model[name], 7, atol=1e-3)
        history = History.load(deployment.out(index))
        assert [step.round for step in history.steps][:60] == [*range(1, 61)]
        assert history.outcome == "finished"


def test_devices_whose_bundles_the_admin_no_longer_has_resume_too(old, deployment):
    devices = (old / "bundles/nodes").rename(old / "devices")
    beer("init", old / "fleet.toml", "--out", old / "bundles")
    devices.rename(old / "bundles/nodes")
    move_relay(deployment.bundles, free_address())
    deployment.relay()
    for client in [deployment.client(index) for index in range(2)]:
        assert "has a checkpoint of round 20" in client.ends()


@pytest.mark.parametrize("old", RELEASES[3:], indirect=True, ids=lambda path: path.name)
def test_a_stopped_mesh_resumes_from_its_log_alone(old, deployment):
    for name in ("node-0", "node-1"):
        shutil.rmtree(deployment.state(name))
    move_relay(deployment.bundles, free_address())
    relay = deployment.relay()
    assert "the log's round 20" in deployment.pull()[1]
    for client in [deployment.client(index) for index in range(2)]:
        assert "has a checkpoint" not in client.ends()
    assert "leads from round 20 on" in relay.log and "damaged" not in relay.log
    for name in ("idle", "buffer", "frozen"):
        np.testing.assert_allclose(deployment.model(1)[name], 7, atol=1e-3)


@pytest.mark.parametrize("old", RELEASES[2:3], indirect=True, ids=lambda path: path.name)
def test_a_stopped_mesh_resumes_after_an_apply_with_no_new_bundle(old, deployment):
    move_relay(deployment.bundles, free_address())
    deployment.relay()
    clients = [deployment.client(index) for index in range(2)]
    eventually(lambda: "Run `beer apply`" in deployment.status()["reason"])
    assert deployment.apply() == ["give the nodes the key to the log"]
    for client in clients:
        assert "has a checkpoint of round 20" in client.ends()
    np.testing.assert_equal(deployment.pull()[0], deployment.model(1))
    np.testing.assert_allclose(deployment.model(1)["frozen"], 7)
    assert deployment.apply() == []


@pytest.mark.parametrize("old", RELEASES[:1], indirect=True, ids=lambda path: path.name)
def test_a_node_whose_key_is_not_on_record_is_named_for_the_mesh(old):
    shutil.rmtree(old / "bundles/nodes/node-1")
    init = "init", old / "fleet.toml", "--out", old / "bundles", "--new-run"
    assert "no key on record for node-1," in beer(*init).stdout
    assert "no key on record" not in beer(*init, "--renew", "node-1").stdout


def test_a_relays_bundle_with_an_unsigned_plan_says_what_to_do():
    relay = RELEASES[0] / "bundles/relays/relay-0"
    with pytest.raises(ConfigError, match="Run `beer init` again"):
        Bundle.load(relay, "relay").signed_plan()


def test_init_goes_on_with_the_old_run_and_keys(old):
    run, keys = run_of(old), {path: path.read_bytes() for path in old.rglob("*.pem")}
    first = json.loads((old / "bundles/admin/bundle.json").read_text())["format"] == 1
    route = ("ring", "beer") if first else ("complete", "beer-mesh")
    result = provision(load_fleet(old / "fleet.toml", ["fleet.nodes=3"]), old / "bundles")
    assert (result.run, result.created) == (run, ["nodes/node-2"])
    for again in (result, provision(load_fleet(old / "fleet.toml"), old / "bundles")):
        plan = again.plan
        assert (plan.run, plan.topology, plan.training.algorithm) == (run, *route)
        assert plan.training.compressor == ("sign" if "ring" in route else "")
    assert all(path.read_bytes() == key for path, key in keys.items())
    newcomer = Bundle.load(old / "bundles" / "nodes" / "node-2", "node")
    assert newcomer.authority == keys[old / "bundles" / "admin" / "ca.pem"]


@pytest.mark.parametrize("ended", ENDED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_deposit_is_pulled(ended, deployment):
    shutil.copytree(ended, deployment.folder, dirs_exist_ok=True)
    move_relay(deployment.bundles, free_address())
    deployment.relay()
    pulled, printed = deployment.pull()
    np.testing.assert_equal(pulled, deployment.model(0))
    assert "No device was there" not in printed  # as when only the log is of use


def test_the_newest_folder_has_the_formats_that_are_written_now():
    node = f"state/node-0/{run_of(newest := RELEASES[-1])}"
    formats = {
        "bundles/admin/bundle.json": bundle.FORMAT,
        "bundles/admin/plan.json": plan_files.FORMAT,
        "bundles/admin/lineage.json": plan_files.LINEAGE_FORMAT,
        "bundles/relays/relay-0/signed-plan.json": plan_files.SIGNED_FORMAT,
        "state/relay-0/relay.json": relay_state.FORMAT,
        "state/ledger.json": ledger.FORMAT,
        "state/accountants.json": accountants.FORMAT,
    }
    assert {name: json.loads((newest / name).read_text())["format"] for name in formats} == formats
    with safe_open(newest / node / "checkpoint.safetensors", "numpy") as file:
        assert file.metadata()["format"] == str(checkpoints.FORMAT)


@pytest.mark.parametrize("old", RELEASES[1:], indirect=True, ids=lambda path: path.name)
def test_a_ledger_remembers_what_was_spent(old):
    spent = Ledger("node-0", PrivacySection(), old / "state/ledger.json")
    spent.open("a")
    assert (spent.epsilon, spent.history[1]) == (1.5, (2, 0.1, 20))


@pytest.mark.parametrize("old", RELEASES[2:], indirect=True, ids=lambda path: path.name)
def test_an_accountant_gets_its_history_back(old):
    accounts = Accountants(old / "state/accountants.json")
    accounts.follow("mine", accountant := SimpleNamespace(history=[], get_epsilon=None))
    assert accountant.history == [(2, 0.1, 20)]


@pytest.mark.parametrize("old", RELEASES[1:], indirect=True, ids=lambda path: path.name)
def test_an_admin_bundle_knows_the_plan_that_it_wrote(old):
    admin = Bundle.load(old / "bundles/admin", "admin")
    assert admin.knows(admin.plan())


def test_a_run_folder_is_read_and_drawn(old):
    history = History.load(old / "run")
    assert (history.outcome, history.summary.rounds) == ("finished", 20)
    assert history.evaluations[-1].mean == history.summary.metrics
    assert "restarted" in rebuild(old / "run").read_text()


def test_a_comparison_is_drawn(old):
    assert "Tracker consensus" in rebuild(old / "comparison").read_text()


def test_a_torch_optimizer_gets_its_state_back(old):
    torch = pytest.importorskip("torch")
    from beer_flwr.torch.shared.flat_module import FlatModule
    from beer_flwr.torch.shared.optimizer_state import OptimizerState
    from beer_flwr.torch.shared.optimizers import Optimizers
    from beer_flwr.torch.shared.stepper import Stepper

    model = torch.nn.Linear(2, 1)
    adam = torch.optim.Adam(model.parameters())
    stepper = Stepper(FlatModule(model), Optimizers(adam), None)
    checkpoint = Checkpoints(old / "state", "adam", stepper.flat.layout).load()
    OptimizerState(stepper).restore(checkpoint.private)
    state = adam.state[model.bias]
    assert (state["step"], state["exp_avg"].item()) == (3, pytest.approx(1 - 0.9**3))
