import json
import shutil
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.verification import PolicyBuilder, Store

from beer_flwr.cli import deploy
from beer_flwr.errors import ConfigError
from beer_flwr.fleet import config
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.certificates import KeyPair, identify
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.plan import make_plan, require_sendable
from beer_flwr.fleet.provision import provision
from beer_flwr.fleet.relay_state import RelayStore
from beer_flwr.fleet.requests import read_requests, write_request
from beer_flwr.net.client.plan_store import PlanStore
from beer_flwr.protocol.charter import is_complete
from beer_flwr.protocol.identity import dns_name
from beer_flwr.protocol.plans import review
from beer_flwr.wire import beer_pb2 as pb


def init(out, *overrides, **options):
    return provision(load_fleet(None, ["fleet.nodes=3", *overrides]), out, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_again_changes_nothing(tmp_path):
    first, before = init(tmp_path), contents(tmp_path)
    again = init(tmp_path)
    assert (again.run, again.plan_changed, again.created, again.updated) == (
        first.run,
        False,
        [],
        [],
    )
    assert contents(tmp_path) == before


def test_more_nodes_keep_the_run_and_the_old_keys(tmp_path):
    first, before = init(tmp_path), contents(tmp_path)
    more = init(tmp_path, "fleet.nodes=4")
    assert (more.run, more.created) == (first.run, ["nodes/node-3"])
    assert all(path.read_bytes() == old for path, old in before.items() if path.suffix == ".pem")


@pytest.mark.parametrize("change", ["training.local-steps=2", "task.options.hidden=8"])
def test_other_training_is_another_run(tmp_path, change):
    first = init(tmp_path).run
    second = init(tmp_path, change).run
    assert len({first, second, init(tmp_path, change, new_run=True).run}) == 3


def test_a_name_that_returns_gets_a_new_key(tmp_path):
    init(tmp_path)
    revoked = (tmp_path / "nodes/node-2/key.pem").read_bytes()
    assert init(tmp_path, "fleet.nodes=2").revoked == ["node-2"]
    init(tmp_path)
    assert (tmp_path / "nodes/node-2/key.pem").read_bytes() != revoked


def test_a_bundle_that_was_moved_to_its_device_stays_valid(tmp_path):
    init(tmp_path)
    shutil.rmtree(tmp_path / "nodes/node-1")
    again = init(tmp_path)
    assert (again.elsewhere, again.plan_changed) == (["nodes/node-1"], False)


def test_bundles_without_their_admin_are_not_overwritten(tmp_path):
    init(tmp_path)
    shutil.rmtree(tmp_path / "admin")
    with pytest.raises(ConfigError, match="not the admin bundle"):
        init(tmp_path)


def test_a_node_gets_the_tasks_code_and_no_data(tmp_path):
    files = {"task.py": "import numpy, model", "model.py": "from layers.dense import x"}
    files |= {"layers/dense.py": "", "secret.py": "", "patients.csv": "", "layers/weights.npy": ""}
    (tmp_path / "layers").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    init(tmp_path / "out", f"task.use={tmp_path}/task.py:make")
    shutil.move(tmp_path / "out/nodes/node-0", tmp_path / "device")
    task = Bundle.load(tmp_path / "device", "node").task()
    assert task.folder == tmp_path / "device/task"
    copied = {path.relative_to(task.folder).as_posix() for path in contents(task.folder)}
    assert copied == {"task.py", "model.py", "layers/dense.py"}


def test_a_node_gets_the_package_that_python_would_import_and_loses_it_with_the_task(tmp_path):
    def copied():
        init(tmp_path / "out", f"task.use={tmp_path}/task.py:make")
        folder = tmp_path / "out/nodes/node-0/task"
        return {path.relative_to(folder).as_posix() for path in contents(folder)}

    (tmp_path / "model").mkdir()
    for name in ("task.py", "model.py", "model/__init__.py"):
        (tmp_path / name).write_text("import model")
    assert copied() == {"task.py", "model/__init__.py"}
    shutil.rmtree(tmp_path / "model")
    assert copied() == {"task.py", "model.py"}


def test_a_task_in_utf_16_is_refused(tmp_path):
    (tmp_path / "task.py").write_text("import numpy", "utf-16")
    with pytest.raises(ConfigError, match="Save it again as UTF-8"):
        init(tmp_path / "out", f"task.use={tmp_path}/task.py:make")


def test_no_second_fleet_is_made_inside_a_bundle(tmp_path):
    init(tmp_path)
    with pytest.raises(ConfigError, match="is one bundle"):
        init(tmp_path / "admin")


def test_a_wrong_bundle_says_what_is_wrong(tmp_path):
    init(tmp_path / "a"), init(tmp_path / "b")
    node = tmp_path / "a/nodes/node-0"

    def refused(path, message, role="node"):
        with pytest.raises(ConfigError, match=message):
            Bundle.load(path, role)

    refused(tmp_path / "a", "is not a bundle")
    refused(node, "has the role 'node', not 'relay'", "relay")
    shutil.copy(tmp_path / "a/nodes/node-1/key.pem", node)
    refused(node, "its key does not belong")
    shutil.copy(tmp_path / "b/nodes/node-0/cert.pem", node)
    refused(node, "from another fleet")
    (node / "cert.pem").write_text("")
    refused(node, "empty or damaged")
    (node / "bundle.json").write_text(json.dumps({"format": 99}))
    refused(node, "Upgrade beer-flwr")


def test_a_bundle_that_went_through_windows_still_opens(tmp_path):
    run = init(tmp_path).run
    for path, content in contents(tmp_path / "admin").items():
        path.write_bytes(
            b"\xef\xbb\xbf" * (path.suffix == ".json") + content.replace(b"\n", b"\r\n")
        )
    assert Bundle.load(tmp_path / "admin", "admin").plan().run == run


def test_a_relay_keeps_a_revocation_that_its_bundle_predates(tmp_path):
    init(tmp_path / "a"), init(tmp_path / "b")
    shutil.copytree(tmp_path / "a/relays/relay-0", tmp_path / "old")
    init(tmp_path / "a", "fleet.nodes=2")

    def store(path):
        return RelayStore(tmp_path / "state", Bundle.load(tmp_path / path, "relay"))

    store("a/relays/relay-0").save(store("a/relays/relay-0").load())
    assert "node-2.node.beer" not in store("old").load().plan.roster
    with pytest.raises(ConfigError, match="Use another --state"):
        store("b/relays/relay-0").load()


@pytest.mark.parametrize("foreign", [False, True])
def test_a_bad_authority_key_issues_nothing(tmp_path, foreign):
    init(tmp_path / "ours")
    init(tmp_path / "theirs")
    key = (tmp_path / "theirs/admin/ca-key.pem").read_bytes()
    (tmp_path / "ours/admin/ca-key.pem").write_bytes(key if foreign else key[:100])
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=r"ca-key\.pem is damaged, or of another fleet"):
        init(tmp_path / "ours", "fleet.nodes=4")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("host", "told"),
    [("127.0.0.1", True), ("0.0.0.0", True), ("[::]", True), ("relay.example.org", False)],
)
def test_init_says_when_no_other_machine_can_reach_a_relay(tmp_path, capsys, host, told):
    (tmp_path / "fleet.toml").write_text(f'[fleet]\nnodes = 1\nrelays = ["{host}:9470"]')
    deploy.init(tmp_path / "fleet.toml", tmp_path / "bundles")
    assert ("Only its own machine can reach" in capsys.readouterr().out) == told


