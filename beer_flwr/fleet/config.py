"""Reading a fleet file and `--set` overrides, with one clear line for each mistake."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from beer_flwr.core.step.settings import Training, choose_route
from beer_flwr.core.topology import Topology, listed_topology, named_topology, normal_topology
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.schema import (
    LAST,
    MAX_ROUNDS,
    FleetFile,
    FleetSection,
    PrivacySection,
    Section,
    TaskSection,
    TrainingSection,
)
from beer_flwr.fleet.task_source import TaskSource
from beer_flwr.fleet.toml_input import MAX_DEPTH, parse_value, read_toml, too_deep

_SECTIONS: dict[str, type[Section]] = {
    "task": TaskSection,
    "fleet": FleetSection,
    "training": TrainingSection,
    "privacy": PrivacySection,
}
# Each section's keys, with what each must be.
_KEYS = {
    name: {str(field.alias): field.description for field in section.model_fields.values()}
    for name, section in _SECTIONS.items()
}


@dataclass(frozen=True)
class Fleet:
    """A checked fleet file, with its names, graph and task worked out."""

    file: FleetFile
    names: list[str]
    topology: Topology
    graph: str | None  # its name, or None for an edge list
    task: TaskSource
    training: Training  # with its algorithm

    @classmethod
    def of(cls, file: FleetFile, task: TaskSource) -> "Fleet":
        nodes, edges = file.fleet.nodes, file.fleet.topology
        names = [f"node-{i}" for i in range(nodes)] if isinstance(nodes, int) else nodes
        if (file.fleet.min_nodes or 0) > len(names):
            raise ConfigError(
                f"fleet.min-nodes: must be at most {len(names)}, the number of nodes."
            )
        if file.fleet.aggregators is not None:
            _check_aggregators(set(file.fleet.aggregators), names)
        if file.privacy and task.kind == "flower":
            raise ConfigError(
                "[privacy] needs each example's gradient, which a Flower app keeps to itself. "
                "Make the model a TorchTask, or remove [privacy] and use Opacus inside the app."
            )
        training = file.training.training()
        asked = normal_topology(edges) if isinstance(edges, str) else None
        algorithm, graph = choose_route(training, asked)
        with _at("fleet.topology"):
            if isinstance(edges, str):
                topology = named_topology(graph or edges, len(names), training.seed)
            else:
                topology = listed_topology(edges, names)
        training = replace(training, algorithm=algorithm)
        if task.kind == "flower" and "rounds" not in file.training.model_fields_set:
            training = replace(training, rounds=_apps_rounds(file, task) or training.rounds)
        return cls(file, names, topology, graph, task, training)

    def changed(self, **sections: Mapping[str, Any]) -> "Fleet":
        """A copy with other values for some keys, as in `changed(training={"rounds": 3})`."""
        new = {
            name: getattr(self.file, name).model_copy(update=sections[name]) for name in sections
        }
        return Fleet.of(self.file.model_copy(update=new), self.task)

    @property
    def automatic(self) -> list[str]:
        """The keys that the file leaves at "auto"."""
        keys = [
            key for key, value in asdict(self.file.training.training()).items() if value is None
        ]
        edges = self.file.fleet.topology
        return ["topology"] * (isinstance(edges, str) and normal_topology(edges) == "auto") + keys

    @property
    def given_rounds(self) -> int | None:
        """The rounds that the file sets, or None if it leaves them to the default or an app."""
        return self.training.rounds if "rounds" in self.file.training.model_fields_set else None

    @property
    def min_nodes(self) -> int:
        return self.file.fleet.min_nodes or len(self.names) // 2 + 1

    @property
    def bridged(self) -> bool:
        """Whether links may go around a missing node. An edge list says who may hear whom."""
        return self.graph is not None

    def settings(self, resolved: Mapping[str, Any]) -> dict[str, Any]:
        """The settings for a run's summary. `resolved` has the values that "auto" became."""
        return {
            "task": self.file.task.use,
            "topology": self.graph or self.file.fleet.topology,
            "spectral_gap": self.topology.spectrum.gap,
            "algorithm": self.training.algorithm,
            **resolved,
            **(self.file.privacy.model_dump() if self.file.privacy else {}),
        }


def _check_aggregators(allowed: set[str], names: list[str]) -> None:
    unknown = sorted(allowed.difference(names))
    if len(unknown) == len(allowed):
        cause = f"there is no node {unknown[0]!r}" if unknown else "the list is empty"
        raise ConfigError(
            f"fleet.aggregators: {cause}, so no node could sum the updates. Name one of the "
            f"fleet's nodes, such as {names[0]!r}, or write 'auto' for all."
        )
    if unknown:
        raise ConfigError(
            f"fleet.aggregators: there is no node {unknown[0]!r}. "
            f"{suggestion(unknown[0], names[:20])} "
            "If you have taken it out of fleet.nodes, take it out here too."
        )


def load_fleet(path: Path | None = None, overrides: Sequence[str] = ()) -> Fleet:
    """The fleet of a file, or the default one. Each override is `KEY=VALUE`."""
    document = _read_fleet_file(path) if path else {}
    for override in overrides:
        apply_override(document, override)
    return build_fleet(document, path.parent if path else Path.cwd())


