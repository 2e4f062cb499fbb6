"""What a run says about itself, and settings whose effect must not depend on where they are set."""

import html
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.cli.display import LiveProgress
from beer_flwr.report.history import History
from beer_flwr.report.page import write_report
from beer_flwr.report.run_folder import NodeSummary, RunFolder
from beer_flwr.report.traffic import fedavg_so_far
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.relay.engine import run_with_relays
from beer_flwr.simulate.vector.engine import run_with_vectors
from tests.simulate.vector.problems import fleet
from tests.simulate.verdict_tasks import point
from tests.support.processes import QUADRATIC, beer, settings, summary

ENGINES = {"vector": run_with_vectors, "relay": partial(run_with_relays, processes=1)}
both_engines = pytest.mark.parametrize("engine", ENGINES)
mesh_and_ring = pytest.mark.parametrize("topology", ["auto", "ring"])


def use(task):
    return f"{Path(__file__).with_name('verdict_tasks.py')}:{task}"


@pytest.fixture
def run(tmp_path):
    """Gives the summary and the model's tensors."""
    numbers = count()

    def simulate(values, engine="vector"):
        folder = RunFolder.create(tmp_path / str(next(numbers)))
        result = ENGINES[engine](fleet(values), folder, Observer())
        assert folder.summary_of(result.run).verdict == result.verdict
        return result, load_file(folder.model_path())

    return simulate


def test_digits_on_a_ring_of_200_says_that_its_nodes_disagreed(tmp_path):
    values = {"fleet.nodes": 200, "fleet.topology": "ring", "training.rounds": 200}
    printed = beer("simulate", "--engine", "vector", "--out", tmp_path, *settings(values)).stdout
    verdict = summary(tmp_path)["verdict"]
    warning = verdict["warnings"][-1]
    assert verdict["agreed"] is False
    assert "nodes disagreed before closing" in warning and "fleet.topology" in warning
    assert printed.splitlines()[-1] == f"Warning: {warning}"
    page = html.unescape((tmp_path / "report.html").read_text())
    assert warning in page and " before closing</small>" in page


@mesh_and_ring
def test_default_digits_get_a_clean_verdict(run, tmp_path, topology):
    short = {"training.rounds": 100} if topology == "auto" else {}  # test_relay_engine takes all
    verdict = run({"fleet.topology": topology} | short)[0].verdict
    assert (verdict.agreed, verdict.learned, verdict.warnings) == (True, True, [])
    page = write_report(tmp_path / "0").read_text()
    assert "closing round" not in page
    mesh = topology == "auto"
    assert ("<h3>The mesh" in page, "Graph: ring" in page) == (mesh, not mesh)
    assert ("and closing, in" in page) != mesh
    assert ("sends one update and receives one sum" in page) == mesh


@both_engines
def test_nodes_that_are_far_apart_disagree_with_or_without_closing(run, engine):
    values = {"fleet.nodes": 4, "fleet.topology": "ring", "training.rounds": 60}
    values |= {"training.algorithm": "dsgd", "training.gamma": 0.001}
    closed = run(values, engine)[0].verdict
    assert closed.agreed is False and "with accuracy" in closed.warnings[-1]
    assert run(values | {"training.consensus-rounds": 0})[0].verdict.agreed is False


@pytest.mark.parametrize(
    ("topology", "engine"), [("auto", "vector"), ("ring", "vector"), ("auto", "relay")]
)
def test_a_quadratic_solved_with_50_local_steps_raises_no_alarm(run, topology, engine):
    values = {"fleet.nodes": 4, "fleet.topology": topology, "training.local-steps": 50}
    values |= {"training.rounds": 60}
    measured = run(values | {"task.use": use("MeasuredPull")}, engine)[0]
    assert measured.metrics["error"] < 1e-3
    assert (measured.verdict.learned, measured.verdict.warnings) == (True, [])
    assert run(values | {"task.use": use("Pull")})[0].verdict.learned is not False


@pytest.mark.parametrize(
    ("lr", "steps", "advice"),
    [(1e-7, 1, "other values of"), (1e-7, 5, "other values of"), (2.1, 1, "Lower")],
)
def test_a_run_that_blew_up_or_never_learned_says_so(run, lr, advice, steps):
    values = {"training.lr": lr, "training.rounds": 40, "training.local-steps": steps}
    if advice == "Lower":  # a network's way to fail depends on rounding, and a quadratic's does not
        values |= {"task.use": QUADRATIC, "training.schedule": "constant"}
    verdict = run(values | {"fleet.nodes": 4})[0].verdict
    assert verdict.learned is False
    assert f"{advice} training.lr (now {lr:g})" in verdict.warnings[0]