def test_a_run_keeps_what_each_auto_became(tmp_path, monkeypatch):
    def write(*overrides, **options):
        result = provision(load_fleet(None, overrides), tmp_path, **options)
        return result.new_run, result.plan.training.algorithm, result.plan.topology

    assert write("fleet.nodes=32") == (True, "beer-mesh", "complete")
    assert write("fleet.nodes=35") == (False, "beer-mesh", "complete")
    assert write("fleet.nodes=35", new_run=True) == (True, "beer-mesh", "complete")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(config, "choose_route", lambda *_: ("beer", "regular:4"))
        assert write("fleet.nodes=35", new_run=True) == (True, "beer", "regular:4")
    assert write("fleet.nodes=6") == (False, "beer", "regular:4")
    assert write("fleet.nodes=6", "fleet.topology=ring") == (False, "beer", "ring")
    assert write("fleet.nodes=6", "training.seed=9") == (True, "beer-mesh", "complete")
    assert write("fleet.nodes=6", "training.seed=9", "fleet.topology=ring")[:2] == (True, "beer")


def test_a_key_that_goes_back_to_auto_starts_a_new_run(tmp_path):
    provision(load_fleet(None, ["training.algorithm=choco"]), tmp_path)
    assert provision(load_fleet(), tmp_path).plan.training.algorithm == "beer-mesh"


