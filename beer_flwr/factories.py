"""From a fleet's `task.use` to the function that makes each node's task."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.task_source import TaskSource
from beer_flwr.tasks import NodeInfo, Task
from beer_flwr.tasks.users_code import users_code

Factory = Callable[[NodeInfo], Task]


def make_task(source: TaskSource, node: NodeInfo) -> Task:
    """Calls the task's factory for this node. An exception of the user's becomes a TaskError."""
    with users_code(node.name):
        return load_factory(source)(node)


@cache
def load_factory(source: TaskSource) -> Factory:
    """Imports the task's code, once in a process, and returns its factory."""
    if source.kind == "flower":
        from beer_flwr.flower.task import FlowerTask  # only a fleet that asks imports Flower

        return partial(FlowerTask, source.folder)
    if not source.built_in:
        sys.path.insert(0, str(source.folder))  # as `python FILE` would
    path = source.folder / source.name
    module = _import_file(path) if source.kind == "file" else _import(source.name)
    factory: Factory | None = getattr(module, source.factory, None)
    if not callable(factory):
        defined = [
            name
            for name, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        hint = suggestion(source.factory, defined) if defined else "It defines none."
        raise ConfigError(f"task.use: {source.name} has no function {source.factory!r}. {hint}")
    if type(factory).__module__.startswith("flwr."):
        raise ConfigError(
            f"task.use: {source.factory!r} is a part of a Flower app. Name the folder of the app's "
            "pyproject.toml, as in 'flower:DIR'."
        )
    return factory


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"task.use: there is no module {name!r}. Install it, or name a file: 'task.py:make'."
        ) from None


def _import_file(path: Path) -> ModuleType:
    name = f"beer_task_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
