"""A fleet in memory, a round at a time."""

from typing import Any

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.layout import Model
from beer_flwr.core.step.guard import Standing
from beer_flwr.core.step.settings import ALGORITHMS, Recipe, require_examples, resolve
from beer_flwr.errors import BadDataError, DivergedError
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.schema import BASELINE_KEYS
from beer_flwr.report.health import Health
from beer_flwr.simulate.vector.algorithms import IMPLEMENTATIONS
from beer_flwr.simulate.vector.base import Setup, mean_of
from beer_flwr.simulate.vector.memory import memory_check
from beer_flwr.simulate.vector.objectives import Objectives
from beer_flwr.simulate.vector.traffic import TrafficCounter
from beer_flwr.tasks.stacked import NodeDivergedError


class Simulation:
    """A fleet's tasks and its algorithm. `models` has a row for each node, which `step` moves."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        topology, training = fleet.topology, fleet.training
        self.objectives = Objectives(fleet)
        first = self.objectives.first
        self.layout = layout = first.layout

        def resolved() -> Recipe:
            preferences = self.objectives.preferences
            return resolve(training, preferences, topology.nodes, topology.spectrum, layout)

        self.objectives.make_the_rest(memory_check(resolved(), layout, topology))
        self.recipe = recipe = resolved()  # now that every node has had its say
        self.objectives.prepare(recipe)
        require_examples(self.objectives.weigh(recipe))

        assert training.algorithm
        self.server = ALGORITHMS[training.algorithm].server
        self.traffic = TrafficCounter(recipe, layout, topology)
        self.models = Model(
            np.tile(first.initial.x, (topology.nodes, 1)),
            np.tile(first.initial.buffers, (topology.nodes, 1)),
            first.initial.frozen,
        )
        seeds = random.outputs(np.array(recipe.seed, np.uint64), topology.nodes)
        setup = Setup(fleet, recipe, layout, self.models, self.objectives, self.traffic, seeds)
        self.algorithm = IMPLEMENTATIONS[training.algorithm](setup)

    def step(self) -> float | None:
        """Takes the next round. Returns the nodes' mean loss, which the closing round lacks."""
        algorithm, number = self.algorithm, self.algorithm.round + 1
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                if algorithm.round == self.recipe.rounds:
                    algorithm.close()
                else:
                    self.objectives.begin_round(number)
                    algorithm.train()
        except DivergedError as error:
            raise self._explained(error) from None
        self.objectives.end_round(self.recipe, number, self.models)
        return self.objectives.take_loss()

    def result(self, index: int) -> dict[str, Any]:
        """What the run has counted for one node, as fields of a NodeSummary."""
        algorithm, objective = self.algorithm, self.objectives.all[index]
        return {
            "name": objective.name,
            "bytes_sent": int(self.traffic.sent[index]),
            "bytes_received": int(self.traffic.received[index]),
            "closing_bytes_sent": int(self.traffic.closing_sent[index]),
            "aggregates": bool(self.traffic.aggregates[index]),
            "rounds_trained": int(algorithm.rounds_trained[index]),
            "held_back": algorithm.held_back(index),
            "drift": algorithm.drifts.get(index),
            "health": Health(
                clipped_rounds=algorithm.tally[index, Standing.CLIPPED],
                aside_rounds=algorithm.tally[index, Standing.ASIDE],
                skipped_batches=objective.bad_batches.count,
                epsilon=objective.ledger.epsilon if objective.ledger else None,
            ),
            "privacy_history": objective.ledger.history if objective.ledger else [],
        }

    def mean_model(self) -> Model:
        models, weights = self.models, self.objectives.weights
        return Model(mean_of(models.x, weights), mean_of(models.buffers, weights), models.frozen)

    def settings(self) -> dict[str, Any]:
        """The run's settings for its summary, with the value that each "auto" became."""
        settings = self.fleet.settings(self.recipe.settings())
        if key := BASELINE_KEYS.get(self.fleet.training.algorithm or ""):
            settings[key] = getattr(self.fleet.file.training, key)
        if self.server:
            settings["topology"] = "server"
            del settings["spectral_gap"], settings["gamma"]
        return settings

    def _explained(self, error: DivergedError) -> DivergedError:
        """The error with the round, the node that is most likely at fault, and what to lower."""
        round_, setting = self.algorithm.round + 1, self.objectives.first.lr_setting(self.recipe)
        index = int(np.abs(self.models.x).max(axis=1).argmax())  # NaN counts as the largest
        if isinstance(error, NodeDivergedError):
            index, error = error.index, error.symptom
        if self.server and not isinstance(error, BadDataError):
            return DivergedError(f"the run diverged in round {round_}: {error}. Lower {setting}.")
        name, odd = self.fleet.names[index], [*self.algorithm.standings] == [index]
        return self.recipe.diverged(name, round_, error, setting, odd_one_out=odd)
