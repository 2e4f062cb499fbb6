"""Which runs a comparison consists of. Every one is checked before the first begins."""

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
    """One of the settings that a line is tuned over."""

    overrides: list[str]
    tuned: dict[str, str]
    first_seed: int


@dataclass(frozen=True)
class Line:
    """A row of the table, and a line in each chart."""

    label: str
    candidates: list[Candidate]


class Study:
    """Each of `overrides`, `vary` and `tune` may begin with `ALGORITHM:`, to hold for that alone.

    `algorithms` and the values of `vary` and `tune` are lists with commas. Every combination of
    an algorithm and varied values is a line, at the best combination of the tuned ones.
    """

    def __init__(
        self,
        path: Path | None,
        algorithms: str,
        *,
        overrides: Sequence[str] = (),
        vary: Sequence[str] = (),
        tune: Sequence[str] = (),
        repeats: int = 1,
        engine: str | None = None,
    ) -> None:
        self._path, self.repeats, self.engine = path, repeats, engine
        names = _algorithms(algorithms)
        for option in (*overrides, *vary, *tune):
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

    def seeds(self, candidate: Candidate) -> range:
        return range(candidate.first_seed, candidate.first_seed + self.repeats)

    def fleet(self, candidate: Candidate, seed: int) -> Fleet:
        return load_fleet(self._path, [*candidate.overrides, f"training.seed={seed}"])

    def _lines(
        self, algorithm: str, overrides: list[str], varied: _Choices, tuned: _Choices
    ) -> Iterator[Line]:
        if both := varied.keys() & tuned.keys():
            raise ConfigError(f"{min(both)} is both varied and tuned. Choose one.")
        for own in _combinations(varied):
            candidates = []
            for tried in _combinations(tuned):
                chosen = {**own, **tried, "training.algorithm": algorithm}
                if algorithm == MESH:  # a graph that is named is meant for the others
                    chosen["fleet.topology"] = "auto"
                settings = [*overrides, *(f"{key}={value}" for key, value in chosen.items())]
                fleet = load_fleet(self._path, settings)
                runs_on_a_grid(fleet, self.engine)
                training = fleet.training
                candidates.append(Candidate(settings, _shortened(tried), training.seed))
            pairs = (f"{key}={value}" for key, value in _shortened(own).items())
            yield Line(", ".join([training.algorithm or algorithm, *pairs]), candidates)


def for_all(options: Sequence[str]) -> list[str]:
    """Those that name no algorithm."""
    return _holding_for("", options)


def _algorithms(text: str) -> list[str]:
    names = [*ALGORITHMS] if text.strip().lower() == "all" else _values(text.lower()) or [""]
    for name in names:
        if name not in (*ALGORITHMS, "auto"):
            raise ConfigError(
                f"--algorithms: {name!r} is not known. {suggestion(name, ALGORITHMS)}"
            )
    return names


def _scope(option: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([^.=:]+):(.*)", option, re.DOTALL)
    return (match[1].strip().lower(), match[2]) if match else (None, option)


def _holding_for(algorithm: str, options: Sequence[str]) -> list[str]:
    """An algorithm's own come last, so that they win."""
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
