"""Every node's task: gradients with a leading axis of nodes, and verdicts on models."""

import sys
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from beer_flwr.core.layout import Array, Model, Vector
from beer_flwr.errors import ConfigError, DivergedError
from beer_flwr.fleet.config import Fleet
from beer_flwr.report.run_folder import Metrics, mean_metrics
from beer_flwr.simulate.vector.random_state import RandomStates
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.loading import make_task, users_code
from beer_flwr.tasks.objective import Objective
from beer_flwr.tasks.stacked import NodeDivergedError, StackedObjective


class Objectives:
    """It starts with the first node's task alone, so that a caller can see what the rest costs."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        with users_code(fleet.names[0]):
            self._random = RandomStates(fleet.task, fleet.training.seed)
        had_torch = "torch" in sys.modules
        self.first = self._make(0)
        if not had_torch and "torch" in sys.modules:  # imported too late to be seeded
            self._random = RandomStates(fleet.task, fleet.training.seed)
            self.first = self._make(0)
        self.shared_evaluation = self.first.offers("shared_evaluation", "evaluate")
        self._all = [self.first]
        self._stacked: StackedObjective | None = None
        self._weights = [1.0] * len(fleet.names)
        self._factors: Vector | None = None
        self._losses: list[float] = []

    def make_the_rest(self, check_memory: Callable[[int], None]) -> None:
        for index, name in enumerate(self._fleet.names[1:], 1):
            if index.bit_count() == 1:
                check_memory(index)
            objective = self._make(index)
            if difference := objective.layout.difference(self.first.layout):
                raise ConfigError(f"the model of {name} does not fit the fleet: {difference}.")
            # As in a real fleet, all start from the first node's model.
            objective.layout, objective.initial = self.first.layout, self.first.initial
            self._all.append(objective)
        check_memory(len(self._all))
        with self._random.of(0):
            self._stacked = StackedObjective.of(self._all)
        if self._fleet.training.weighting == "examples":
            self._weigh_examples()

    def gradients(self, models: Model, lr: float, steps: int) -> Vector:
        if self._stacked:
            losses, gradients = self._stacked.gradient(models, lr, steps)
        else:
            losses, gradients = self._one_by_one(models, lr, steps)
        self._losses.append(float(losses.mean()))
        if self._factors is not None:
            gradients *= self._factors
        return gradients

    def take_loss(self) -> float:
        """The mean loss of the gradients since the last call."""
        losses, self._losses = self._losses, []
        return fmean(losses)

    def evaluate(self, index: int, model: Model) -> Metrics:
        objective = self._all[index]
        if not hasattr(objective.task, "evaluate"):
            return {}
        with self._random.borrowed(index), np.errstate(over="ignore", invalid="ignore"):
            return objective.evaluate(model)

    def judge(self, model: Model, judges: Sequence[int]) -> Metrics:
        """The verdicts of these nodes on one model, as one."""
        if self.shared_evaluation:
            return self.evaluate(0, model)
        weights = [self._weights[index] for index in judges]
        verdicts = [self.evaluate(index, model) for index in judges]
        return mean_metrics(verdicts, weights if any(weights) else [1] * len(weights))

    def export(self, index: int, model: Model) -> dict[str, Array]:
        return self._all[index].export(model)

    def _make(self, index: int) -> Objective:
        fleet = self._fleet
        options = fleet.file.task.model_copy(deep=True).options  # a task may change its own
        node = NodeInfo(fleet.names[index], index, len(fleet.names), fleet.training.seed, options)
        with self._random.of(index):
            return Objective(make_task(fleet.task, node), node.name)

    def _one_by_one(self, models: Model, lr: float, steps: int) -> tuple[Array, Vector]:
        losses, gradients = np.empty(len(self._all)), np.empty_like(models.x)
        for index, objective in enumerate(self._all):
            try:
                with self._random.of(index):
                    own = row(models, index)
                    losses[index], gradients[index] = objective.gradient(own, lr, steps)
            except DivergedError as error:
                raise NodeDivergedError(index, str(error)) from None
        self._random.merge_if_unused()
        return losses, gradients

    def _weigh_examples(self) -> None:
        for objective in self._all:
            if objective.examples is None:
                raise ConfigError(
                    f"training.weighting is 'examples', but {objective.name} does not know how "
                    "many it has. Give its task a whole number `num_examples`."
                )
        counts = [objective.examples or 0 for objective in self._all]
        if mean := fmean(counts):
            self._weights = [count / mean for count in counts]
            self._factors = np.array(self._weights, np.float32)[:, None]


def row(models: Model, index: int) -> Model:
    """One node's model, as a view."""
    return Model(models.x[index], models.buffers[index], models.frozen)
