"""Importing a task's factory, and showing the user their own exceptions."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from beer_flwr.errors import BeerError, ConfigError, TaskError, Terminated, suggestion
from beer_flwr.fleet.task_source import TaskSource
from beer_flwr.tasks.task import NodeInfo, Task

Factory = Callable[[NodeInfo], Task]

_PLUMBING = (
    str(Path(__file__).parent.parent),
    "<frozen importlib",
    contextmanager.__code__.co_filename,
)


@contextmanager
def users_code(node: str) -> Iterator[None]:
    """Turns an exception into a TaskError with the node's name and the user's frames alone."""
    try:
        yield
    except (BeerError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        own = [frame for frame in trace.stack if not frame.filename.startswith(_PLUMBING)]
        trace.stack = traceback.StackSummary.from_list(own)
        raise TaskError(
            f"the task failed on {node}:\n{''.join(trace.format()).rstrip()}"
        ) from error


def make_task(source: TaskSource, node: NodeInfo) -> Task:
    with users_code(node.name):
        return load_factory(source)(node)


@cache
def load_factory(source: TaskSource) -> Factory:
    if source.kind == "flower":
        # By name, so that only a fleet that asks for a Flower app imports Flower.
        adapter = importlib.import_module("beer_flwr.flower.task")
        return partial(adapter.FlowerTask, source.folder)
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
