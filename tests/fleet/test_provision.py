import json
import shutil

import pytest

from beer_flwr.cli import deploy
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.provision import provision
from beer_flwr.fleet.relay_state import RelayStore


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


@pytest.mark.parametrize("change", ["training.lr=0.1", "task.options.hidden=8"])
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


@pytest.mark.parametrize(("host", "told"), [("127.0.0.1", True), ("relay.example.org", False)])
def test_init_says_when_no_other_machine_can_reach_a_relay(tmp_path, capsys, host, told):
    (tmp_path / "fleet.toml").write_text(f'[fleet]\nnodes = 1\nrelays = ["{host}:9470"]')
    deploy.init(tmp_path / "fleet.toml", tmp_path / "bundles")
    assert ("Only its own machine can reach" in capsys.readouterr().out) == told


def test_a_run_keeps_what_each_auto_became(tmp_path):
    def write(*overrides, **options):
        result = provision(load_fleet(None, overrides), tmp_path, **options)
        return result.new_run, result.plan.training.algorithm, result.plan.topology

    assert write("fleet.nodes=32") == (True, "beer-mesh", "complete")
    assert write("fleet.nodes=34") == (False, "beer-mesh", "complete")
    assert write("fleet.nodes=35") == (False, "beer-mesh", "complete")
    assert write("fleet.nodes=35", new_run=True) == (True, "beer", "regular:4")
    assert write("fleet.nodes=6") == (False, "beer", "regular:4")
    assert write("fleet.nodes=6", "fleet.topology=ring") == (False, "beer", "ring")
    assert write("fleet.nodes=6", "training.rounds=9") == (True, "beer-mesh", "complete")
    assert write("fleet.nodes=6", "training.rounds=9", "fleet.topology=ring")[:2] == (True, "beer")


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
