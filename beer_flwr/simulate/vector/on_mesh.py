"""`beer-mesh`: the real nodes' members and aggregators. What all of them share is held once."""

import numpy as np

from beer_flwr.core.layout import Vector
from beer_flwr.core.step.aggregation import Aggregator, Input
from beer_flwr.core.step.clipping import FEWEST_TO_JUDGE
from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.core.topology import mesh_tree
from beer_flwr.simulate.vector.base import Algorithm, Setup
from beer_flwr.simulate.vector.objectives import row


class Mesh(Algorithm):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        recipe, layout, fleet = setup.recipe, setup.layout, setup.fleet
        self.common = Common(recipe, layout, row(setup.model, 0).copy())
        seeds = [seed[0, ...] for seed in setup.seeds[:, None]]
        self.members = [Member(self.common, seed) for seed in seeds]
        self._index = {name: index for index, name in enumerate(fleet.names)}
        self._children = mesh_tree(fleet.names, fleet.file.fleet.aggregators)
        self._aggregators = {
            name: Aggregator(recipe, layout, seeds[self._index[name]]) for name in self._children
        }
        parents = np.full(len(seeds), -1)
        for name, children in self._children.items():
            parents[[self._index[child] for child in children]] = self._index[name]
            setup.traffic.aggregates[self._index[name]] = True
        for name, aggregator in self._aggregators.items():
            aggregator.has_parent = bool(parents[self._index[name]] >= 0)
        setup.traffic.open_log(parents)

    def step(self, lr: float) -> None:
        model, members, common = self.setup.model, self.members, self.common
        for index, member in enumerate(members):
            model.x[index] = member.start().x
        gradients = self.gradients(self.local_steps(self._corrections()))
        deltas = [
            member.publish(gradients[index], model.buffers[index], self.weights[index])
            for index, member in enumerate(members)
        ]
        handed: list[Input] = [*deltas]  # up the tree. A sum takes the place of a delta
        self.standings = {}
        for name, aggregator in reversed(self._aggregators.items()):
            below = sorted([name, *self._children[name]])
            inputs = {each: handed[self._index[each]] for each in below}
            if len(inputs) < FEWEST_TO_JUDGE:
                aggregator.typical = common.typical
            total, kept = aggregator.sum(common.round + 1, inputs, 0)
            for each, share in kept.items():
                if each == name or each not in self._aggregators:
                    index = self._index[each]
                    members[index].settle(deltas[index], share)
                    if standing := members[index].standing_after(share):
                        self.standings[index] = standing
            handed[self._index[name]] = total
        common.apply(total, self.descend_all)
        if total.fades:
            for member in members:
                member.fade()
            for aggregator in self._aggregators.values():
                aggregator.fade(1)
        model.x[:], model.buffers[:] = common.model.x, common.model.buffers
        self.setup.traffic.count_mesh(handed, total)

    def held_back(self, index: int) -> list[str]:
        return self.members[index].held_back()

    def _corrections(self) -> Vector | None:
        corrections = None
        for index, member in enumerate(self.members):
            if (own := member.correction()) is not None:
                corrections = np.zeros_like(self.x) if corrections is None else corrections
                corrections[index] = own
        return corrections