APP = """
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
import numpy as np

class Client(NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(5000, np.float32)]

    def fit(self, parameters, config):
        [x] = parameters
        target = np.linspace(0, 1, 5000, dtype=np.float32)
        return [(x + target) / 2], 10, {"train_loss": float(np.mean((x - target) ** 2))}

app = ClientApp(client_fn=lambda context: Client().to_client())
"""
PROJECT = """
[project]
name = "halves"
version = "1.0"
[tool.flwr.app]
publisher = "test"
[tool.flwr.app.components]
clientapp = "halves:app"
"""


def test_a_three_round_app_shows_its_totals_with_closing(tmp_path):
    (tmp_path / "halves.py").write_text(APP)
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    values = {"task.use": "flower:.", "fleet.nodes": 4, "fleet.topology": "ring"}
    arguments = ["--engine", "vector", "--out", "run", *settings(values | {"training.rounds": 3})]
    shown = beer("simulate", *arguments, cwd=tmp_path)
    result = summary(tmp_path / "run")
    verdict, nodes = result["verdict"], result["nodes"]
    assert all(node["closing_bytes_sent"] for node in nodes)
    for key in ("bytes_sent", "bytes_received"):
        assert verdict[key] == pytest.approx(np.mean([node[key] for node in nodes]), abs=1)
    assert verdict["fedavg_bytes"] == 3 * 4 * 5000
    assert shown.stdout.splitlines()[-3:] == verdict["findings"]
    assert "FedAvg moves 60.0 kB each way in 3 rounds" in shown.stdout
    assert "auto: algorithm = beer, compressor = sign" in shown.stderr


@mesh_and_ring
def test_momentum_on_the_task_and_in_the_file_give_the_same(run, topology):
    values = {"task.use": use("MeasuredPull"), "fleet.nodes": 4, "fleet.topology": topology}
    values |= {"training.local-steps": 50, "training.rounds": 60}
    on_task, model = run(values | {"task.options.momentum": [0] * 4})
    in_file, twin = run(values | {"training.momentum": 0})
    np.testing.assert_equal(model, twin)
    assert on_task.settings == in_file.settings and on_task.metrics["error"] < 0.003


@mesh_and_ring
def test_sizes_of_1000_to_1_give_the_weighted_optimum(run, topology):
    sizes = [1000, 1, 1, 1]
    values = {"task.use": use("Pull"), "task.options.num_examples": sizes, "fleet.nodes": 4}
    model = run(values | {"fleet.topology": topology, "training.weighting": "examples"})[1]
    optimum = np.average([point(index) for index in range(4)], axis=0, weights=sizes)
    np.testing.assert_allclose(model["x"], optimum, atol=1e-4)


def test_tasks_with_different_preferences_give_the_same_bits_in_both_engines(run):
    options = {"lr": [0.5, 0.1, 0.1], "momentum": [0.0, 0.6, 0.6]}
    values = {"task.use": use("Pull"), "task.options": options, "fleet.nodes": 3}
    values |= {"fleet.topology": "ring", "training.rounds": 20}
    (vector, model), (relay, twin) = (run(values, engine) for engine in ENGINES)
    np.testing.assert_equal(model, twin)
    assert vector.settings == relay.settings
    assert (vector.settings["lr"], vector.settings["momentum"]) == (0.1, 0.6)


@pytest.mark.parametrize(
    ("engine", "one_class"), [("vector", True), ("vector", False), ("relay", True)]
)
def test_batch_norm_is_named_where_the_nodes_statistics_differ(run, engine, one_class):
    values = {"task.use": use("Normalized"), "task.options.sorted": one_class}
    verdict = run(values | {"fleet.nodes": 2, "training.rounds": 40}, engine)[0].verdict
    assert any("Use GroupNorm" in warning for warning in verdict.warnings) == one_class


@pytest.mark.parametrize(("engine", "fails"), [("vector", False), ("relay", True)])
def test_terminal_escapes_stay_text(tmp_path, engine, fails):
    values = {"task.use": use("Escaping"), "task.options.fails": [fails], "fleet.nodes": 1}
    arguments = ["--engine", engine, "--out", tmp_path, *settings(values | {"training.rounds": 2})]
    shown = beer("simulate", *arguments, status=int(fails))
    text = shown.stdout + shown.stderr
    assert r"\x1b]0;title\x07" in text and "\x1b" not in text and "\x07" not in text


