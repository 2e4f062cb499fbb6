"""Running a study: one task under many settings, each at its best, in one process."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
from pydantic import BaseModel

from beer_flwr.core.metrics import ranking_metric, worst_end
from beer_flwr.errors import ConfigError, DivergedError, suggestion
from beer_flwr.fleet.storage import write_json
from beer_flwr.report.history import History
from beer_flwr.report.page import write_comparison
from beer_flwr.report.rows import Metrics, Number
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.engines import choose_engine, run_engine
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.study import Candidate, Study, pairs

RESULTS_FILE = "results.json"
TRAINING_LOSS = "training-loss"


class TrialResult(BaseModel):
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


class LineResult(BaseModel):
    label: str
    best: TrialResult
    trials: list[TrialResult]


class StudyResult(BaseModel):
    """The content of results.json."""

    format: Literal[1] = 1
    results: list[LineResult] = []
    notes: list[str] = []


@dataclass(frozen=True)
class Goal:
    """The metric that tuning maximizes or minimizes."""

    metric: str = TRAINING_LOSS
    highest: bool = False

    @classmethod
    def parse(cls, text: str) -> "Goal":
        direction, _, metric = (part.strip() for part in text.partition(":"))
        if direction.lower() not in ("min", "max") or not metric:
            raise ConfigError(f"--best takes min:METRIC or max:METRIC, not {text!r}.")
        return cls(metric, direction.lower() == "max")

    @classmethod
    def usual(cls, metrics: Metrics) -> "Goal":
        """The default for a task with these metrics."""
        if metric := ranking_metric(metrics):
            return cls(metric, highest=worst_end(metric) == "lowest")
        if metrics:  # The nodes' training loss would reward them for drifting apart.
            raise ConfigError(
                f"say what tuning should seek, as in --best min:{next(iter(metrics))}. "
                f"The task's metrics are {', '.join(metrics)}."
            )
        return cls()

    def score(self, trial: TrialResult) -> tuple[bool, float]:
        """A sort key, where higher is better. Of two trials that diverged, the later one wins."""
        if trial.diverged_in_round is not None:
            return False, trial.diverged_in_round
        known = {TRAINING_LOSS: trial.training_loss, **trial.metrics}
        if self.metric not in known:
            raise ConfigError(
                f"--best: the task has no metric {self.metric!r}. {suggestion(self.metric, known)}"
            )
        if (value := known[self.metric]) is None or math.isnan(value):
            return True, -math.inf
        return True, value if self.highest else -value


def run_study(
    study: Study, folder: RunFolder, observer: Observer, *, goal: Goal | None = None
) -> StudyResult:
    """Runs the study, with each run under `runs/`. However it ends, finished lines get a report."""
    outcome, numbers, runs = StudyResult(), count(1), folder.path / "runs"

    def runs_of(line: str, candidate: Candidate) -> Iterator[History]:
        for fleet in study.fleets(candidate):
            seed = {"seed": str(fleet.training.seed)} if study.repeats > 1 else {}
            label, number = ", ".join([line, *pairs(candidate.tuned | seed)]), next(numbers)
            observer.printed(f"{number}/{study.size}", label)
            name = f"{number:03}-{re.sub(r'[^A-Za-z0-9.]+', '-', label)[:80].strip('-.')}"
            # A run that fails before it has begun leaves neither of the two folders.
            with RunFolder(runs), RunFolder.create(runs / name) as own, suppress(DivergedError):
                run_engine(choose_engine(fleet, study.engine, "vector"), fleet, own, observer)
            yield History.load(own.path)

    try:
        for line in study.lines:
            trials, is_tuned = [], len(line.candidates) > 1
            for candidate in line.candidates:
                histories = [*runs_of(line.label, candidate)]
                trials.append(_trial(candidate, histories, folder.path))
                if is_tuned and trials[-1].diverged_in_round is None:
                    goal = goal or Goal.usual(trials[-1].metrics)
                    goal.score(trials[-1])  # A wrong name stops it at the first run.
            best = max(trials, key=(goal or Goal()).score) if is_tuned else trials[0]
            label = _naming_what_ran(line.label, histories[0])
            outcome.results.append(LineResult(label=label, best=best, trials=trials))
            if goal and is_tuned and best.diverged_in_round is None:
                outcome.notes.append(_tuning_note(outcome.results[-1], goal))
            outcome.notes += [f"{line.label}: {warning}" for warning in best.warnings]
    finally:
        if folders := {result.label: result.best.folders for result in outcome.results}:
            write_json(folder.path / RESULTS_FILE, outcome)
            write_comparison(folder.path, folders, outcome.notes)
    return outcome


def _naming_what_ran(label: str, history: History) -> str:
    """The label with the algorithm that really ran, which a Flower app may have decided."""
    settings = history.start.settings | (history.summary.settings if history.summary else {})
    name = settings["algorithm"]
    if name == "fedavg" and "strategy" in settings:
        name = f"{settings['strategy']} (the app's own)"
    return ", ".join([name, *label.split(", ")[1:]])


def _trial(candidate: Candidate, histories: Sequence[History], root: Path) -> TrialResult:
    """Averages a candidate's runs over its seeds."""
    folders = [history.path.relative_to(root).as_posix() for history in histories]
    if ends := [history.round + 1 for history in histories if history.outcome == "diverged"]:
        return TrialResult(tuned=candidate.tuned, folders=folders, diverged_in_round=min(ends))
    finals = [history.evaluations[-1].mean for history in histories]
    keys = [key for key in finals[0] if all(key in final for final in finals)]
    values = {key: np.array([final[key] for final in finals]) for key in keys}
    losses = [
        step.loss
        for history in histories
        for step in history.steps
        if step.loss is not None and step.round > 0.9 * history.start.rounds
    ]
    verdicts = [h.summary.verdict for h in histories if h.summary and h.summary.verdict]
    with np.errstate(over="ignore", invalid="ignore"):
        return TrialResult(
            tuned=candidate.tuned,
            folders=folders,
            warnings=next((verdict.warnings for verdict in verdicts if verdict.warnings), []),
            metrics={key: each.mean() for key, each in values.items()},
            spread={key: each.std(ddof=1) for key, each in values.items() if each.size > 1},
            training_loss=fmean(losses) if losses else None,
            bytes_sent=fmean(history.steps[-1].bytes_sent for history in histories),
            bytes_received=fmean(history.steps[-1].bytes_received for history in histories),
        )


def _tuning_note(result: LineResult, goal: Goal) -> str:
    """Says which values won, and whether the best lr lies at an end of those tried."""
    best = result.best
    lost = sum(trial.diverged_in_round is not None for trial in result.trials)
    note = (
        f"{result.label}: {', '.join(pairs(best.tuned))} had the "
        f"{'highest' if goal.highest else 'lowest'} {goal.metric} of {len(result.trials)} tried"
        + (f", of which {lost} diverged." if lost else ".")
    )
    with suppress(KeyError, ValueError):  # The lr was not tuned, or "auto" is among its values.
        tried = sorted(float(trial.tuned["lr"]) for trial in result.trials)
        if tried[0] < tried[-1] and float(best.tuned["lr"]) in (tried[0], tried[-1]):
            note += f" Try a {'lower' if float(best.tuned['lr']) == tried[0] else 'higher'} lr too."
    return note
