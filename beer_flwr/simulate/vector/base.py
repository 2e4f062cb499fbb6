"""What every algorithm of the vector engine is given, and what it does in each round."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass

import numpy as np

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.core.step.guard import Standing
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import Average, Descend, sgd
from beer_flwr.core.step.state import NOT_FINITE
from beer_flwr.errors import DivergedError
from beer_flwr.fleet.config import Fleet
from beer_flwr.simulate.vector.objectives import Objectives
from beer_flwr.simulate.vector.traffic import TrafficCounter
from beer_flwr.tasks.objective import LocalSteps


@dataclass(frozen=True)
class Setup:
    """All that an algorithm works with."""

    fleet: Fleet
    recipe: Recipe
    layout: Layout
    model: Model  # with a row for each node. The algorithm moves it in place
    objectives: Objectives
    traffic: TrafficCounter  # the algorithm counts what it sends
    seeds: Seeds


class Algorithm(ABC):
    """An algorithm's state for all nodes. `round` counts the rounds taken."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.recipe, self.x = setup, setup.recipe, setup.model.x
        self.round = 0
        self.weights = setup.objectives.weights  # what each node counts for in this round
        self.rounds_trained = np.zeros(len(self.x), np.int64)  # a node that rests trains in fewer
        self.drifts: dict[int, float] = {}  # how far closing has moved each node's model
        self.standings: dict[int, Standing] = {}  # of the nodes that the guard has just held back
        self.tally: Counter[tuple[int, Standing]] = Counter()  # the rounds of each
        self._average = Average(setup.recipe)
        own, plain = setup.objectives.own_descent(), sgd(self.recipe.lr)
        self.descend_each: Descend = own if own and self.recipe.own_optimizer else plain
        # For a model that all nodes hold, one optimizer stands for all.
        self.descend_all = setup.objectives.first.descend if self.recipe.own_optimizer else plain

    @abstractmethod
    def step(self, lr: float) -> None:
        """One round for all nodes."""

    def train(self) -> None:
        """Takes a `step` at the scheduled rate, and counts the round."""
        self.step(self.recipe.lr * self.recipe.lr_factor(self.round + 1))
        require_finite(self.x)
        require_finite(self.setup.model.buffers)
        self.round += 1
        self.rounds_trained += self.weights > 0
        self.tally.update(self.standings.items())

    def close(self) -> None:
        """Takes the closing round, which gives every node the mean model."""
        raise NotImplementedError("only the nodes of a graph end with different models")

    def gradients(self, steps: LocalSteps) -> Vector:
        """Each node's gradient, summed along its local steps. It also updates `weights`."""
        gradients = self.setup.objectives.gradients(self.setup.model, steps)
        self.weights = self.setup.objectives.weigh(self.recipe)
        return gradients

    def local_steps(self, correction: Vector | None = None) -> LocalSteps:
        return LocalSteps.of(self.recipe, self.round + 1, correction)

    def direction(self) -> Vector:
        """The round's gradients. With `momentum`, their moving average, as in a real node."""
        return self._average(self.gradients(self.local_steps()))

    def held_back(self, index: int) -> list[str]:
        """The tensors whose updates a node has not got through to the others."""
        return []

    def errors(self) -> dict[str, float]:
        """The error terms of BEER's proof after a training round, as far as it has them."""
        return {}


def mean_of(z: Vector, weights: Array) -> Vector:
    """The weighted mean of the rows. It sums in float64, or thousands would lose digits."""
    shares = weights / weights.sum() if weights.any() else np.full(len(z), 1 / len(z))
    mean: Vector = np.einsum("n,nd->d", shares, z).astype(np.float32)
    return mean


def require_finite(values: Vector) -> Vector:
    if not is_finite(values):
        raise DivergedError(NOT_FINITE)
    return values