@pytest.mark.parametrize("fails", [False, True])
def test_terminal_escapes_stay_text_on_a_device_and_its_relay(deployment, fails):
    values = {"task.use": use("Escaping"), "task.options.fails": [fails], "fleet.nodes": 1}
    deployment.init(values | {"training.rounds": 2})
    relay = deployment.relay()
    text = deployment.client(0).ends(int(fails)) + relay.log
    text += beer("status", deployment.bundles / "admin").stdout
    assert r"\x1b]0;title\x07" in text and "\x1b" not in text and "\x07" not in text


def test_a_device_gives_its_verdict_and_keeps_it_when_started_again(deployment):
    deployment.init({"fleet.nodes": 2, "fleet.topology": "ring", "training.rounds": 40})
    deployment.relay()
    log, _ = (client.ends() for client in deployment.clients())
    first = deployment.summary(0)
    verdict = first["verdict"]
    assert "trains on a graph, with compressor = sign" in log
    assert log.splitlines()[-1].endswith(verdict["findings"][-1])
    assert verdict["agreed"] and verdict["fedavg_bytes"] == 40 * 4 * 40
    assert (
        verdict["bytes_sent"]
        == NodeSummary(**first["nodes"][0]).all_bytes[0]
        > 0
        < first["seconds"]
    )

    assert "FedAvg moves" in deployment.client(0).ends()
    assert deployment.summary(0) == first


def test_init_names_the_route_and_what_a_stored_run_keeps(tmp_path):
    (tmp_path / "fleet.toml").write_text("")

    def init(nodes, *arguments):
        options = ["--out", "bundles", "--set", f"fleet.nodes={nodes}", *arguments]
        return beer("init", "fleet.toml", *options, cwd=tmp_path).stdout

    on_a_graph = "The run has algorithm = beer, topology = regular:4.\n"
    assert on_a_graph in init(33, "--set", "fleet.topology=regular:4")
    assert "keeps what it began with: algorithm = beer, topology = regular:4" in init(33)
    assert "The run has algorithm = beer-mesh, topology = complete.\n" in init(33, "--new-run")


@both_engines
def test_fedavg_moves_the_model_only_to_the_nodes_that_train(run, tmp_path, engine):
    values = {"task.use": use("Turns"), "fleet.nodes": 4, "training.rounds": 12}
    verdict = run(values, engine)[0].verdict
    assert verdict.fedavg_bytes == 3 * 6 * 4 and "each way in 3 rounds" in verdict.findings[0]
    history = History.load(tmp_path / "0")
    assert (history.scalars["bytes/fedavg"][4], fedavg_so_far(history)) == (6 * 4, 3 * 6 * 4)


@both_engines
def test_no_loss_is_made_up_for_a_task_that_has_none(run, tmp_path, engine):
    values = {"task.use": use("Turns"), "fleet.nodes": 4, "training.rounds": 12}
    verdict = run(values, engine)[0].verdict
    assert verdict.learned is None and "training loss" not in "".join(verdict.lines)
    assert {step.loss for step in History.load(tmp_path / "0").steps} == {None}


def test_a_round_without_a_loss_is_not_shown_as_closing(capsys):
    LiveProgress().round_done(3, 10, None, 2000)
    assert capsys.readouterr().err == "round 3/10  2.0 kB sent a node\n"


@both_engines
def test_a_tensor_that_has_not_got_through_is_named(run, engine):
    values = {"task.use": use("LoudAndQuiet"), "fleet.nodes": 2, "training.rounds": 100}
    starved = run(values | {"training.compressor": "topk:10%"}, engine)[0].verdict
    assert any("updates of quiet had not got through" in each for each in starved.warnings)
    result, model = run(values, engine)
    assert "got through" not in "".join(result.verdict.lines)
    np.testing.assert_allclose(model["quiet"], 1, atol=0.01)


def test_the_verdict_counts_what_real_nodes_send_beside_their_deltas(run):
    result = run({"task.use": use("Pull"), "fleet.nodes": 1, "training.rounds": 3}, "relay")[0]
    [node] = result.nodes
    assert node.control_bytes_sent > 100 and node.control_bytes_received > 100
    assert result.verdict.bytes_sent == node.bytes_sent + node.control_bytes_sent
    assert result.verdict.bytes_received == node.bytes_received + node.control_bytes_received
