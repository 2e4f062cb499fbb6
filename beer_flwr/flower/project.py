"""A Flower app's folder: its components, its run config, and the options that a fleet gives it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecordValues, Context, RecordDict, UserConfig
from pydantic import TypeAdapter, ValidationError

from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.config import Fleet, normal_key, rounds_key
from beer_flwr.fleet.toml_input import read_toml
from beer_flwr.flower.aggregation import TRUST
from beer_flwr.flower.internals import RUN_ID, SUPERLINK_NODE_ID, flatten_dict, load_app
from beer_flwr.flower.local_grid import node_id
from beer_flwr.flower.script import OPTION, ServerScript
from beer_flwr.tasks import NodeInfo

_CONFIG = dict[str, ConfigRecordValues], "values must be text, numbers, booleans or lists of one"
_TABLE = dict[str, Any], "must be a table, such as { lr = 0.1 }"
# Each option's type, and what to say if it has another.
_OPTIONS: dict[str, tuple[Any, str]] = {
    "initial": (str, "must be text, such as 'my_app.task:Net'"),
    "run-config": _TABLE,
    "node-config": _TABLE,
    "node-configs": (
        dict[str, dict[str, Any]],
        "must have a table for each node, such as node-0 = { data = 'north.csv' }",
    ),
    "train-config": _CONFIG,
    "evaluate-config": _CONFIG,
    "frozen": (Any, ""),
    "buffers": (Any, ""),
    TRUST: (bool, "must be true or false"),
}


class Project:
    """The app in a folder, with a fleet file's `task.options` applied."""

    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        self.folder = folder
        self.options = {normal_key(key): value for key, value in options.items()}
        for key in (key for key in self.options if key != OPTION):
            _check(key, self.options[key])
        self._path = folder / "pyproject.toml"
        app = read_toml(self._path).get("tool", {}).get("flwr", {}).get("app", {})
        self._components = app.get("components", {})
        self.run_config = _flat(f"{self._path}: tool.flwr.app.config", app.get("config", {}))
        for key, value in self.table("run-config").items():
            if key not in self.run_config:  # as `flwr run` would refuse it
                hint = suggestion(key, self.run_config) if self.run_config else "It has none."
                raise ConfigError(f"task.options.run-config: the app has no key {key!r}. {hint}")
            self.run_config[key] = value

    @classmethod
    def of(cls, fleet: Fleet) -> "Project":
        project = cls(fleet.task.folder, fleet.file.task.options)
        for name in project.options.get("node-configs", {}).keys() - set(fleet.names):
            hint = suggestion(name, fleet.names[:50])
            raise ConfigError(f"task.options.node-configs: there is no node {name!r}. {hint}")
        project.set_rounds(fleet.given_rounds)
        return project

    def patterns(self, script: ServerScript) -> dict[str, Any]:
        """The settings `buffers` and `frozen`, from the fleet file or else from the script."""
        return script.patterns | {
            key: value for key, value in self.options.items() if key in ("buffers", "frozen")
        }

    def set_rounds(self, rounds: int | None) -> bool:
        """Puts the rounds into the run config, if that has a key for them. True if it changes."""
        key = rounds_key(self.run_config)
        if key is None or not rounds or self.run_config[key] == rounds:
            return False
        self.run_config[key] = rounds
        return True

    def context(self, node: NodeInfo) -> Context:
        """A new Context for a node's ClientApp."""
        own = self.options.get("node-configs", {}).get(node.name, {})
        config: UserConfig = {"partition-id": node.index, "num-partitions": node.count}
        config |= self.table("node-config") | _flat(f"task.options.node-configs.{node.name}", own)
        return Context(RUN_ID, node_id(node.index), config, RecordDict(), self.run_config)

    def server_context(self) -> Context:
        return Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), self.run_config)

    def table(self, option: str) -> UserConfig:
        """An option's table with dotted keys, as Flower has its configs."""
        return _flat(f"task.options.{option}", self.options.get(option, {}))

    def has(self, component: str) -> bool:
        return component in self._components

    def load(self, component: str, kind: type) -> Any:
        """Imports the "clientapp" or the "serverapp", which must be an instance of `kind`."""
        if not self.has(component):
            raise ConfigError(
                f"{self._path} names no {component} under [tool.flwr.app.components]."
            )
        app = self.import_name(f"{self._path}: {component}", self._components[component])
        if not isinstance(app, kind):
            raise ConfigError(f"{self._path}: {component} must name a {kind.__name__}.")
        return app

    def import_name(self, where: str, reference: str) -> Any:
        """What "module:name" refers to in the app's folder. An error begins with `where`."""
        try:
            return load_app(reference, ConfigError, self.folder)
        except ConfigError as error:
            raise ConfigError(f"{where}: {str(error).splitlines()[0]}.") from None
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"{where}: {reference} needs the module {error.name!r}, which is not installed "
                f"and not in {self.folder}."
            ) from None


def _check(key: str, value: object) -> None:
    if key not in _OPTIONS:
        raise ConfigError(
            f"task.options: a Flower app takes no option {key!r}. {suggestion(key, _OPTIONS)} "
            "The app's own settings go under run-config."
        )
    kind, advice = _OPTIONS[key]
    try:
        TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError:
        raise ConfigError(f"task.options.{key}: {advice}.") from None


def _flat(where: str, table: dict[str, Any]) -> UserConfig:
    try:
        return flatten_dict(table)
    except ValueError:
        raise ConfigError(f"{where}: values must be text, numbers or booleans.") from None
