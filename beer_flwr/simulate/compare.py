"""Running one task under many settings, each at its best, in one process."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
from pydantic import BaseModel

from beer_flwr.errors import ConfigError, DivergedError, suggestion
from beer_flwr.fleet.storage import write_json
from beer_flwr.report.history import History
from beer_flwr.report.metrics import ranking_metric, worst_end
from beer_flwr.report.page import write_comparison
from beer_flwr.report.rows import Metrics, Number
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.flower_app import rehearse, runs_on_a_grid
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.study import Candidate, Study
from beer_flwr.simulate.vector.engine import run_with_vectors

RESULTS_FILE = "results.json"
TRAINING_LOSS = "training-loss"


class Trial(BaseModel):
    """One candidate's runs. The figures are means over its seeds, and absent if any diverged."""

    tuned: dict[str, str]
    folders: list[str]
    diverged_in_round: int | None = None
    metrics: Metrics = {}
    spread: Metrics = {}  # the standard deviation over the seeds, if there are several
    training_loss: Number | None = None  # over the last tenth of the rounds
    bytes_sent: float | None = None
    bytes_received: float | None = None
    warnings: list[str] = []  # of the first seed whose verdict has any


class Result(BaseModel):
    label: str
    best: Trial
    trials: list[Trial]


class Results(BaseModel):
    format: Literal[1] = 1
    results: list[Result] = []
    notes: list[str] = []


class StudyObserver(Observer):
    def run_began(self, number: int, total: int, label: str) -> None:
        """The rounds that follow are this run's."""


@dataclass(frozen=True)
class Goal:
    """What tuning seeks."""

    metric: str
    highest: bool

    @classmethod
    def parse(cls, text: str) -> "Goal":
        direction, _, metric = (part.strip() for part in text.partition(":"))
        if direction.lower() not in ("min", "max") or not metric:
            raise ConfigError(f"--best takes min:METRIC or max:METRIC, not {text!r}.")
        return cls(metric, direction.lower() == "max")

    @classmethod
    def usual(cls, metrics: Metrics) -> "Goal":
        if metric := ranking_metric(metrics):
            return cls(metric, highest=worst_end(metric) == "lowest")
        if metrics:  # the nodes' training loss would reward them for drifting apart
            raise ConfigError(
                f"say what tuning should seek, as in --best min:{next(iter(metrics))}. "
                f"The task's metrics are {', '.join(metrics)}."
            )
        return cls(TRAINING_LOSS, highest=False)

    def score(self, trial: Trial) -> tuple[bool, float]:
        """More is better. Of two that diverged, the later one is."""
        if trial.diverged_in_round is not None:
            return False, trial.diverged_in_round
        known = {TRAINING_LOSS: trial.training_loss, **trial.metrics}
        if self.metric not in known:
            raise ConfigError(
                f"--best: the task has no metric {self.metric!r}. {suggestion(self.metric, known)}"
            )
        value = known[self.metric]
        if value is None or math.isnan(value):
            return True, -math.inf
        return True, value if self.highest else -value


def run_study(
    study: Study,
    folder: RunFolder,
    observer: StudyObserver,
    *,
    goal: Goal | None = None,
    evaluations: int = 40,
) -> Results:
    """Writes each run under `runs/`. However it ends, the finished lines get their report."""
    outcome, begun = Results(), 0
    try:
        for line in study.lines:
            trials = []
            for candidate in line.candidates:
                histories = []
                for seed in study.seeds(candidate):
                    begun += 1
                    label = ", ".join([line.label, *_pairs(candidate.tuned)])
                    label += f", seed={seed}" if study.repeats > 1 else ""
                    observer.run_began(begun, study.size, label)
                    name = f"{begun:03}-{re.sub(r'[^A-Za-z0-9.]+', '-', label)[:80].strip('-.')}"
                    own = RunFolder.create(folder.path / "runs" / name)
                    histories.append(_run(study, candidate, seed, own, observer, evaluations))
                trials.append(_trial(candidate, histories, folder.path))
                if len(line.candidates) > 1 and trials[-1].diverged_in_round is None:
                    goal = goal or Goal.usual(trials[-1].metrics)
                    goal.score(trials[-1])  # a wrong name stops it at the first run
            ranking = goal if goal and trials[1:] else Goal(TRAINING_LOSS, highest=False)
            label = _naming_what_ran(line.label, histories[0])
            result = Result(label=label, best=max(trials, key=ranking.score), trials=trials)
            outcome.results.append(result)
            if trials[1:] and result.best.diverged_in_round is None:
                outcome.notes.append(_note(result, ranking))
            outcome.notes += [f"{line.label}: {warning}" for warning in result.best.warnings]
    finally:
        _write(outcome, folder)
    return outcome


