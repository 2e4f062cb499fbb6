"""The suite's data: cases, the rules that they name, and golden vectors."""

import json
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from beer_flwr.errors import ConfigError, suggestion

Suite = Literal["client", "relay"]

_DATA = files("beer_flwr.conformance")


class Case(BaseModel):
    """docs/conformance.md explains the keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    rules: list[str]
    features: list[str] = []
    steps: str
    manifest: dict[str, JsonValue] = {}
    options: dict[str, JsonValue] = {}
    relays: int = 1
    # For a client
    recipe: dict[str, JsonValue] = {}
    defaults: dict[str, Any] | None = None
    # For a relay
    subject: str = "relay-0"
    edges: list[tuple[str, str, float]] = [("a", "b", 0.25), ("b", "c", 0.2)]
    plan: dict[str, JsonValue] = {}
    unset: list[str] = []

    @property
    def lines(self) -> list[str]:
        lines = (line.partition("#")[0].strip() for line in self.steps.splitlines())
        return [line for line in lines if line]


@cache
def cases(suite: Suite) -> list[Case]:
    document = tomllib.loads((_DATA / "cases" / f"{suite}.toml").read_text("utf-8"))
    return [Case(name=name, **keys) for name, keys in document.items()]


@cache
def rules() -> dict[str, str]:
    """The text of each rule, by its number."""
    texts: dict[str, str] = json.loads((_DATA / "cases" / "rules.json").read_bytes())
    return texts


@cache
def vectors(name: str) -> Any:
    return json.loads((_DATA / "vectors" / f"{name}.json").read_bytes())


def features(suite: Suite) -> list[str]:
    return sorted({feature for case in cases(suite) for feature in case.features})


def declared(suite: Suite, words: str) -> set[str]:
    """The features in `words`: "all", "none", or a list with commas."""
    known = features(suite)
    names = set(words.lower().replace(",", " ").split())
    for name in names - {*known, "all", "none"}:
        raise ConfigError(f"a {suite} has no feature {name!r}. {suggestion(name, known)}")
    return set(known) if "all" in names else names - {"none"}


def select(suite: Suite, patterns: Sequence[str]) -> list[Case]:
    """The cases whose name, or one of whose rules, matches a pattern. Without patterns, all."""

    def matches(case: Case, pattern: str) -> bool:
        return any(fnmatchcase(word.lower(), pattern.lower()) for word in (case.name, *case.rules))

    every = cases(suite)
    for pattern in patterns:
        if not any(matches(case, pattern) for case in every):
            raise ConfigError(f"no {suite} case matches {pattern!r}. --list shows them all.")
    return [case for case in every if any(matches(case, p) for p in patterns or ["*"])]
