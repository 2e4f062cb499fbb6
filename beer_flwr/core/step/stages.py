"""What happens to a gradient before it is shared, on a graph and on the mesh."""

from collections.abc import Callable

import numpy as np

from beer_flwr.core import kernels, random
from beer_flwr.core.layout import Vector
from beer_flwr.core.random import Seeds
from beer_flwr.core.step.settings import Recipe

Descend = Callable[[Vector, Vector, float], None]
"""Moves `x` in place against the direction `v`, at a share of its usual learning rate."""


def sgd(lr: float) -> Descend:
    return lambda x, v, factor: kernels.chosen.descend(x, v, lr * factor)


def round_seeds(seeds: Seeds, round_: int, stream: int = 0) -> Seeds:
    """What a node's compressor draws from in a round. A tracker's payload is stream 1."""
    return random.outputs(seeds, 1, skip=2 * (round_ - 1) + stream)[..., 0]


def for_missed_steps(share_done: float) -> float:
    """The factor for a gradient that has only a share of the work that it stands for.

    In full, its noise would harm more than its data helps. Not at all, its data would fade.
    """
    return float(share_done**-0.5)


def copied(vector: Vector, spent: Vector | None) -> Vector:
    """A copy of the vector, which reuses the memory of `spent` if that is given."""
    copy = np.empty_like(vector) if spent is None else spent
    copy[...] = vector
    return copy


class Average:
    """The moving average of gradients: `m = momentum * m + (1 - momentum) * outer_lr * grad`."""

    def __init__(self, recipe: Recipe) -> None:
        self.m: Vector | None = None  # until the first gradient
        self._recipe = recipe

    def __call__(self, gradient: Vector, rounds: int = 1) -> Vector:
        """Takes in the gradient of so many rounds, and returns it overwritten with `m`."""
        recipe = self._recipe
        if recipe.outer_lr != 1:
            gradient *= np.float32(recipe.outer_lr)
        if self.m is None and recipe.momentum and recipe.damping:
            self.m = np.zeros_like(gradient)  # so that it grows no faster than the flows can
        if self.m is not None and recipe.momentum:
            kernels.chosen.average(self.m, gradient, recipe.momentum**rounds)
        elif recipe.momentum or recipe.tracking:  # a late node's tracker goes on from it
            self.m = copied(gradient, self.m)
        return gradient