def _run(
    study: Study,
    candidate: Candidate,
    seed: int,
    folder: RunFolder,
    observer: StudyObserver,
    evaluations: int,
) -> History:
    try:
        if runs_on_a_grid(fleet := study.fleet(candidate, seed), study.engine):
            from beer_flwr.simulate.grid.engine import run_on_a_grid  # it imports Flower

            run_on_a_grid(fleet, folder, observer)
        else:
            run = partial(
                run_with_vectors, folder=folder, observer=observer, evaluations=evaluations
            )
            rehearse(fleet, folder, run)
    except DivergedError:
        pass  # its metrics say so
    finally:
        folder.discard_if_empty()
    return History.load(folder.path)


def _naming_what_ran(label: str, history: History) -> str:
    """A Flower app decides what `fedavg` is, and may need the mesh where "auto" is a graph."""
    settings = history.start.settings | (history.summary.settings if history.summary else {})
    name = settings["algorithm"]
    if name == "fedavg" and "strategy" in settings:
        name = f"{settings['strategy']} (the app's own)"
    return ", ".join([name, *label.split(", ")[1:]])


def _trial(candidate: Candidate, histories: Sequence[History], root: Path) -> Trial:
    folders = [history.path.relative_to(root).as_posix() for history in histories]
    if ends := [history.round + 1 for history in histories if history.outcome == "diverged"]:
        return Trial(tuned=candidate.tuned, folders=folders, diverged_in_round=min(ends))
    finals = [history.evaluations[-1].mean for history in histories]
    keys = [key for key in finals[0] if all(key in final for final in finals)]
    values = {key: np.array([final[key] for final in finals]) for key in keys}
    with np.errstate(over="ignore", invalid="ignore"):
        metrics = {key: float(each.mean()) for key, each in values.items()}
        spread = {key: float(each.std(ddof=1)) for key, each in values.items() if each.size > 1}
    losses = [
        step.loss
        for history in histories
        for step in history.steps
        if step.loss is not None and step.round > 0.9 * history.start.rounds
    ]
    verdicts = [h.summary.verdict for h in histories if h.summary and h.summary.verdict]
    return Trial(
        tuned=candidate.tuned,
        folders=folders,
        warnings=next((verdict.warnings for verdict in verdicts if verdict.warnings), []),
        metrics=metrics,
        spread=spread,
        training_loss=fmean(losses) if losses else None,
        bytes_sent=fmean(history.steps[-1].bytes_sent for history in histories),
        bytes_received=fmean(history.steps[-1].bytes_received for history in histories),
    )


def _note(result: Result, goal: Goal) -> str:
    best = result.best
    lost = sum(trial.diverged_in_round is not None for trial in result.trials)
    note = (
        f"{result.label}: {', '.join(_pairs(best.tuned))} had the "
        f"{'highest' if goal.highest else 'lowest'} {goal.metric} of {len(result.trials)} tried"
        + (f", of which {lost} diverged." if lost else ".")
    )
    with suppress(KeyError, ValueError):  # lr was not tuned, or "auto" is among its values
        tried = sorted(float(trial.tuned["lr"]) for trial in result.trials)
        if tried[0] < tried[-1] and float(best.tuned["lr"]) in (tried[0], tried[-1]):
            note += f" Try a {'lower' if float(best.tuned['lr']) == tried[0] else 'higher'} lr too."
    return note


def _pairs(tuned: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in tuned.items()]


def _write(outcome: Results, folder: RunFolder) -> None:
    if outcome.results:
        write_json(folder.path / RESULTS_FILE, outcome)
        runs = {r.label: [folder.path / path for path in r.best.folders] for r in outcome.results}
        write_comparison(folder.path, runs, outcome.notes)
    else:
        RunFolder(folder.path / "runs").discard_if_empty()
