"""`beer-mesh`: the real members' step, of core/step/mesh.py. What they share is held once."""

import numpy as np

from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.simulate.vector.base import Algorithm, Setup
from beer_flwr.simulate.vector.objectives import row


class Mesh(Algorithm):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.common = Common(setup.recipe, setup.layout, row(setup.model, 0).copy())
        self.members = [Member(self.common, seed[0, ...]) for seed in setup.seeds[:, None]]
        self._by_name = np.argsort(setup.fleet.names)
        setup.traffic.count_offers(0)

    def step(self, lr: float) -> None:
        model, members, traffic = self.setup.model, self.members, self.setup.traffic
        for index, member in enumerate(members):
            model.x[index] = member.start().x
        corrections = [each for member in members if (each := member.correction()) is not None]
        gradients = self.gradients(self.local_steps(np.stack(corrections) if corrections else None))
        deltas = [
            member.publish(gradients[index], model.buffers[index], self.weights[index])
            for index, member in enumerate(members)
        ]
        kept = self.common.apply([deltas[index] for index in self._by_name], self.descend_all)
        self.standings = {}
        for index, part in zip(self._by_name.tolist(), kept, strict=True):
            members[index].settle(part)
            if standing := members[index].standing_after(part):
                self.standings[index] = standing
        model.x[:], model.buffers[:] = self.common.model.x, self.common.model.buffers
        traffic.count_mesh(deltas)
        if self.common.round == self.recipe.rounds:
            traffic.count_offers(self.common.round)

    def held_back(self, index: int) -> list[str]:
        return self.members[index].held_back()
