"""Learners joined by real per-link state, stepped in one loop with no protocol between them."""

import numpy as np

from beer_flwr.core.layout import Layout, Model
from beer_flwr.core.links import Neighbour, Neighbours
from beer_flwr.core.random import node_seed
from beer_flwr.core.step import Learner, sgd


def run_in_lockstep(topology, training, x0, gradient):
    """Every node's final model. `gradient` takes a node's index and its model."""
    layout = Layout.flat(len(x0))
    recipe = training.resolve(layout, topology.nodes, topology.spectrum)
    nothing = np.zeros(0, np.float32)
    learners = [
        Learner(
            recipe,
            layout,
            Model(np.array(x0, np.float32), nothing, {}),
            momentum=recipe.node_momentum(),
            seeds=node_seed(recipe.seed, index),
        )
        for index in range(topology.nodes)
    ]
    copies = [{} for _ in learners]
    for (a, b), weight in topology.weights.items():
        for own, other in ((a, b), (b, a)):
            h, g = learners[other].h.copy(), learners[other].g.copy()
            copies[own][other] = Neighbour(weight, 0, h, g, nothing)

    for round_ in range(1, recipe.last_round + 1):
        descend = sgd(recipe.base_lr() * recipe.lr_factor(round_))
        deltas = [
            learner.train(
                Neighbours(own.values()), np.float32(gradient(i, learner.model.x)), descend
            )
            if round_ <= recipe.rounds
            else learner.gossip(Neighbours(own.values()))
            for i, (learner, own) in enumerate(zip(learners, copies, strict=True))
        ]
        for own in copies:
            for other, neighbour in own.items():
                neighbour.absorb(deltas[other], learners[other].compressors[round_])
    return np.array([learner.model.x for learner in learners])
