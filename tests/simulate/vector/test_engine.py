import json
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.core.step.settings import BASELINES
from beer_flwr.errors import ConfigError, DivergedError, TaskError
from beer_flwr.fleet.provision import provision
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate import memory
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.relay.engine import run_with_relays
from beer_flwr.simulate.vector.engine import run_with_vectors
from beer_flwr.simulate.vector.memory import array_bytes
from beer_flwr.tasks import bad_batches
from tests.simulate.vector.problems import finished, fleet, simulation, use
from tests.support.processes import beer, settings, simulate


def run(folder, values, **options):
    return run_with_vectors(fleet(values), RunFolder.create(folder), Observer(), **options)


@pytest.mark.parametrize(
    "values",
    [
        {"fleet.nodes": 3, "training.rounds": 150, "fleet.topology": "ring"},
        {"fleet.nodes": 3, "training.rounds": 150},
        {
            "task.use": use("Everything"),
            "fleet.nodes": ["zed", "b", "a", "c"],
            "training.rounds": 40,
            "training.lr": 0.1,
            "training.local-steps": 3,
            "training.weighting": "examples",
        },
        {
            "task.use": use("Everything"),
            "fleet.nodes": ["zed", "b", "a", "c"],  # sums follow the names, not the indices
            "fleet.topology": [[0, 1], [0, 2], [0, 3], [1, 2]],
            "training.compressor": "gsgd:4",
            "training.rounds": 150,
            "training.lr": 0.1,
            "training.local-steps": 2,
            "training.weighting": "examples",
            "training.seed": 3,
        },
    ],
    ids=["digits on a ring", "digits on the mesh", "everything on the mesh", "everything"],
)
def test_it_gives_the_very_bits_of_the_relay_engine(tmp_path, values):
    real = run_with_relays(
        fleet(values), RunFolder.create(tmp_path / "relay"), Observer(), processes=1
    )
    real = json.loads(real.model_dump_json())
    ours = json.loads(run(tmp_path / "vector", values).model_dump_json())

    for key in ("rounds", "consensus_rounds", "parameters", "settings"):
        assert ours[key] == real[key]
    assert ours["metrics"] == pytest.approx(real["metrics"])
    assert ours["disagreement"] == pytest.approx(real["disagreement"])
    for key in ("agreed", "learned", "fedavg_bytes", "warnings"):
        assert ours["verdict"][key] == real["verdict"][key]
    files = sorted((tmp_path / "relay").rglob("*.safetensors"))
    assert len(files) == len(real["nodes"]) + 1
    for path in files:
        twin = load_file(tmp_path / "vector" / path.relative_to(tmp_path / "relay"))
        np.testing.assert_equal(twin, load_file(path))
    for own, theirs in zip(ours["nodes"], real["nodes"], strict=True):
        assert (own["name"], own["metrics"]) == (theirs["name"], theirs["metrics"])
        assert own["drift"] == theirs["drift"]
        assert own["closing_bytes_sent"] == pytest.approx(
            theirs["closing_bytes_sent"], rel=0.002, abs=2
        )
        for key in ("bytes_sent", "bytes_received"):  # less the opening of up to three links
            assert 0 <= theirs[key] - own[key] < 3 * 1200


def test_a_baseline_picks_the_vector_engine_and_the_relay_engine_refuses_it(tmp_path):
    values = {"training.algorithm": "fedavg", "training.rounds": 10}
    summary = simulate(tmp_path / "run", values)
    dense = 10 * 4 * summary["parameters"]
    for key in ("bytes_sent", "bytes_received"):
        assert dense < summary["nodes"][0][key] < 1.01 * dense
    refused = beer("simulate", "--engine", "relay", *settings(values), cwd=tmp_path, status=2)
    assert "--engine vector" in refused.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_gets_no_bundles(tmp_path, name):
    with pytest.raises(ConfigError, match="is a baseline"):
        provision(fleet({"training.algorithm": name}), tmp_path / "bundles")
    assert not (tmp_path / "bundles").exists()


