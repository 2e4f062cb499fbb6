"""Nodes with their real state, stepped in one loop with no protocol between them."""

from collections import Counter
from dataclasses import replace

import numpy as np

from beer_flwr.core.layout import Layout, Model
from beer_flwr.core.random import node_seed
from beer_flwr.core.step.aggregation import Aggregator
from beer_flwr.core.step.closing import Closing
from beer_flwr.core.step.guard import size_of
from beer_flwr.core.step.links import Learner, Links, Neighbour
from beer_flwr.core.step.mesh import FADE_ROUNDS, Common, Member, stale_rounds
from beer_flwr.core.step.settings import Preferences, resolve
from beer_flwr.core.step.stages import sgd
from beer_flwr.protocol.graph import pair, spanning_tree

NOTHING = np.zeros(0, np.float32)


def recipe_for(training, topology, layout, **preferences):
    training = replace(training, algorithm=training.algorithm or "beer")
    return resolve(training, Preferences(**preferences), topology.nodes, topology.spectrum, layout)


def run_in_lockstep(topology, training, x0, gradient, weights=None, **preferences):
    """Every node's final model. `gradient` takes a node's index and its model.

    `weights` takes a node's index and the round.
    """
    layout = Layout.flat(len(x0))
    recipe = recipe_for(training, topology, layout, **preferences)
    models = [Model(np.array(x0, np.float32), NOTHING, {}) for _ in range(topology.nodes)]
    run = _on_the_mesh if recipe.mesh else _on_a_graph
    run(topology, recipe, layout, models, gradient, weights or (lambda node, round_: 1.0))
    return np.array([model.x for model in models])


class Mesh:
    """Up to 33 members and their aggregator. All share one `Common`."""

    def __init__(self, recipe, layout, model, nodes):
        self.common = Common(recipe, layout, model)
        self.members = [Member(self.common, node_seed(recipe.seed, i)) for i in range(nodes)]
        self.aggregator = Aggregator(recipe, layout, node_seed(recipe.seed, 0))

    def publish(self, index, gradient, weight=1.0):
        member = self.members[index]
        return member.publish(
            np.array(gradient(index, member.start().x), np.float32), NOTHING, weight
        )

    def take(self, deltas, absent_weight=0, fades=False):
        """Takes a round from deltas by index. Returns the sum and the share kept of each."""
        common = self.common
        total, kept = self.aggregator.sum(common.round + 1, deltas, absent_weight, fades=fades)
        for index, delta in deltas.items():
            self.members[index].settle(delta, kept[index])
        common.apply(total, sgd(common.recipe.lr))
        self.aggregator.fade(total.fades)
        for member in self.members:
            member.fade()
        return total, kept

    def run(self, gradient, is_away=lambda index, round_: False, slowness=None):
        """All rounds, with fading as the coordinator asks for it. Returns the final model.

        `slowness` maps a member to the rounds that each of its gradients takes.
        """
        recipe, fade_until = self.common.recipe, 0
        away, begun = Counter(), {}
        for round_ in range(self.common.round + 1, recipe.rounds + 1):
            deltas, late = {}, 0
            for index, member in enumerate(self.members):
                away[index] = (away[index] + 1) * is_away(index, round_)
                if away[index] == stale_rounds(recipe):
                    fade_until = round_ + FADE_ROUNDS
                if away[index]:
                    continue
                if index not in begun:
                    begun[index] = round_, np.array(gradient(index, member.start().x), np.float32)
                if (missed := round_ - begun[index][0]) + 1 < (slowness or {}).get(index, 1):
                    late += member.weight
                else:
                    deltas[index] = member.publish(begun.pop(index)[1], NOTHING, 1, missed)
            self.take(deltas, late, fades=round_ <= fade_until)
        return self.common.model.x


def _on_the_mesh(topology, recipe, layout, models, gradient, weights):
    mesh, nodes = Mesh(recipe, layout, models[0], topology.nodes), range(topology.nodes)
    for round_ in range(1, recipe.rounds + 1):
        mesh.take({i: mesh.publish(i, gradient, weights(i, round_)) for i in nodes})
    models[:] = [models[0]] * topology.nodes


def _on_a_graph(topology, recipe, layout, models, gradient, weights):
    learners = [
        Learner(recipe, layout, model, seeds=node_seed(recipe.seed, i), weight=weights(i, 1))
        for i, model in enumerate(models)
    ]
    copies = [{} for _ in learners]
    for (a, b), weight in topology.weights.items():
        for own, other in ((a, b), (b, a)):
            copies[own][other] = Neighbour(weight, learners[other].public.snapshot())

    def links(index):
        return Links.of(learners[index].public, [n for _, n in sorted(copies[index].items())])

    for round_ in range(1, recipe.rounds + 1):
        gradients = [np.float32(gradient(i, model.x)) for i, model in enumerate(models)]
        for own in copies if round_ == 1 else []:
            for other, neighbour in own.items():
                neighbour.probe = size_of(gradients[other])
        deltas = [
            learner.train(links(i), gradients[i], weights(i, round_), sgd(recipe.lr))
            for i, learner in enumerate(learners)
        ]
        for index, learner in enumerate(learners):
            for other, neighbour in copies[index].items():
                neighbour.public.absorb(deltas[other], learner.compressors)
            if recipe.mix_after:
                learner.mix(links(index))
    if recipe.closes:
        _close(topology, Closing(layout), learners)


def _close(topology, closing, learners):
    tree = spanning_tree(pair(f"{a:05}", f"{b:05}") for a, b in topology.edges)
    parents = {int(child): int(parent) for child, parent in tree.items()}

    def children(node):
        return sorted(child for child, parent in parents.items() if parent == node)

    def up(node):
        own, below = learners[node], [(up(c), learners[c].public.h) for c in children(node)]
        return closing.gather(own.model, own.public.weight, own.public.h, below)

    def down(node, final, its_h):
        own = learners[node]
        final, _ = closing.adopt(own.model, final, its_h, own.public.h)
        for child in children(node):
            down(child, final, own.public.h)

    root = next(iter(parents.values()))
    down(root, up(root), learners[root].public.h)