def test_a_task_that_was_edited_in_a_bundle_is_refused_but_not_for_its_line_ends(tmp_path):
    (tmp_path / "task.py").write_text("def make(node):\n    return 1\n")
    init(tmp_path / "out", f"task.use={tmp_path / 'task.py'}:make")
    bundle = Bundle.load(tmp_path / "out/nodes/node-1", "node")
    copy = bundle.path / "task/task.py"
    copy.write_bytes(b"\xef\xbb\xbf" + copy.read_bytes().replace(b"\n", b"\r\n"))
    assert bundle.task().name == "task.py"
    copy.write_text("def make(node):\n    return 2\n")
    with pytest.raises(ConfigError, match="is not the file that `beer init` put there"):
        bundle.task()


def test_rounds_lr_and_schedule_change_within_a_run(tmp_path):
    run = init(tmp_path).run
    again = init(tmp_path, "training.rounds=9", "training.lr=0.1", "training.schedule=constant")
    assert (again.run, again.new_run, again.updated) == (run, False, [])


def test_a_new_run_that_was_never_applied_does_not_cost_the_live_one(tmp_path):
    live = init(tmp_path).run
    assert init(tmp_path, "training.local-steps=5").run != live
    back = init(tmp_path, "fleet.nodes=2")
    assert (back.run, back.new_run, back.revoked) == (live, False, ["node-2"])


