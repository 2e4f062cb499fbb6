import os
import threading
from pathlib import Path

import pytest

from beer_flwr.errors import ConfigError
from beer_flwr.fleet import storage
from beer_flwr.fleet.config import load_fleet
from tests.support.processes import beer

CLEAN = """\
[fleet]
nodes = ["Kitchen_Pi", "b", "c"]
topology = "ring"

[training]
compressor = "topk:5%"
local-steps = 2
gamma = "auto"
schedule = "constant"
"""


def load(tmp_path, text, *overrides):
    path = tmp_path / "fleet.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_fleet(path, overrides)


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("ring", "Ring").replace("topk:5%", "TopK: 5 %").replace("auto", "AUTO"),
        CLEAN.replace("[training]", "[Training]").replace("local-steps", "local_steps"),
        CLEAN.replace("constant", " Constant "),
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, variant):
    clean, other = load(tmp_path, CLEAN), load(tmp_path, variant)
    assert (other.names, other.topology, other.training) == (
        clean.names,
        clean.topology,
        clean.training,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nround = 5", "unknown key 'training.round'. Did you mean 'rounds'?"),
        ("[traning]\nrounds = 5", "unknown key 'traning'. Did you mean 'training'?"),
        ("lr = 0.1", "Did you mean 'training.lr'"),
        ("[fleet]\nlr = 0.1", "Did you mean 'training.lr'"),
        ("training = 3", "must be a section"),
        ("[training]\nrounds = 'many'", "training.rounds: must be a whole number"),
        ("[training]\nrounds = true", "training.rounds: must be a whole number"),
        ("[training]\nlr = nan", "training.lr: must be a number"),
        ("[training]\nlr = -1", "training.lr: must be a number"),
        ("[training]\nlr = 0,5", "line 2"),
        ("[training]\nmomentum = 1", "training.momentum: must be a number from 0 to below 1"),
        (
            "[training]\nalgorithm = 'bear'",
            "training.algorithm: 'bear' is not known. Did you mean 'beer'?",
        ),
        ("[training]\ncompressor = 'topk'", "training.compressor: 'topk' needs a count"),
        ("[training]\nlr = 1\nLR = 2", "stands twice"),
        ("[fleet]\naggregators = 'node-0'", "fleet.aggregators: must be a list of nodes' names"),
        ("[fleet]\naggregators = []", "fleet.aggregators: the list is empty, so no node could sum"),
        ("[fleet]\naggregators = ['node-0', 'node1']", "no node 'node1'. Did you mean 'node-1'?"),
        ("[fleet]\nnodes = 2\naggregators = ['node-2']", "no node 'node-2', so no node could sum"),
        ("[fleet]\nnodes = 0", "fleet.nodes: must be a whole number from 1"),
        ("[fleet]\nnodes = 10000000000", "fleet.nodes: must be a whole number from 1 to 100,000"),
        ("[fleet]\nnodes = ['a', 'A']", "two nodes are named 'A'"),
        ("[fleet]\nnodes = ['../a']", "'../a' is no name"),
        ("[fleet]\nmin-nodes = 9", "at most 8"),
        ("[fleet]\nrelays = ['example.org']", "is not HOST:PORT"),
        ("[fleet]\nrelays = ['example.org:0']", "no device can dial port 0"),
        (
            "[fleet]\nnodes = 4\ntopology = [[0, 1], [2, 3]]",
            "disconnected: no path leads from node-0 to node-2",
        ),
        ("[fleet]\nnodes = 2\ntopology = [[0, 2]]", "there is no node 2"),
        ("[fleet]\nnodes = 2\ntopology = [[0, 'node1']]", "Did you mean 'node-1'?"),
        ("[fleet]\nnodes = 2\ntopology = [[0, 'node-0']]", "two different nodes"),
        ("[fleet]\ntopology = ring", "straight quotes"),
        ("[fleet]\nnodes =\xa03", r"the invisible character '\xa0'"),
        ("```toml\n[fleet]\n```", "or a # comment, not '```toml'"),
        ("[task]\nuse = 'missing.py:make'", "missing.py does not exist"),
        ("[task]\nuse = 'task.py'", "name the function"),
        ("[task]\nuse = 'digit'", "Did you mean 'digits'?"),
        ('[task]\nuse = "my\\code\\task.py:make"', "single quotes"),
        (CLEAN.encode("utf-16"), "Save it again as UTF-8"),
        (b"#" * 5_000_000, "over the limit"),
        ("[task.options]\na = " + "[" * 100_000, "nested more than 32"),
        ("[task.options]\na = " + "{a = " * 40 + "1" + "}" * 40, "nested more than 32"),
        ("[task.options" + '.a . "b\\"".\'c\'' * 200_000 + "]", "nested more than 32"),
        ("[training]\nseed = " + "9" * 5000, "hundreds of digits"),
        ("[training]\nlr = 0x" + "f" * 5000, "hundreds of digits"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_one_line_that_names_it(tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, text)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "override",
    ["a=" + "[" * 100_000, "a=" + "[" * 300 + "]" * 300, "a." * 5000 + "a=1", "a=" + "9" * 5000],
    ids=["unclosed", "lists", "key", "digits"],
)
def test_an_outsize_override_is_refused(override):
    with pytest.raises(ConfigError, match=r"^--set task.options.a.{,70} (is nested|has a number)"):
        load_fleet(None, [f"task.options.{override}"])


def test_a_pipe_is_read_unless_it_never_ends(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="over the limit"):
        load_fleet(Path("/dev/zero"))
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[CLEAN], daemon=True).start()
    assert load_fleet(pipe).names == ["Kitchen_Pi", "b", "c"]
    monkeypatch.setattr(storage, "_PIPE_SECONDS", 0.05)
    with pytest.raises(ConfigError, match="has not ended"):
        load_fleet(pipe)  # nobody writes
    with pipe.open("r+b", 0) as writer, pytest.raises(ConfigError, match="has not ended"):
        writer.write(CLEAN.encode())
        load_fleet(pipe)


