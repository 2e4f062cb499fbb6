"""Running a user's code so that its draws leave no trace in what training draws later."""

import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np


@contextmanager
def preserve_rng(*owners: object) -> Iterator[None]:
    """Puts back the global generators, and those that `owners`, their parts or modules hold."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        for each in _within_reach(owners):
            kind = type(each)  # not isinstance, which would wake a lazy proxy
            if issubclass(kind, np.random.Generator):
                undo.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            elif issubclass(kind, np.random.RandomState):
                undo.callback(each.set_state, each.get_state(legacy=False))
            elif kind is random.Random:
                undo.callback(each.setstate, each.getstate())
            elif torch and kind is torch.Generator:
                undo.callback(each.set_state, each.get_state())
        yield


def _within_reach(owners: Iterable[object]) -> Iterator[Any]:
    for owner in owners:
        yield from _globals(owner)
        enclosed = inspect.getclosurevars(owner).nonlocals if inspect.isfunction(owner) else {}
        for part in (*_attributes(owner), *enclosed.values()):
            yield part
            yield from _attributes(part)
            if inspect.isfunction(part):
                yield from _globals(part)


def _globals(owner: object) -> list[Any]:
    if inspect.isfunction(owner):
        return [*owner.__globals__.values()]
    return _attributes(sys.modules.get(type(owner).__module__))


def _attributes(owner: object) -> list[Any]:
    return [*getattr(owner, "__dict__", {}).values()]