def test_squarm_pays_only_for_what_it_sends():
    values = {"training.algorithm": "squarm", "fleet.topology": "star", "training.rounds": 50}
    values["training.consensus-rounds"] = 0
    always, sometimes, never = (
        finished(values | {"training.squarm-threshold": threshold}).traffic
        for threshold in (0, 30, 1e12)
    )
    choco = finished(values | {"training.algorithm": "choco"}).traffic
    np.testing.assert_allclose(always.sent, choco.sent, rtol=0.01)
    assert never.sent.sum() < sometimes.sent.sum() < always.sent.sum()
    assert never.sent[1] < 49 * 30
    addresses = 7 * 50 * 8  # a relay adds the link and the serial to each
    assert sometimes.received[0] == sometimes.sent[1:].sum() + addresses


@pytest.mark.parametrize(("task", "nodes"), [("Restless", 4), ("LateDrawer", 257)])
def test_global_random_state_is_seeded_and_evaluations_leave_it_alone(tmp_path, task, nodes):
    def model(name, seed, evaluations):
        values = {"task.use": use(task), "training.rounds": 4, "training.seed": seed}
        values |= {"fleet.nodes": nodes, "training.compressor": "sign"}  # quicker than lowrank
        run(tmp_path / name, values, evaluations=evaluations)
        return load_file(tmp_path / name / "model.safetensors")["x"]

    first = model("first", 0, 2)
    np.testing.assert_array_equal(model("again", 0, 20), first)
    assert not np.array_equal(model("other", 1, 2), first)


@pytest.mark.parametrize(("task", "nodes"), [("LateDrawer", 3), ("Everything", 257)])
def test_a_node_draws_the_same_numbers_in_a_fleet_of_any_size(task, nodes):
    def first_node(count):
        # Without mixing to speak of, its model is the sum of its own draws.
        values = {"task.use": use(task), "fleet.nodes": count, "training.algorithm": "dsgd"}
        values |= {"training.rounds": 4, "training.gamma": 1e-30, "training.consensus-rounds": 0}
        return finished(values).models.x[0]

    np.testing.assert_array_equal(first_node(nodes), first_node(1))


def test_a_seed_at_the_top_of_the_task_file_holds_for_every_node(tmp_path):
    (tmp_path / "seeded_on_import.py").write_text(
        "import numpy as np\n"
        "np.random.seed(1)\n"
        "class Task:\n"
        "    def __init__(self, node): self.share = np.random.permutation(8)[node.index]\n"
        "    def initial_parameters(self): return {'x': np.ones(1)}\n"
        "    def gradient(self, parameters): return 0, parameters\n"
        "    def evaluate(self, parameters): return {'share': self.share}\n"
    )
    values = {"task.use": f"{tmp_path / 'seeded_on_import.py'}:Task", "training.rounds": 1}
    for name in ("first", "again"):
        shares = [node.metrics["share"] for node in run(tmp_path / name, values).nodes]
        assert shares == list(np.random.RandomState(1).permutation(8))


@pytest.mark.parametrize(
    ("task", "fault", "loss"),
    [("Stackable", "", 2), ("Stackable", "declines", 1), ("Overriding", "", 7)],
)
def test_a_stack_is_used_only_where_it_stands_for_the_gradient(task, fault, loss):
    values = {"task.use": use(task), "task.options": {"size": 4, "fault": fault}}
    assert simulation(values).step() == loss


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("raises", TaskError, "no such batch"),
        ("one loss", TaskError, "must return 8 losses"),
        ("one row", TaskError, r"has shape \(4,\), but the parameter has shape \(8, 4\)"),
        ("nan", DivergedError, "node-2 stopped in round 20: .* that node's data"),
    ],
)
def test_a_faulty_stack_is_explained(fault, kind, words):
    with pytest.raises(kind, match=words):
        finished({"task.use": use("Stackable"), "task.options": {"size": 4, "fault": fault}})


def test_a_large_fleet_does_not_flood_the_terminal_with_its_bad_batches(monkeypatch):
    logged = []
    monkeypatch.setattr(bad_batches.log, "warning", lambda *line: logged.append(line))
    values = {"task.use": use("Stackable"), "task.options": {"size": 4, "fault": "all nan"}}
    simulation(values | {"fleet.nodes": 50, "fleet.topology": "ring"}).step()
    assert len(logged) == 8


