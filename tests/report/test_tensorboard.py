import math
import sys

import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from beer_flwr.errors import ConfigError
from beer_flwr.report import tensorboard
from beer_flwr.report.history import History
from beer_flwr.report.metrics_log import MetricsLog
from beer_flwr.report.page import write_comparison
from beer_flwr.report.rows import Start
from beer_flwr.report.run_folder import RunFolder
from tests.support.manual import Page, follow
from tests.support.processes import ROOT, beer, summary


def read(logs):
    """As TensorBoard does: each run's curves by their tags."""
    events = EventMultiplexer().AddRunsFromDirectory(str(logs)).Reload()
    return {
        run: {tag: [(e.step, e.value) for e in events.Scalars(run, tag)] for tag in tags["scalars"]}
        for run, tags in events.Runs().items()
    }


def test_the_events_hold_the_runs_curves_once(record, tmp_path):
    path = record(metrics=lambda r: [{"acc": r / 32, "odd": math.nan}, {"acc": 0.0}], run="../x")
    logs = tmp_path / "logs"
    tensorboard.export(path, logs)
    (foreign := logs / "run-.._x" / "events.out.tfevents.1.other").touch()
    tensorboard.export(path, logs)
    [curves] = read(logs).values()
    assert foreign.exists()
    assert curves["training/loss"] == [(r, pytest.approx(1 / r)) for r in range(1, 21)]
    assert curves["evaluation/acc"] == [(r, r / 32) for r in range(1, 21)]
    assert curves["lowest_node/acc"][-1] == (20, 0) and math.isnan(curves["evaluation/odd"][0][1])
    ends = [curves[f"bytes/{way}"][-1][1] for way in ("sent", "received", "fedavg")]
    assert ends == [1000, 2000, 8000]


def test_a_comparison_gives_a_run_for_each_folder(record, tmp_path):
    write_comparison(
        tmp_path, {"a": [record("a0").name, record("a1").name], "b": [record("b").name]}
    )
    tensorboard.export(tmp_path, tmp_path / "logs")
    assert sorted(read(tmp_path / "logs")) == ["a0", "a1", "b"]
    with pytest.raises(ConfigError, match=r"holds no metrics\.jsonl"):
        tensorboard.export(tmp_path / "logs", tmp_path / "other")


def test_folders_of_the_first_release_are_exported(tmp_path):
    for name in ("run", "comparison", "out/node-0"):
        tensorboard.export(ROOT / "tests/fixtures/0.1.0" / name, tmp_path)
    assert [bool(curves["training/loss"]) for curves in read(tmp_path).values()] == [True] * 3


def test_following_a_device_that_takes_rounds_again(tmp_path, monkeypatch):
    folder, logs, seen = RunFolder(tmp_path / "out"), tmp_path / "logs", []

    def take(log, rounds, loss):
        for round_ in rounds:
            log.step(round_, loss, round_, round_)
        log.add()
        return log

    def device():
        sizes = {
            "engine": "client",
            "nodes": 1,
            "rounds": 5,
            "consensus_rounds": 0,
            "parameters": 1,
        }
        folder.path.mkdir()
        (folder.path / "metrics.jsonl").write_text('{"kind":"sta')
        yield
        folder.drop_torn_row()
        yield (log := take(MetricsLog(folder, Start(**sizes)), [1, 2], 9))
        yield take(log, [3], 8)
        yield take(MetricsLog(folder, Start(round=2, **sizes)), [3, 4, 5], 7).end()

    def between_polls(_):
        seen.append(read(logs).get("out", {}).get("training/loss"))
        next(life)

    life = device()
    monkeypatch.setattr(tensorboard, "sleep", between_polls)
    tensorboard.follow(folder.path, logs, print)
    assert seen == [None, None, [(1, 9), (2, 9)], [(1, 9), (2, 9), (3, 8)]]
    assert read(logs)["out"]["training/loss"] == [(1, 9), (2, 9), (3, 7), (4, 7), (5, 7)]


def test_following_does_not_wait_at_a_file_or_above_a_run(record, tmp_path):
    for wrong in (record() / "metrics.jsonl", tmp_path):
        with pytest.raises(ConfigError, match="Did you mean"):
            tensorboard.follow(wrong, tmp_path / "logs", print)


def test_following_a_comparison_to_its_end(record, tmp_path, monkeypatch):
    runs = []

    def between_polls(_):
        runs.append(f"runs/{len(runs)}")
        record(runs[-1])
        if runs[1:]:
            write_comparison(tmp_path, {"a": runs})

    monkeypatch.setattr(tensorboard, "sleep", between_polls)
    tensorboard.follow(tmp_path, tmp_path / "logs", print)
    assert [len(each["training/loss"]) for each in read(tmp_path / "logs").values()] == [20, 20]


def test_the_manuals_commands_follow_a_simulation(deployment, tmp_path):
    follow(deployment, Page("docs/monitoring.md").sample("sh", "--follow"), tmp_path)
    run = summary(folder := tmp_path / "runs/first")
    curves = read(tmp_path / "logs")[f"first-{run['run']}"]
    assert curves["evaluation/accuracy"][-1] == (100, pytest.approx(run["metrics"]["accuracy"]))
    assert len(curves["training/loss"]) == len(History.load(folder).steps) == 100
    assert "Add --tensorboard" in beer("report", folder, "--follow", status=2).stderr


def test_without_the_extra_it_says_what_to_install(deployment, record, tmp_path):
    code = "import sys; sys.modules['tensorboard'] = None; import beer_flwr.__main__"
    command = [sys.executable, "-c", code, "report", record(), "--tensorboard", tmp_path / "logs"]
    assert "pip install 'beer-flwr[tensorboard]'" in deployment.start("report", command).ends(2)
