"""A state of the global random generators for each node, as in a process of its own."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from beer_flwr.fleet.task_source import TaskSource
from beer_flwr.tasks.loading import load_factory

State = dict[str, Any]


class RandomStates:
    """A generator that the task never seeds starts from the run's seed and the node's index."""

    def __init__(self, source: TaskSource, run_seed: int) -> None:
        self._imported = _set_by_import(source)
        self._run_seed = run_seed
        self._own: dict[int, State] = {}  # of the nodes that have touched a generator
        self._separate = True

    @contextmanager
    def of(self, index: int) -> Iterator[None]:
        if not self._separate:
            yield
            return
        if index in self._own:
            _restore(self._own[index])
            before = None
        else:
            _seed(int(np.random.SeedSequence([self._run_seed, index]).generate_state(1)[0]))
            _restore(self._imported)
            before = _capture()
        yield
        if (after := _capture()) != before:
            self._own[index] = after

    def merge_if_unused(self) -> None:
        """Switching costs more than a small gradient. One shared state is still reproducible."""
        self._separate = bool(self._own)

    @contextmanager
    def borrowed(self, index: int) -> Iterator[None]:
        """What the block draws is forgotten, so that an evaluation changes no training."""
        state = _capture()
        _restore(self._own.get(index, {}))
        yield
        _restore(state)


@cache
def _set_by_import(source: TaskSource) -> State:
    """A seed at the top of the task's file holds for every node. Its data split may rely on it."""
    before = _capture()
    load_factory(source)
    after = _capture()
    # PyTorch starts from a random seed that is far longer than those that people choose.
    if "torch" in after.keys() - before.keys() and sys.modules["torch"].initial_seed() >= 2**32:
        del after["torch"]
    return {name: state for name, state in after.items() if state != before.get(name)}


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _capture() -> State:
    numpy: Any = np.random.get_state()
    state: State = {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
    }
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy().tobytes()
    return state


def _restore(state: State) -> None:
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "torch" in state:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