@pytest.mark.parametrize("files", range(0, 24, 3))
def test_a_first_init_that_was_interrupted_can_be_run_again(tmp_path, monkeypatch, files):
    from beer_flwr.fleet.storage import write_atomically

    budget = iter(range(files))

    def write(*arguments, **options):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        write_atomically(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("beer_flwr.fleet.provision.write_atomically", write)
        init(tmp_path)
    result = init(tmp_path)
    assert result.first and len(result.created) == 5
    for role, folder in [("relay", "relays/relay-0"), ("node", "nodes/node-2"), ("admin", "admin")]:
        identity = identify(Bundle.load(tmp_path / folder, role).keys.certificate)
        identity.require(role, result.plan)


@pytest.mark.parametrize("name", ["pi-0", "pi.", "a..b", "a_b", "a-", "a.-b", "A.b"])
def test_any_name_gets_a_certificate_that_is_valid_by_rfc_5280(tmp_path, name):
    init(tmp_path, f'fleet.nodes=["{name}"]')
    bundle = Bundle.load(tmp_path / "nodes" / name, "node")
    authority, own = map(
        x509.load_pem_x509_certificate, (bundle.authority, bundle.keys.certificate)
    )
    verified = PolicyBuilder().store(Store([authority])).build_client_verifier().verify(own, [])
    is_host_name = name in ("pi-0", "A.b")
    assert isinstance(verified.subjects[0], x509.DNSName) == is_host_name
    assert identify(bundle.keys.certificate).name == name


def relays(out, *hosts, **options):
    addresses = json.dumps([f"{host}:1" for host in hosts])
    plan = init(out, f"fleet.relays={addresses}", **options).plan
    return plan.coordinator, {relay.name: relay.address[:-2] for relay in plan.relays}


def test_a_relay_keeps_its_name_when_others_go_and_when_it_moves(tmp_path):
    assert relays(tmp_path, "a", "b") == ("relay-0", {"relay-0": "a", "relay-1": "b"})
    assert relays(tmp_path, "b", "a") == ("relay-0", {"relay-0": "a", "relay-1": "b"})
    assert relays(tmp_path, "b") == ("relay-1", {"relay-1": "b"})
    assert relays(tmp_path, "c", "d") == ("relay-1", {"relay-1": "c", "relay-2": "d"})


def test_a_device_finds_a_moved_relay_and_asks_for_its_newest_key(tmp_path):
    relays(tmp_path, "a")
    plans = PlanStore(Bundle.load(tmp_path / "nodes/node-0", "node"), None)
    [before] = plans.relays()
    relays(tmp_path, "b", renew=["relay-0"])
    plans.trust.offer(Bundle.load(tmp_path / "relays/relay-0", "relay").signed_plan()[0])
    assert [each.address for each in plans.relays()] == ["b:1", "a:1"]
    assert before.server_name not in {each.server_name for each in plans.relays()}


def test_a_requested_key_never_reaches_the_admin(tmp_path):
    init(tmp_path / "out")
    key, request = write_request("NODE-1", tmp_path / "device")
    request.write_bytes(b"\xef\xbb\xbf" + request.read_bytes().replace(b"\n", b"\r\n"))
    requests = read_requests([request, request], ["node-0", "node-1"])
    assert init(tmp_path / "out", requests=requests).created == ["nodes/node-1"]
    assert not init(tmp_path / "out", requests=requests).plan_changed
    assert not init(tmp_path / "out").plan_changed
    folder = tmp_path / "out/nodes/node-1"
    assert key.read_bytes() not in contents(tmp_path / "out").values()
    assert Bundle.load(folder, "node", key).name == "node-1"
    with pytest.raises(ConfigError, match="name that file with --key"):
        Bundle.load(folder, "node")
    with pytest.raises(ConfigError, match="does not belong"):
        Bundle.load(folder, "node", write_request("node-1", tmp_path / "other")[0])
    with pytest.raises(ConfigError, match="makes its own key"):
        init(tmp_path / "out", renew=["node-1"])


def test_a_wrong_request_says_what_is_wrong(tmp_path):
    key, request = write_request("pi", tmp_path)
    (tmp_path / "notes.csr").write_text("hello")
    (tmp_path / "both.csr").write_bytes(request.read_bytes() * 2)
    twin = x509.CertificateSigningRequestBuilder(x509.Name.from_rfc4514_string("CN=twin"))
    signed = twin.sign(KeyPair(key.read_bytes(), b"").signer, hashes.SHA256())
    (tmp_path / "twin.csr").write_bytes(signed.public_bytes(serialization.Encoding.PEM))
    for paths, nodes, message in [
        ([key], ["pi"], "must stay on its device"),
        ([tmp_path], ["pi"], "is a folder"),
        ([tmp_path / "both.csr"], ["pi"], "several requests"),
        ([Path("/dev/zero")], ["pi"], "over the limit"),
        ([request, tmp_path / "twin.csr"], ["pi", "twin"], "the key of pi again"),
        ([tmp_path / "notes.csr"], ["pi"], "not a certificate request"),
        ([request], ["pi-0"], "Did you mean 'pi-0'"),
        ([request, write_request("pi", tmp_path / "again")[1]], ["pi"], "a second key for pi"),
    ]:
        with pytest.raises(ConfigError, match=message):
            read_requests(paths, nodes)
    with pytest.raises(ConfigError, match="never overwritten"):
        write_request("pi", tmp_path)
    with pytest.raises(ConfigError, match="no name for a node"):
        write_request("../pi", tmp_path)


def test_a_new_device_takes_no_plan_from_before_its_certificate(tmp_path):
    init(tmp_path)
    old = Bundle.load(tmp_path / "relays/relay-0", "relay").signed_plan()[0]
    init(tmp_path, "fleet.nodes=4")
    trust = PlanStore(Bundle.load(tmp_path / "nodes/node-3", "node"), None).trust
    assert not trust.offer(old) and "older than this node" in trust.rejection


def test_the_plan_of_the_largest_mesh_lists_no_edges_and_fits_a_frame():
    plan = make_plan(load_fleet(None, ["fleet.nodes=100000", 'fleet.topology="complete"']))
    plan.keys.extend([bytes(33)] * len(plan.nodes))
    plan.roster.update({dns_name(name, "node"): "0" * 64 for name in plan.nodes})
    require_sendable(plan)
    assert not plan.edges and is_complete(plan) and (plan.gap, plan.lmax) == (1, 1)


def test_a_plan_has_each_training_of_its_run(tmp_path):
    for lr in (0.5, 0.25, 0.25):
        plan = init(tmp_path, f"training.lr={lr}").plan
    assert [each.lr for each in plan.trainings] == [0.5, 0.25]
    assert [each.lr for each in init(tmp_path, "training.lr=1.0", new_run=True).plan.trainings] == [
        1
    ]


def test_the_aggregators_change_in_mid_run_but_the_last_one_is_not_revoked(tmp_path):
    first = provision(load_fleet(None, ["fleet.nodes=3"]), tmp_path)
    limited = ["fleet.aggregators=['node-2', 'node-1', 'node-2']"]
    second = provision(load_fleet(None, ["fleet.nodes=3", *limited]), tmp_path)
    assert (second.run, second.plan.aggregators) == (first.run, ["node-1", "node-2"])
    assert review(second.plan, pb.RelayState(plan=first.plan), replace_run=False) == [
        "change aggregators from auto to [node-1, node-2]"
    ]
    with pytest.raises(ConfigError, match="no node could sum the updates"):
        load_fleet(None, ["fleet.nodes=1", *limited])
