"""Every node's task: gradients with a leading axis of nodes, and the metrics of models."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from beer_flwr.core.layout import Array, Model, Vector
from beer_flwr.core.step.settings import Preferences, Recipe
from beer_flwr.core.step.stages import Descend
from beer_flwr.errors import ConfigError, DivergedError
from beer_flwr.factories import load_factory, make_task
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.fleet.start import simulated_start
from beer_flwr.report.averages import mean_metrics
from beer_flwr.report.rows import Metrics
from beer_flwr.simulate.isolation import Generators, own_import
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.census import census
from beer_flwr.tasks.objective import LocalSteps, Objective, descend_rows
from beer_flwr.tasks.stacked import NodeDivergedError, StackedObjective

# A node's own generators cost 50 kB, and a switch as much as a small gradient. So in a larger
# fleet the nodes share one seeded set, unless their task uses it when made or in the first round.
_ALWAYS_APART = 256
_LOGGING_NODES = 8  # When a large fleet diverges, every node would log a bad batch.


class Objectives:
    """Runs each node's task with that node's random state.

    It begins with the first task alone, so that a caller can see what `make_the_rest` will cost.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._generators: dict[int, Generators] = {}
        self._common = Generators(fleet.training.seed, len(fleet.names))
        self._for_evaluation = Generators(fleet.training.seed, len(fleet.names) + 1)
        self._making_draws = True  # False once a task was made without touching a generator.
        self._training_draws = True  # False once a round has passed without touching one.
        self.first = self._make(0)
        self.first.initial = simulated_start(fleet, self.first.layout, self.first.initial)
        self.shared_evaluation = self.first.offers("shared_evaluation", "evaluate")
        self.all = [self.first]
        self._stacked: StackedObjective | None = None
        self.weights: Array = np.ones(len(fleet.names))  # what each node counts for now
        self._losses: list[float] = []
        self.node_losses: Array = np.full(len(fleet.names), np.nan)  # of the last gradients

    def make_the_rest(self, check_memory: Callable[[int], None]) -> None:
        for index, name in enumerate(self._fleet.names[1:], 1):
            if index.bit_count() == 1:
                check_memory(index)
            objective = self._make(index)
            if difference := objective.layout.difference(self.first.layout):
                raise ConfigError(f"the model of {name} does not fit the fleet: {difference}.")
            # As in a real fleet, all start from the first node's model.
            objective.layout, objective.initial = self.first.layout, self.first.initial
            objective.bad_batches.is_logged = index < _LOGGING_NODES
            self.all.append(objective)
        check_memory(len(self.all))
        with self._common:
            self._stacked = StackedObjective.of(self.all)

    @property
    def preferences(self) -> Preferences:
        return Preferences.of_fleet([objective.preferences for objective in self.all])

    def own_descent(self) -> Descend | None:
        """A descent by the tasks' own optimizers, or None if they have none."""
        descend = descend_rows(self.all)
        if self.preferences.own_optimizer and not descend:
            raise ConfigError(
                "some tasks have an optimizer and some have none. Give it to all, or to none."
            )
        return descend

    def weigh(self, recipe: Recipe) -> Array:
        """Updates the nodes' weights from their tasks' examples, rounded as they would travel."""
        if recipe.weigh_examples:
            counts = [recipe.weight(each.name, each.examples) for each in self.all]
            self.weights = np.array(counts, np.float32).astype(np.float64)
        return self.weights

    def prepare(self, recipe: Recipe) -> None:
        for index, objective in enumerate(self.all):
            # Making a node's generators would take most of a large fleet's set-up.
            has_hook = hasattr(objective.task, "prepare")
            with self._generators_of(index) if has_hook else nullcontext():
                objective.prepare(recipe)

    def begin_round(self, number: int) -> None:
        for index, objective in enumerate(self.all):
            if objective.ledger or hasattr(objective.task, "begin_round"):
                with self._generators_of(index):
                    objective.begin_round(number)

    def end_round(self, recipe: Recipe, number: int, models: Model) -> None:
        for index, objective in enumerate(self.all):
            if hasattr(objective.task, "end_round"):
                with self._generators_of(index):
                    objective.end_round(recipe, number, row(models, index))

    def gradients(self, models: Model, steps: LocalSteps) -> Vector:
        if self._stacked:
            with self._common:
                losses, gradients = self._stacked.gradient(models, steps)
        else:
            losses, gradients = self._one_by_one(models, steps)
        self._training_draws, self.node_losses = bool(self._generators), losses
        if (known := losses[~np.isnan(losses)]).size:  # a node that rests has none
            self._losses.append(float(known.mean()))
        return gradients

    def census(self) -> list[dict[str, Any]]:
        """What each task says of its data, for the report."""
        with self._for_evaluation:
            return [census(each, index, len(self.all)) for index, each in enumerate(self.all)]

    def take_loss(self) -> float | None:
        """The mean loss of the gradients since the last call."""
        losses, self._losses = self._losses, []
        return fmean(losses) if losses else None

    def evaluate(self, index: int, model: Model) -> Metrics:
        with self._for_evaluation, np.errstate(over="ignore", invalid="ignore"):
            return self.all[index].evaluate(model)

    def fleet_metrics(self, model: Model, nodes: Sequence[int]) -> Metrics:
        """The weighted mean of these nodes' metrics of one model."""
        nodes = [0] if self.shared_evaluation else nodes
        return mean_metrics([self.evaluate(i, model) for i in nodes], [*self.weights[[*nodes]]])

    def export(self, index: int, model: Model) -> dict[str, Array]:
        with self._for_evaluation:
            return self.all[index].export(model)

    def _make(self, index: int) -> Objective:
        fleet = self._fleet
        options = fleet.file.task.model_copy(deep=True).options  # a task may change its own
        node = NodeInfo(fleet.names[index], index, len(fleet.names), fleet.training.seed, options)
        ledger = Ledger(node.name, fleet.file.privacy) if fleet.file.privacy else None
        if not self._making_draws:
            with self._common:
                return Objective(make_task(fleet.task, node), node.name, ledger)
        generators = self._generators[index] = Generators(node.seed, index)
        with own_import(fleet.task, node.name, generators):
            objective = Objective(make_task(fleet.task, node), node.name, ledger)
            module = load_factory(fleet.task).__module__
            deciding = index == 0 and node.count > _ALWAYS_APART
            unused = deciding and fleet.task.kind != "flower" and generators.untouched()
        if unused and module in sys.modules:  # `own_import` drops one that the nodes cannot share
            self._making_draws, self._generators = False, {}
        return objective

    @contextmanager
    def _generators_of(self, index: int) -> Iterator[None]:
        """Enters a node's generators. One that has none keeps a fresh set only if it draws."""
        if known := self._generators.get(index) if self._training_draws else self._common:
            with known:
                yield
            return
        fresh = Generators(self._fleet.training.seed, index)
        with fresh:
            yield
            if not fresh.untouched():
                self._generators[index] = fresh

    def _one_by_one(self, models: Model, steps: LocalSteps) -> tuple[Array, Vector]:
        losses, gradients = np.empty(len(self.all)), np.empty_like(models.x)
        for index, objective in enumerate(self.all):
            try:
                with self._generators_of(index):
                    own = None if steps.correction is None else steps.correction[index]
                    losses[index], gradients[index] = objective.gradient(
                        row(models, index), replace(steps, correction=own)
                    )
            except DivergedError as error:
                raise NodeDivergedError(index, error) from None
        return losses, gradients


def row(models: Model, index: int) -> Model:
    """One node's model, as a view."""
    return Model(models.x[index], models.buffers[index], models.frozen)
