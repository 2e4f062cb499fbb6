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

Profile = Literal["member", "graph", "aggregator", "relay"]

# The files that hold each profile's cases.
_FILES: dict[Profile, list[str]] = {
    "member": ["shared", "member"],
    "graph": ["shared", "graph"],
    "aggregator": ["aggregator"],
    "relay": ["relay"],
}
# What `beer conformance` can be asked to test. An aggregator is a member too.
SUITES: dict[str, list[Profile]] = {
    "member": ["member"],
    "graph": ["graph"],
    "aggregator": ["member", "aggregator"],
    "client": ["member", "graph", "aggregator"],
    "relay": ["relay"],
}

_DATA = files("beer_flwr.conformance")


class Case(BaseModel):
    """A table of one of the files in cases/. docs/conformance.md explains its keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    profile: Profile
    name: str
    rules: list[str]
    features: list[str] = []
    steps: str
    manifest: dict[str, JsonValue] = {}
    options: dict[str, JsonValue] = {}
    relays: int = 1
    plan: dict[str, JsonValue] = {}
    # For a client
    recipe: dict[str, JsonValue] = {}
    defaults: dict[str, Any] | None = None
    # For a relay
    subject: str = "relay-0"
    edges: list[tuple[str, str, float]] = [("a", "b", 0.25), ("b", "c", 0.2)]
    mesh: list[str] = []
    unset: list[str] = []

    @property
    def title(self) -> str:
        return f"{self.profile}/{self.name}"

    @property
    def lines(self) -> list[str]:
        """The case's steps. One that begins with a profile and a colon is only for that one."""
        lines = (line.partition("#")[0].strip() for line in self.steps.splitlines())
        own = (line.removeprefix(f"{self.profile}: ") for line in lines if line)
        return [line for line in own if not line.split()[0].endswith(":")]


@cache
def cases(suite: str) -> list[Case]:
    return [
        Case(profile=profile, name=name, **keys)
        for profile in SUITES[suite]
        for file in _FILES[profile]
        for name, keys in tomllib.loads(
            (_DATA / "cases" / f"{file}.toml").read_text("utf-8")
        ).items()
    ]


@cache
def rules() -> Any:
    """The `text` of each rule and the `part` of the protocol that has it, by its number."""
    return json.loads((_DATA / "cases" / "rules.json").read_bytes())


@cache
def vectors(name: str) -> Any:
    return json.loads((_DATA / "vectors" / f"{name}.json").read_bytes())


def features(suite: str) -> list[str]:
    return sorted({feature for case in cases(suite) for feature in case.features})


def declared(suite: str, words: str) -> set[str]:
    """The features in `words`: "all", "none", or a list with commas."""
    known = features("relay" if suite == "relay" else "client")
    names = set(words.lower().replace(",", " ").split())
    for name in names - {*known, "all", "none"}:
        raise ConfigError(f"the {suite} suite has no feature {name!r}. {suggestion(name, known)}")
    return set(known) if "all" in names else names - {"none"}


def select(suite: str, patterns: Sequence[str]) -> list[Case]:
    """The cases whose name, title or rules match a pattern. Without patterns, all."""

    def matches(case: Case, pattern: str) -> bool:
        words = case.title, case.name, *case.rules
        return any(fnmatchcase(word.lower(), pattern.lower()) for word in words)

    every = cases(suite)
    for pattern in patterns:
        if not any(matches(case, pattern) for case in every):
            raise ConfigError(f"no {suite} case matches {pattern!r}. --list shows them all.")
    return [case for case in every if any(matches(case, p) for p in patterns or ["*"])]