def test_the_command_prints_that_line_alone(tmp_path):
    result = beer("simulate", "--set", "training.rouds=5", cwd=tmp_path, status=2)
    assert result.stderr == "error: unknown key 'training.rouds'. Did you mean 'rounds'?\n"
    assert not list(tmp_path.iterdir())


def test_overrides_are_toml_or_else_text(tmp_path):
    overrides = ["training.lr=1e-2", "fleet.topology=star", "task.options.Data.path=C:\\my data"]
    fleet = load(tmp_path, CLEAN, *overrides, "training.local_steps=3")
    assert (fleet.training.lr, fleet.training.local_steps) == (0.01, 3)
    assert fleet.topology.edges == ((0, 1), (0, 2))
    assert fleet.file.task.options == {"Data": {"path": "C:\\my data"}}
    assert load_fleet(None, ["task.options.a=1\nb=2"]).file.task.options == {"a": "1\nb=2"}


def test_a_task_file_is_relative_to_the_fleet_file(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/task.py").touch()
    assert load(tmp_path, "[task]\nuse = 'code\\task.py:make'").task.folder == tmp_path / "code"


@pytest.mark.parametrize(
    ("overrides", "rounds"),
    [([], 12), (["task.options.run-config.num-server-rounds=50"], 50), (["training.rounds=3"], 3)],
)
def test_a_flower_app_tells_its_rounds(tmp_path, overrides, rounds):
    (tmp_path / "pyproject.toml").write_text("[tool.flwr.app.config]\nnum-server-rounds = 12")
    assert load_fleet(None, [f"task.use=flower:{tmp_path}", *overrides]).training.rounds == rounds


@pytest.mark.parametrize("text", ["tool = 3", "[tool]\nflwr = 'app'", "[[tool.flwr.app]]"])
def test_a_flower_app_with_misshapen_tables_tells_no_rounds(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    fleet = load_fleet(None, [f"task.use=flower:{tmp_path}"])
    assert fleet.training.rounds == load_fleet().training.rounds


def test_auto_may_be_written_in_any_case():
    keys = ["fleet.topology", "training.algorithm", "training.compressor", "training.schedule"]
    fleet, default = load_fleet(None, [f"{key}=Auto" for key in keys]), load_fleet()
    assert (fleet.training, fleet.graph) == (default.training, "complete")
    assert fleet.automatic == default.automatic


@pytest.mark.parametrize(
    ("named", "hint"),
    [
        ("task.py", "use = 'task.py:FACTORY'"),
        ("app", "use = 'flower:app'"),
        ("app/pyproject.toml", "use = 'flower:app'"),
        (".", "Did you mean fleet.toml?"),
    ],
)
def test_something_else_in_place_of_the_fleet_file(tmp_path, monkeypatch, named, hint):
    monkeypatch.chdir(tmp_path)
    Path("app").mkdir()
    for name in ("task.py", "app/pyproject.toml", "fleet.toml"):
        Path(name).touch()
    with pytest.raises(ConfigError, match="is not a fleet file") as raised:
        load_fleet(Path(named))
    assert hint in str(raised.value)


def test_a_flower_apps_package_in_place_of_its_folder(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "pyproject.toml").touch()
    with pytest.raises(ConfigError, match=f"the folder that has one, {tmp_path}"):
        load(tmp_path, "", "task.use=flower:package")


@pytest.mark.parametrize("command", ["simulate", "compare"])
def test_a_fleet_file_that_was_not_named_is_pointed_out(tmp_path, command):
    (tmp_path / "fleet.toml").touch()
    said = beer(command, "--set", "training.rouds=5", cwd=tmp_path, status=2).stderr
    assert said.startswith("note: fleet.toml is not read")
