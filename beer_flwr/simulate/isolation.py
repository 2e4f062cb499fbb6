"""Nodes that share a process each get the global random state that a process would give them."""

import ctypes
import random
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from beer_flwr.factories import load_factory
from beer_flwr.fleet.task_source import TaskSource
from beer_flwr.tasks.users_code import users_code

_GENERATOR_TYPES = {"Generator", "RandomState", "Random"}  # of NumPy, torch and the library
_LIBRARY = Path(random.__file__).parent
_TWISTER = np.random.get_bit_generator()  # type: ignore[attr-defined]


def _numpy_mark() -> bytes:
    """The 624 words and the position behind `np.random`. `get_state` is 100 times slower."""
    return ctypes.string_at(_TWISTER.ctypes.state_address, 4 * 625)


def _with_list(state: Any) -> Any:
    """NumPy reads a key back from a list ten times as fast as from an array."""
    return (state[0], state[1].tolist(), *state[2:])


class Generators:
    """One node's `random`, `np.random` and torch generators, seeded by the run and the node.

    In a `with` block they are the process's own, and no other node's task runs.
    """

    _restored = b""
    _turn = threading.Lock()
    _current: ClassVar["Generators | None"] = None

    def __init__(self, seed: int, index: int) -> None:
        self._seeds = [int(s) for s in np.random.SeedSequence([seed, index]).generate_state(3)]
        self._python = random.Random(self._seeds[0]).getstate()
        self._numpy = _with_list(np.random.RandomState(self._seeds[1]).get_state())
        self._torch: Any = None
        if _TorchImporter not in sys.meta_path:
            sys.meta_path.insert(0, _TorchImporter)

    def __enter__(self) -> None:
        self._turn.acquire()
        if (previous := Generators._current) is not self:
            if previous:
                previous._save()
            self._restore()
            Generators._current = self

    def __exit__(self, *_: object) -> None:
        self._turn.release()

    def sleep(self, seconds: float) -> None:
        """Sleeps inside a `with` block, and lets other nodes' tasks run meanwhile."""
        self.__exit__()
        try:
            time.sleep(seconds)
        finally:
            self.__enter__()

    def untouched(self) -> bool:
        """Whether nothing has seeded them or drawn from them yet. Ask inside a `with` block."""
        fresh = np.random.RandomState(self._seeds[1])
        if torch := sys.modules.get("torch"):
            state = torch.Generator().manual_seed(self._seeds[2]).get_state()
            if not torch.equal(torch.get_rng_state(), state):
                return False
        return random.getstate() == random.Random(self._seeds[0]).getstate() and all(
            map(np.array_equal, np.random.get_state(), fresh.get_state())
        )

    def _save(self) -> None:
        self._python = random.getstate()
        spare_normal = self._numpy[3]  # drawing it leaves no mark
        if spare_normal or _numpy_mark() != Generators._restored:
            self._numpy = _with_list(np.random.get_state())
        if torch := sys.modules.get("torch"):
            self._torch = torch.get_rng_state()

    def _restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        Generators._restored = _numpy_mark()
        self._restore_torch()

    def _restore_torch(self) -> None:
        if torch := sys.modules.get("torch"):
            if self._torch is None:
                torch.manual_seed(self._seeds[2])
            else:
                torch.set_rng_state(self._torch)


class _TorchImporter(SourceFileLoader):
    """Finds and loads torch as usual, and then seeds it for the node whose task is importing it.

    The task's next line may already draw. Importing torch beforehand would cost every task seconds.
    """

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        found = PathFinder.find_spec(name, path) if name == "torch" else None
        if found and isinstance(found.loader, SourceFileLoader):
            return spec_from_loader(name, cls(name, found.loader.path))
        return None

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if Generators._current:
            Generators._current._restore_torch()


@contextmanager
def own_import(source: TaskSource, name: str, generators: Generators) -> Iterator[None]:
    """A block in which to make a node's task, with its own generators.

    Nodes share the task's modules, and so the data that those cache. But modules whose import
    uses a global generator, or that keep one of their own, are imported anew for the next node.
    """
    with generators:
        known = set(sys.modules)  # only now, when no other node is in mid-import
        with users_code(name):
            factory = load_factory(source)
        # A Flower app is imported by its factory, where we cannot tell what the import did.
        stateful = source.kind == "flower" or not generators.untouched()
        yield
        if source.built_in:
            return
        own = {
            key: module
            for key, module in sys.modules.copy().items()
            if key not in known and (key == factory.__module__ or _lies_in(module, source.folder))
        }
        values = (value for module in own.values() for value in vars(module).values())
        if stateful or any(type(value).__name__ in _GENERATOR_TYPES for value in values):
            load_factory.cache_clear()
            for key in own:
                del sys.modules[key]


@contextmanager
def set_aside(folder: Path) -> Iterator[None]:
    """In this block, the user's modules in `folder` are imported anew."""

    def take_out() -> dict[str, ModuleType]:
        known = sys.modules.copy().items()
        own = [key for key, module in known if key != "__main__" and _lies_in(module, folder)]
        return {key: sys.modules.pop(key) for key in own}

    earlier = take_out()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(earlier)


def _lies_in(module: ModuleType, folder: Path) -> bool:
    """Whether a module is the user's own source in `folder`, and not a library beside it."""
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    if not file.startswith(str(folder)):  # most of thousands, for which a Path would be slow
        return False
    path = Path(file)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    ours = path.is_relative_to(Path(__file__).parents[1]) or path.is_relative_to(_LIBRARY)
    return path.suffix == ".py" and path.is_relative_to(folder) and not (installed or ours)
