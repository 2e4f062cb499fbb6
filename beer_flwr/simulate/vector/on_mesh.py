"""`beer-mesh`: the real nodes' members and aggregators. What all of them share is held once."""

import numpy as np

from beer_flwr.core.layout import Vector
from beer_flwr.core.step.aggregation import Aggregator, Input
from beer_flwr.core.step.clipping import FEWEST_TO_JUDGE
from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.core.tree import grow_tree
from beer_flwr.simulate.vector.base import Algorithm, Setup
from beer_flwr.simulate.vector.objectives import row


class Mesh(Algorithm):
    """All nodes are present in every round, in the tree with which a real fleet would start."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        recipe, layout, fleet = setup.recipe, setup.layout, setup.fleet
        self.common = Common(recipe, layout, row(setup.model, 0).copy())
        seeds = [seed[0, ...] for seed in setup.seeds[:, None]]
        self.members = [Member(self.common, seed) for seed in seeds]
        index = {name: place for place, name in enumerate(fleet.names)}
        eligible = sorted(fleet.file.fleet.aggregators or fleet.names)
        leader = min(eligible, key=index.__getitem__)
        chosen, parents = grow_tree(fleet.names, [leader], eligible, {})
        # Each comes after its children, and so the leader is the last.
        self._aggregators = {
            index[n]: Aggregator(recipe, layout, seeds[index[n]]) for n in chosen[::-1]
        }
        # The nodes whose inputs each one sums, in the order of their names.
        self._below: dict[int, list[int]] = {place: [] for place in self._aggregators}
        for name in sorted(fleet.names):
            if index[name] in self._below:
                self._below[index[name]].append(index[name])
            if name in parents:
                self._below[index[parents[name]]].append(index[name])
        for name in chosen[1:]:
            self._aggregators[index[name]].has_parent = True
        setup.traffic.open_log(np.array([index.get(parents.get(n, ""), -1) for n in fleet.names]))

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
        for place, aggregator in self._aggregators.items():
            inputs = {str(index): handed[index] for index in self._below[place]}
            if len(inputs) < FEWEST_TO_JUDGE:
                aggregator.typical = common.typical
            total, kept = aggregator.sum(common.round + 1, inputs, 0)
            for index, share in zip(self._below[place], kept.values(), strict=True):
                if handed[index] is deltas[index]:
                    members[index].settle(deltas[index], share)
                    if standing := members[index].standing_after(share):
                        self.standings[index] = standing
            handed[place] = total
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
