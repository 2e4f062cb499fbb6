"""A training loop's held-out metrics: from its `evaluate`, and those that it sets by itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import nn

from beer_flwr.report.rows import Metrics
from beer_flwr.tasks.random_state import undrawn
from beer_flwr.tasks.users_code import users_code

Evaluate = Callable[[nn.Module], Mapping[str, float]]


class LoopMetrics(dict[str, Any]):
    """`optimizer.metrics`. It knows what was set, also if that is the same value as before."""

    def __init__(self) -> None:
        self._fresh: set[str] = set()

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        vars(self).setdefault("_fresh", set()).add(name)  # unpickling sets the items first

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def take_fresh(self) -> Metrics:
        """The numbers that were set since the last call."""
        fresh, self._fresh, numbers = self._fresh, set(), {}
        for name in filter(fresh.__contains__, self):
            with suppress(TypeError, ValueError, RuntimeError):
                numbers[str(name)] = float(self[name])
        return numbers


def metrics_of(module: nn.Module, evaluate: Evaluate, node: str) -> Metrics:
    with users_code(node), undrawn(evaluate, module), evaluating(module):
        return {str(name): float(value) for name, value in evaluate(module).items()}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each part is in its own mode again: a frozen BatchNorm stays frozen."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training
