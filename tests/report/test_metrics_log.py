import json
import math
from dataclasses import replace
from itertools import pairwise

import pytest

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError, DivergedError, TaskError
from beer_flwr.report.device_log import DeviceLog
from beer_flwr.report.history import History
from beer_flwr.report.metrics_log import evaluation_rounds
from beer_flwr.report.page import write_report
from beer_flwr.report.rows import Evaluation, Start
from beer_flwr.report.run_folder import RunFolder


def test_a_long_run_stays_small_and_loses_no_loss(record):
    path = record(rounds=100_003, loss=float)
    steps = History.load(path).steps
    assert (path / "metrics.jsonl").stat().st_size < 150_000
    assert [step.round for step in steps[:63]] == [*range(1, 64)]
    assert (steps[-1].round, steps[-1].bytes_received) == (100_003, 10_000_300)
    for before, step in pairwise(steps):
        assert step.loss == (before.round + 1 + step.round) / 2


@pytest.mark.parametrize("rounds", [1, 2, 39, 600, 10**9])
def test_evaluations_are_few_and_end_each_phase(rounds):
    chosen = evaluation_rounds(rounds, rounds + 5)
    assert chosen[0] >= 1 and chosen[-2:] == [rounds, rounds + 5] and len(chosen) <= 40


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (DivergedError("boom"), "diverged"),
        (TaskError("boom"), "failed"),
        (KeyboardInterrupt(), "interrupted"),
    ],
)
def test_the_last_row_says_how_the_run_ended(record, error, outcome):
    end = History.load(record(error=error)).end
    assert (end.round, end.outcome, end.detail) == (7, outcome, str(error))


def test_numbers_that_are_not_finite_stay_valid_json(record):
    path = record(metrics=lambda _: [{"loss": math.inf}, {"loss": math.nan}])
    for line in (path / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert math.isnan(History.load(path).evaluations[0].mean["loss"])


def test_an_evaluation_keeps_the_range_over_the_nodes():
    row = Evaluation.of(1, {"a": 2}, [{"a": 1}, {"a": 5, "b": 3}, {}])
    assert (row.lowest, row.highest) == ({"a": 1, "b": 3}, {"a": 5, "b": 3})


def test_a_file_as_an_editor_saves_it_reads_the_same(record):
    file = record() / "metrics.jsonl"
    clean = History.load(file.parent)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().strip().replace(b"\n", b"\r\n"))
    assert History.load(file.parent) == clean


def test_a_killed_run_reads_up_to_its_torn_line(record):
    file = record() / "metrics.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    history = History.load(file.parent)
    assert (history.outcome, history.round) == ("unfinished", 20)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "line 1 of .* has format 2.*Upgrade"),
        ('"round":3,', '"round":"x",', "line 4 of .* is damaged"),
        ('"kind":"start"', '"kind":"end","outcome":"failed"', "does not begin with the start"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(record, old, new, message):
    file = record() / "metrics.jsonl"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=message):
        History.load(file.parent)


def live(folder, run, rounds, result=None):
    log = DeviceLog("pi")
    sizes = {"nodes": 1, "rounds": 9, "consensus_rounds": 0, "parameters": 1}
    start = Start(round=rounds[0] - 1, run=run, engine="client", settings={"node": "pi"}, **sizes)
    log.start(RunFolder(folder), start)
    for taken, round_ in enumerate(rounds, 1):
        log.step(round_, 1.0, 10 * taken, 20 * taken, ["a", "b" if round_ < 8 else "c"])
    if result is not None:
        log.end(result)


def test_a_device_keeps_one_record_across_restarts_and_power_cuts(tmp_path):
    live(tmp_path, "yesterday", range(1, 10), {"loss": 5})
    live(tmp_path, "today", [1, 2, 3], KeyboardInterrupt())
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind":"rou')
    live(tmp_path, "today", [5, 7, 8, 9], {"loss": 1})

    history = History.load(tmp_path)
    assert [step.round for step in history.steps] == [1, 2, 3, 5, 7, 8, 9]
    assert history.steps[-1].bytes_sent == 70
    assert [row.mean for row in history.evaluations] == [{"loss": 1}]
    assert [(fault.round, fault.what) for fault in history.faults] == [
        (3, "interrupted"),
        (4, "restarted"),
        (7, "rejoined"),
        (8, "relinked"),
    ]
    assert history.faults[-1].detail == "lost b; linked to c"


def test_a_device_that_cannot_write_its_metrics_goes_on(tmp_path, caplog):
    (tmp_path / "metrics.jsonl").mkdir()
    live(tmp_path, "today", [1, 2], {})
    assert caplog.text.count("records no more metrics") == 1


def test_a_device_records_changes_of_the_schedule_and_stays_small(tmp_path, read_page):
    first = Recipe(True, "sign", 10, 0.4, True, 0, 1, 1, False, 0, False)
    longer = first.rescheduled(replace(first, rounds=30_000, lr=0.1), 6, stop=False)
    stopped = longer.rescheduled(longer, 25_007, stop=True)

    def take(rounds, recipe_at):
        log, recipe = DeviceLog("pi"), recipe_at(rounds[0])
        sizes = {"nodes": 1, "rounds": recipe.rounds, "consensus_rounds": 0, "parameters": 1}
        start = Start(round=rounds[0] - 1, engine="client", settings=recipe.settings(), **sizes)
        log.start(RunFolder(tmp_path), start)
        for round_ in rounds:
            if recipe != recipe_at(round_):
                log.rescheduled(recipe, recipe := recipe_at(round_))
            log.step(round_, 1.0, round_, round_, [])
        log.end({})

    take(range(1, 25_001), lambda round_: first if round_ < 6 else longer)
    take(range(25_001, 25_008), lambda _: stopped)  # it was down when the admin said so
    history = History.load(tmp_path)
    changes = [(row.round, row.rounds, row.lr) for row in history.schedules]
    assert changes == [(0, 10, 0.4), (6, 30_000, 0.1), (25_000, 25_007, 0.1)]
    assert history.start.rounds == history.round == 25_007 and len(history.steps) < 1200
    text = read_page(write_report(tmp_path)).text
    assert "7 30,000 0.1 decay" in text and "closing" not in text