def test_models_that_differ_and_missing_counts_are_refused():
    values = {"task.use": use("Wide"), "task.options.size": 4}
    with pytest.raises(ConfigError, match=r"node-1 does not fit .* shape \(5,\)"):
        simulation(values | {"task.options.growing": 1})
    with pytest.raises(ConfigError, match="num_examples"):
        simulation(values | {"training.weighting": "examples"})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["beer", "beer-mesh", *BASELINES])
def test_divergence_is_named_and_recorded(tmp_path, name):
    values = {"task.use": use("Wide"), "task.options.size": 4, "training.lr": 1000}
    with pytest.raises(DivergedError, match=r"diverged in round \d+: .* Lower training.lr"):
        run(tmp_path / "run", values | {"training.algorithm": name})
    assert History.load(tmp_path / "run").outcome == "diverged"


def test_a_fleet_that_cannot_fit_is_refused_with_the_estimate(tmp_path):
    values = {"task.use": use("Wide"), "task.options.size": 10**7, "fleet.nodes": 50_000}
    values["fleet.topology"] = "ring"
    refused = beer("simulate", "--engine", "vector", *settings(values), cwd=tmp_path, status=2)
    assert "50,000 nodes and 50,000 edges with 10,000,000 parameters need about" in refused.stderr
    assert " TB of memory" in refused.stderr
    assert not list((tmp_path / "runs").iterdir())


def test_tasks_that_cannot_fit_are_refused_before_most_are_made(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 10**9)
    options = {"size": 4, "ballast": 40_000_000}
    tracemalloc.start()
    with pytest.raises(ConfigError, match="share their data"):
        simulation({"task.use": use("Wide"), "task.options": options, "fleet.nodes": 60})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400e6


@pytest.mark.parametrize(
    ("algorithm", "compressor", "topology"),
    [
        ("beer", "sign", "ring"),
        ("beer", "gsgd:5", "star"),
        ("beer", "topk:10%", "complete"),
        ("beer", "randk:50%", "ring"),
        ("beer", "quant:16", "ring"),
        ("beer", "topsign:50%", "ring"),
        ("beer-mesh", "lowrank", "complete"),
        ("beer-mesh", "sign", "complete"),
        ("beer-mesh", "none", "complete"),
        ("gt", "none", "star"),
        ("squarm", "gsgd:5", "ring"),
        ("deepsqueeze", "sign", "ring"),
        ("ef21", "topk:10%", "ring"),
    ],
)
def test_the_estimate_covers_the_peak(tmp_path, algorithm, compressor, topology):
    values = {"task.use": use("Stackable"), "task.options.size": 10_000, "fleet.nodes": 20}
    values |= {"training.algorithm": algorithm, "training.compressor": compressor}
    values |= {"fleet.topology": topology, "training.momentum": 0.5, "training.local-steps": 2}
    values |= {"training.rounds": 3, "training.consensus-rounds": 1}
    planned = simulation(values)
    estimate = array_bytes(planned.recipe, planned.layout, planned.fleet.topology)
    tracemalloc.start()
    run(tmp_path / "run", values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < estimate < 2.5 * peak


def test_a_member_of_a_large_mesh_moves_as_few_bytes_as_one_of_a_small_mesh(tmp_path):
    values = {"task.use": use("Stackable"), "task.options.size": 124, "training.rounds": 3}
    values |= {"training.guard": 0, "training.lr": 1, "training.schedule": "constant"}
    small = run(tmp_path / "run", values | {"fleet.nodes": 10})
    assert [node.aggregates for node in small.nodes] == [True] + [False] * 9
    assert small.verdict.aggregator_bytes == small.nodes[0].all_bytes
    assert small.verdict.bytes_received < small.verdict.mean_bytes[1]
    large = finished(values | {"fleet.nodes": 1100})  # three levels of aggregators
    sent, received = large.traffic.of_a_member()
    assert sent < 1.1 * small.verdict.bytes_sent and received < 1.1 * small.verdict.bytes_received
    np.testing.assert_allclose(large.models.x, 549.5, rtol=1e-5)


def test_ten_thousand_nodes_need_nothing_quadratic():
    values = {"task.use": use("Stackable"), "task.options.size": 124, "fleet.nodes": 10_000}
    large = simulation(values | {"fleet.topology": "star", "training.lr": 0.5})
    tracemalloc.start()
    for _ in range(3):
        large.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # one byte for each pair of nodes would be more
    assert large.mean_model().x[0] > 4999.5 / 10
