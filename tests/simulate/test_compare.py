import json
import signal

import pytest
from typer.testing import CliRunner

from beer_flwr.cli import app
from beer_flwr.core.step.settings import ALGORITHMS
from beer_flwr.errors import ConfigError, TaskError
from beer_flwr.report import plots
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.compare import Goal, run_study
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.study import Study
from tests.simulate.vector.problems import use
from tests.support.manual import Page
from tests.support.processes import QUADRATIC, settings

MANUAL = Page("docs/simulation.md", "docs/run-folder.md")
SHORT = ["training.rounds=30", "fleet.nodes=4"]


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """They would take most of the time, and tests/report draws them."""
    monkeypatch.setattr(plots, "draw", lambda *_: None)
    monkeypatch.setattr(plots, "encode", lambda *_, **__: b"<svg></svg>")


def command(*arguments):
    """What `beer` prints. In this process, so without charts."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert result.exit_code == 0, result.output
    return result.output


def compared(folder, algorithms, overrides=(), goal=None, observer=None, **options):
    study = Study(None, algorithms, overrides=[*SHORT, *overrides], **options)
    return run_study(study, RunFolder.create(folder), observer or Observer(), goal=goal)


def test_the_command_compares_and_a_diverging_run_is_a_result(tmp_path):
    out = tmp_path / "out"
    shown = command(
        *("compare", "--algorithms", "beer, FedAvg,dsgd", "--set", "training.rounds=100"),
        *("--set", "dsgd:training.lr=1e9", "--seeds", "2", "--out", out),
    )
    assert "diverged in round" in shown
    assert "±" in shown
    ours, fedavg, dsgd = (
        r["best"] for r in json.loads((out / "results.json").read_text())["results"]
    )
    assert min(ours["metrics"]["accuracy"], fedavg["metrics"]["accuracy"]) > 0.8
    assert ours["bytes_sent"] < fedavg["bytes_sent"] / 5
    assert dsgd["diverged_in_round"]
    summaries = [History.load(out / path).summary for path in ours["folders"]]
    assert [summary.settings["seed"] for summary in summaries] == [0, 1]
    first, second = (summary.metrics["loss"] for summary in summaries)
    assert ours["metrics"]["loss"] == pytest.approx((first + second) / 2)
    assert ours["spread"]["loss"] == pytest.approx(abs(first - second) / 2**0.5)
    assert "fedavg" in (out / "report.html").read_text()


@pytest.mark.parametrize(("words", "lines", "runs"), [("--tune", 4, 16), ("--vary", 5, 10)])
def test_the_comparisons_of_the_manual(tmp_path, words, lines, runs):
    command(*MANUAL.arguments(words), *settings({"training.rounds": 5}), "--out", tmp_path)
    assert len(json.loads((tmp_path / "results.json").read_text())["results"]) == lines
    assert len(list(tmp_path.glob("runs/*/summary.json"))) == runs


def test_the_manuals_run_is_drawn_read_and_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command(*MANUAL.arguments("--engine vector"), *settings({"training.rounds": 200}))
    history = History.load(tmp_path / "runs" / "torus")
    summary = history.summary
    assert (history.outcome, history.start.engine) == ("finished", "vector")
    assert history.evaluations[-1].mean == summary.metrics
    worst = min(node.metrics["accuracy"] for node in summary.nodes)
    assert history.evaluations[-1].lowest["accuracy"] == worst > 0.9
    assert history.errors[0].tracker_compression > history.errors[-2].tracker_compression > 0

    first = (report := history.path / "report.html").read_text()
    report.unlink()
    command(*MANUAL.arguments("beer report"))
    assert report.read_text() == first

    exec(MANUAL.sample("python"))
    assert capsys.readouterr().out.split()[-1] == str(summary.metrics["accuracy"])

    (tmp_path / "runs" / "comparison.json").write_text(MANUAL.sample("json"))
    command("report", "runs")
    assert "on a torus" in (tmp_path / "runs" / "report.html").read_text()


def test_each_algorithm_is_tuned_on_its_own_values(tmp_path):
    tune = ["training.lr=0.001,0.3,1e9", "choco:training.lr=0.0001,0.1"]
    outcome = compared(tmp_path, "beer,choco", tune=tune)
    assert [result.best.tuned for result in outcome.results] == [{"lr": "0.3"}, {"lr": "0.1"}]
    assert [note for note in outcome.notes if "tried" in note] == [
        "beer: lr=0.3 had the highest accuracy of 3 tried, of which 1 diverged.",
        "choco: lr=0.1 had the highest accuracy of 2 tried. Try a higher lr too.",
    ]
    drawn = json.loads((tmp_path / "comparison.json").read_text())["runs"]
    assert drawn["beer"] == ["runs/002-beer-lr-0.3"]


def test_tuning_follows_the_goal_and_asks_when_it_cannot_guess(tmp_path):
    options = {"overrides": [f"task.use={QUADRATIC}"], "tune": ["training.lr=0,0.3"]}
    for text, lr in (("min:norm", "0"), ("MAX:norm", "0.3"), ("min:training-loss", "0.3")):
        outcome = compared(
            tmp_path / text.replace(":", ""), "beer", goal=Goal.parse(text), **options
        )
        assert outcome.results[0].best.tuned == {"lr": lr}
    with pytest.raises(ConfigError, match="--best min:luck"):
        compared(tmp_path / "unsure", "beer", [f"task.use={use('Restless')}"], tune=options["tune"])
    with pytest.raises(ConfigError, match="Did you mean 'norm'"):
        compared(tmp_path / "wrong", "beer", goal=Goal.parse("min:nrom"), **options)


def test_a_task_without_metrics_is_tuned_by_its_training_loss(tmp_path):
    task = [f"task.use={use('LeastSquares')}", "fleet.nodes=1"]
    task.append("task.options={A=[[[1.0]]], b=[[1.0]], x0=[0.0]}")
    outcome = compared(tmp_path, "beer", task, tune=["training.lr=0.001,0.5"])
    assert outcome.results[0].best.tuned == {"lr": "0.5"}


def test_any_setting_can_be_varied(tmp_path):
    vary = ["fleet.topology=star,[[0,1],[1,2],[2,3]]", "beer:training.compressor=sign,topk:5%"]
    outcome = compared(tmp_path, "beer,dsgd", vary=vary)
    assert [result.label for result in outcome.results] == [
        "beer, topology=star, compressor=sign",
        "beer, topology=star, compressor=topk:5%",
        "beer, topology=[[0,1],[1,2],[2,3]], compressor=sign",
        "beer, topology=[[0,1],[1,2],[2,3]], compressor=topk:5%",
        "dsgd, topology=star",
        "dsgd, topology=[[0,1],[1,2],[2,3]]",
    ]
    start = History.load(tmp_path / outcome.results[3].best.folders[0]).start
    assert (start.settings["compressor"], start.graph.degrees) == ("topk:5%", (1, 2))


@pytest.mark.parametrize(("topology", "graph"), [("auto", "regular:4"), ("ring", "ring")])
def test_the_mesh_stands_beside_algorithms_on_a_graph(tmp_path, topology, graph):
    file, out = tmp_path / "fleet.toml", tmp_path / "out"
    file.write_text(f'[fleet]\ntopology = "{topology}"\n[training]\nrounds = 3\n')
    command("compare", file, "--algorithms", "all", "--out", out)
    starts = [History.load(path).start for path in out.glob("runs/*")]
    graphs = {start.settings["algorithm"]: start.settings["topology"] for start in starts}
    assert graphs.keys() == ALGORITHMS.keys()
    assert (graphs["beer-mesh"], graphs["beer"], graphs["fedavg"]) == ("complete", graph, "server")
    page = (out / "report.html").read_text()
    assert "The mesh" in page and f"Graph: {graph}" in page


def test_a_varied_graph_chooses_its_algorithm_and_leaves_the_mesh_alone(tmp_path):
    vary = "fleet.topology=ring,complete"
    shown = command("compare", "--vary", vary, "--set", "training.rounds=3", "--out", tmp_path)
    assert "beer, topology=ring" in shown and "beer-mesh, topology=complete" in shown
    lines = Study(None, "beer-mesh,dsgd", vary=[vary]).lines
    assert [line.label.partition(",")[0] for line in lines] == ["beer-mesh", "dsgd", "dsgd"]


def test_a_line_whose_nodes_disagreed_gets_a_note(tmp_path):
    outcome = compared(tmp_path, "beer-mesh,dsgd", ["dsgd:training.gamma=0.001"])
    assert outcome.notes[-1].startswith("dsgd: The nodes disagreed")
    assert not any(note.startswith("beer-mesh") for note in outcome.notes)


def test_an_interrupted_comparison_keeps_its_finished_lines(tmp_path):
    class Impatient(Observer):
        def printed(self, who, line):
            if who == "2/2":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compared(tmp_path, "beer,choco", observer=Impatient())
    assert list(json.loads((tmp_path / "comparison.json").read_text())["runs"]) == ["beer"]


def test_a_broken_task_stops_it_and_leaves_nothing(tmp_path):
    with pytest.raises(TaskError, match="size"):
        compared(tmp_path / "out", "beer,choco", [f"task.use={use('Wide')}"])
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("algorithms", "options", "words"),
    [
        ("beer,chocco", {}, "Did you mean 'choco'"),
        (",", {}, "Choose from"),
        ("beer", {"vary": ["fleet.topology=ring,stra"]}, "Did you mean 'star'"),
        ("beer", {"vary": ["fleet.topology"]}, "KEY=A,B"),
        ("beer", {"tune": ["lr=0.1,0.2"]}, "training.lr"),
        ("beer", {"vary": ["training.algorithm=gt,dsgd"]}, "--algorithms"),
        ("beer", {"tune": ["training.seed=1,2"]}, "--seeds"),
        ("beer", {"vary": ["training.lr=1,2"], "tune": ["Training.LR=1,2"]}, "both"),
        ("beer", {"overrides": ["choco:training.lr=1"]}, "not among --algorithms"),
        ("all", {"repeats": 101}, f"{101 * len(ALGORITHMS):,} runs are over the limit"),
    ],
)
def test_mistakes_are_named_before_anything_runs(algorithms, options, words):
    with pytest.raises(ConfigError, match=words):
        Study(None, algorithms, **options)
