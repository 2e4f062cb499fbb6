"""A study: the runs that `beer compare` makes. Every one is checked before the first begins."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from beer_flwr.core.step.settings import ALGORITHMS, MESH
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.config import Fleet, key_parts, load_fleet
from beer_flwr.simulate.flower_app import runs_on_a_grid

MAX_RUNS = 1000

_Choices = dict[str, list[str]]  # each key's values, as they were typed


@dataclass(frozen=True)
class Candidate:
    """One combination of the tuned values. `overrides` are all of its settings."""

    overrides: list[str]
    tuned: dict[str, str]
    first_seed: int


@dataclass(frozen=True)
class StudyLine:
    """A row of the table and a line in each chart, which shows the best of its candidates."""

    label: str
    candidates: list[Candidate]


class Study:
    """The lines of a comparison, from the options of `beer compare` as they were typed.

    Every combination of an algorithm and varied values is a line, and every combination of the
    tuned values one of its candidates. `ALGORITHM:` before an option limits it to that algorithm.
    """

    def __init__(
        self,
        path: Path | None,
        algorithms: str | None,
        *,
        overrides: Sequence[str] = (),
        vary: Sequence[str] = (),
        tune: Sequence[str] = (),
        repeats: int = 1,
        engine: str | None = None,
    ) -> None:
        self._path, self.repeats, self.engine = path, repeats, engine
        options = [*overrides, *vary, *tune]
        if algorithms is None:
            algorithms = _usual_algorithms(load_fleet(path, _holding_for("", overrides)), options)
        names = _algorithms(algorithms)
        for option in options:
            if (scope := _scope(option)[0]) and scope not in names:
                raise ConfigError(f"{option!r} is for {scope}, which is not among --algorithms.")
        plans = {
            name: (_choices("--vary", vary, name), _choices("--tune", tune, name)) for name in names
        }
        for choices in plans.get(MESH, ()):
            choices.pop("fleet.topology", None)
        self.size = repeats * sum(
            math.prod(map(len, [*varied.values(), *tuned.values()]))
            for varied, tuned in plans.values()
        )
        if self.size > MAX_RUNS:
            raise ConfigError(f"{self.size:,} runs are over the limit of {MAX_RUNS:,}. Try fewer.")
        self.lines = [
            line
            for name, (varied, tuned) in plans.items()
            for line in self._lines(name, _holding_for(name, overrides), varied, tuned)
        ]

    def fleets(self, candidate: Candidate) -> Iterator[Fleet]:
        """The candidate's fleet with each of its seeds."""
        for seed in range(candidate.first_seed, candidate.first_seed + self.repeats):
            yield load_fleet(self._path, [*candidate.overrides, f"training.seed={seed}"])

    def _lines(
        self, algorithm: str, overrides: list[str], varied: _Choices, tuned: _Choices
    ) -> Iterator[StudyLine]:
        if both := varied.keys() & tuned.keys():
            raise ConfigError(f"{min(both)} is both varied and tuned. Choose one.")
        for own in _combinations(varied):
            candidates = []
            for tried in _combinations(tuned):
                chosen = {**own, **tried, "training.algorithm": algorithm}
                if algorithm == MESH:  # a graph that is named is meant for the others
                    chosen["fleet.topology"] = "auto"
                settings = [*overrides, *pairs(chosen)]
                fleet = load_fleet(self._path, settings)
                runs_on_a_grid(fleet, self.engine)  # It refuses what the grid engine cannot run.
                candidates.append(Candidate(settings, _shortened(tried), fleet.training.seed))
            name = fleet.training.algorithm or algorithm
            yield StudyLine(", ".join([name, *pairs(_shortened(own))]), candidates)


def pairs(values: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def _usual_algorithms(fleet: Fleet, options: list[str]) -> str:
    """The fleet file's algorithm, after a Flower app's own strategy."""
    # With "auto", each line gets the algorithm that suits its own graph.
    follows = "algorithm" in fleet.automatic and _holding_for("", options) == options
    ours = "auto" if follows else fleet.training.algorithm or ""
    return f"fedavg,{ours}" if fleet.task.kind == "flower" else ours


def _algorithms(text: str) -> list[str]:
    names = [*ALGORITHMS] if text.strip().lower() == "all" else _values(text.lower()) or [""]
    for name in names:
        if name not in (*ALGORITHMS, "auto"):
            raise ConfigError(
                f"--algorithms: {name!r} is not known. {suggestion(name, ALGORITHMS)}"
            )
    return names


def _scope(option: str) -> tuple[str | None, str]:
    """The algorithm that an option is limited to, if any, and the rest of it."""
    match = re.fullmatch(r"([^.=:]+):(.*)", option, re.DOTALL)
    return (match[1].strip().lower(), match[2]) if match else (None, option)


def _holding_for(algorithm: str, options: Sequence[str]) -> list[str]:
    """The options that hold for an algorithm. Its own come last, so that they win."""
    scoped = [_scope(option) for option in options]
    return [rest for wanted in (None, algorithm) for scope, rest in scoped if scope == wanted]


def _choices(flag: str, options: Sequence[str], algorithm: str) -> _Choices:
    choices = {}
    for option in _holding_for(algorithm, options):
        typed, _, text = option.partition("=")
        key = ".".join(parts := key_parts(typed))
        if not all(parts) or not _values(text):
            raise ConfigError(
                f"{flag} takes KEY=A,B,..., as in training.lr=0.03,0.1, not {option!r}."
            )
        if key == "training.algorithm":
            raise ConfigError(f"{flag} {key}: name them with --algorithms.")
        if key == "training.seed" and flag == "--tune":
            raise ConfigError("--tune training.seed would pick the luckiest run. Use --seeds.")
        choices[key] = _values(text)
    return choices


def _values(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes, so that a value may be an edge list."""
    values, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [*dict.fromkeys(value.strip() for value in values if value.strip())]


def _combinations(choices: _Choices) -> Iterator[dict[str, str]]:
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def _shortened(values: dict[str, str]) -> dict[str, str]:
    """Keys without their section, unless two would then be one."""
    short = {key.rpartition(".")[2]: value for key, value in values.items()}
    return short if len(short) == len(values) else values