def _read_fleet_file(path: Path) -> dict[str, Any]:
    """Parses the file. A fleet file's folder, a Flower app or a task in its place gets a hint."""
    wrong = f"{path} is not a fleet file."
    app = path.parent if path.name == "pyproject.toml" else path
    with suppress(OSError):  # Reading it gives the better message.
        if (path / "fleet.toml").is_file():
            raise ConfigError(f"{wrong} Did you mean {path / 'fleet.toml'}?")
        if (app / "pyproject.toml").is_file():
            raise ConfigError(
                f"{wrong} For a Flower app, write one with use = 'flower:{app}' under [task]."
            )
    if path.suffix.lower() == ".py":
        raise ConfigError(
            f"{wrong} For a task, write one with use = '{path}:FACTORY' under [task]."
        )
    return _normal_keys(read_toml(path))


def build_fleet(document: dict[str, Any], folder: Path) -> Fleet:
    """The fleet of a parsed fleet file whose paths are relative to `folder`."""
    file = validate(document)
    with _at("task.use"):
        task = TaskSource.parse(file.task.use, folder)
    if start := file.training.start_from.strip().replace("\\", "/"):
        start = LAST if start.lower() == LAST else str(folder.absolute() / Path(start).expanduser())
    training = file.training.model_copy(update={"start_from": start})
    return Fleet.of(file.model_copy(update={"training": training}), task)


def rounds_key(run_config: Iterable[str]) -> str | None:
    """The key of a Flower app's run config that holds its rounds, by the templates' names."""
    keys = [key for key in run_config if re.search(r"(^|\.)num-(server-)?rounds$", normal_key(key))]
    return min(keys, key=lambda key: ("server" not in key, len(key)), default=None)


def _apps_rounds(file: FleetFile, task: TaskSource) -> int | None:
    """The rounds that a Flower app's run config asks for, if it does."""
    prefix, project = "tool.flwr.app.config.", _dotted(read_toml(task.folder / "pyproject.toml"))
    config = {key.removeprefix(prefix): project[key] for key in project if key.startswith(prefix)}
    config |= _dotted(file.task.options.get("run-config"))
    rounds = config.get(rounds_key(config) or "")
    return rounds if type(rounds) is int and 0 < rounds <= MAX_ROUNDS else None


def _dotted(table: object) -> dict[str, object]:
    """The values of nested tables, by their dotted keys."""
    flat: dict[str, object] = {}
    for key, value in table.items() if isinstance(table, dict) else ():
        flat |= {f"{key}.{inner}": each for inner, each in _dotted(value).items()} or {key: value}
    return flat


def apply_override(document: dict[str, Any], override: str) -> None:
    """Sets one `KEY=VALUE` in a parsed fleet file."""
    key, equals, text = override.partition("=")
    parts = key_parts(key)
    if not equals or not all(parts):
        raise ConfigError(f"--set takes KEY=VALUE, as in training.lr=0.1, not {override!r}.")
    if len(parts) > MAX_DEPTH:
        raise too_deep(f"--set {key:.60}")
    value = parse_value(text, f"--set {key:.60}")
    *tables, last = parts
    for table in tables:
        document = document.setdefault(table, {})
        if not isinstance(document, dict):
            raise ConfigError(f"--set {key}: {table!r} is not a table, so it has no keys.")
    document[last] = value


def validate(document: dict[str, Any]) -> FleetFile:
    """Checks a parsed fleet file one key at a time, so that each error can name its key."""
    for name, table in document.items():
        if name not in _SECTIONS:
            raise ConfigError(_unknown(None, name))
        if not isinstance(table, dict):
            raise ConfigError(f"{name}: must be a section that begins with [{name}].")
        for key, value in table.items():
            if key not in _KEYS[name]:
                raise ConfigError(_unknown(name, key))
            try:
                with _at(f"{name}.{key}"):
                    _SECTIONS[name].model_validate({key: value})
            except ValidationError:
                quoted = isinstance(value, str) and re.fullmatch(r"[0-9.e-]+", value)
                hint = " Write a number without quotes." if quoted else ""
                raise ConfigError(
                    f"{name}.{key}: must be {_KEYS[name][key]}, not {value!r:.60}.{hint}"
                ) from None
    return FleetFile.model_validate(document)


def _unknown(section: str | None, key: str) -> str:
    """The message for a key that is misspelt, or stands in the wrong section."""
    homes = (f"Did you mean '{n}.{key}', under [{n}]?" for n in _KEYS if key in _KEYS[n])
    hint = next(homes, suggestion(key, _KEYS[section] if section else _KEYS))
    return f"unknown key {f'{section}.{key}' if section else key!r}. {hint}"


@contextmanager
def _at(key: str) -> Iterator[None]:
    """Puts the key in front of the message of a ConfigError."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


def key_parts(key: str) -> list[str]:
    """The parts of a dotted key, with its section and name in their normal spelling."""
    parts = key.strip().split(".")
    return [*map(normal_key, parts[:2]), *parts[2:]]


def normal_key(key: str) -> str:
    return key.lower().replace("_", "-")


def _normal_keys(table: dict[str, Any], depth: int = 2) -> dict[str, Any]:
    """Sections and their keys in one spelling. What lies deeper belongs to the task."""
    normal = {}
    for key, value in table.items():
        if normal_key(key) in normal:
            raise ConfigError(f"the key {key!r} stands twice, in two spellings. Remove one.")
        deeper = depth > 1 and isinstance(value, dict)
        normal[normal_key(key)] = _normal_keys(value, depth - 1) if deeper else value
    return normal
