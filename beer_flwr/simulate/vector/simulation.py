"""A fleet in memory, a round at a time."""

from typing import Any

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.layout import Model
from beer_flwr.core.recipe import ALGORITHMS
from beer_flwr.core.step import diverged
from beer_flwr.errors import DivergedError
from beer_flwr.fleet.config import Fleet
from beer_flwr.simulate.vector.algorithms import IMPLEMENTATIONS, OnGraph, Setup
from beer_flwr.simulate.vector.memory import Budget
from beer_flwr.simulate.vector.mixing import Mixer
from beer_flwr.simulate.vector.objectives import Objectives
from beer_flwr.simulate.vector.traffic import Traffic
from beer_flwr.tasks.stacked import NodeDivergedError


class Simulation:
    """`models.x` has a row for each node, which `step` moves in place."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        topology, training = fleet.topology, fleet.training
        self.objectives = Objectives(fleet)
        first = self.objectives.first
        self.layout = layout = first.layout
        self.recipe = recipe = training.resolve_any(layout, topology.nodes, topology.spectrum)
        self.objectives.make_the_rest(recipe, Budget(recipe, layout, topology).check)

        self.lr = recipe.base_lr(first.lr)
        self.server = ALGORITHMS[training.algorithm].server
        self.models = Model(
            np.tile(first.initial.x, (topology.nodes, 1)),
            np.tile(first.initial.buffers, (topology.nodes, 1)),
            first.initial.frozen,
        )
        self.algorithm = IMPLEMENTATIONS[training.algorithm](
            Setup(
                recipe,
                layout,
                self.models,
                self.objectives.gradients,
                Mixer(topology, fleet.names, layout.size()),
                seeds=random.outputs(np.array(recipe.seed, np.uint64), topology.nodes),
                momentum=recipe.node_momentum(first.momentum),
                squarm_threshold=fleet.file.training.squarm_threshold,
            )
        )
        self.traffic = Traffic(recipe, layout, topology, server=self.server)

    def step(self) -> float | None:
        """Takes the next round. Returns the nodes' mean loss, which a closing round lacks."""
        algorithm, loss = self.algorithm, None
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                if algorithm.round < self.recipe.rounds:
                    self.objectives.begin_round(algorithm.round + 1)
                    algorithm.train(self.lr * self.recipe.lr_factor(algorithm.round + 1))
                    loss = self.objectives.take_loss()
                else:
                    assert isinstance(algorithm, OnGraph)
                    algorithm.gossip()
        except DivergedError as error:
            raise self._explained(error) from None
        self.traffic.count(algorithm.round, algorithm.payloads, algorithm.senders)
        return loss

    def mean_model(self) -> Model:
        x, buffers = (
            values.mean(axis=0, dtype=np.float64).astype(np.float32)
            for values in (self.models.x, self.models.buffers)
        )
        return Model(x, buffers, self.models.frozen)

    def settings(self) -> dict[str, Any]:
        first = self.objectives.first
        settings = self.fleet.settings(self.recipe.as_run(first.lr, first.momentum))
        if self.fleet.training.algorithm == "squarm":
            settings["squarm_threshold"] = self.algorithm.setup.squarm_threshold
        if self.server:
            settings["topology"] = "server"
            del settings["spectral_gap"], settings["gamma"]
        return settings

    def _explained(self, error: DivergedError) -> DivergedError:
        round_, setting = self.algorithm.round + 1, f"training.lr (now {self.lr:g})"
        if self.server:
            return DivergedError(f"the run diverged in round {round_}: {error}. Lower {setting}.")
        worst = int(np.abs(self.models.x).max(axis=1).argmax())  # NaN counts as the largest
        index = error.index if isinstance(error, NodeDivergedError) else worst
        return diverged(self.fleet.names[index], round_, error, self.recipe, setting)
