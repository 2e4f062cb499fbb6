"""A neighbour on a graph, which has a public state of its own."""

from dataclasses import replace

from beer_flwr.conformance.client.graph.mirror import GraphMirror, Mean, Public
from beer_flwr.conformance.client.mirror import Delta, checksum
from beer_flwr.conformance.client.neighbour import Neighbour
from beer_flwr.conformance.client.sealing import Process


class GraphNeighbour(Neighbour):
    _mirror: GraphMirror

    def __init__(self, name: str, link: int, mirror: GraphMirror, process: Process) -> None:
        super().__init__(name, link, mirror, process)
        if mirror.recipe.closes:
            self.entry.kin = self.entry.KIN_CHILD
        h = self.noise(mirror.x.size)
        h[::7] = -0.0  # a sparse payload must turn these into 0.0
        g = self.noise(h.size * mirror.recipe.tracking)
        self.first = Public(h, g, self.noise(mirror.b.size), self.examples)
        self.publics: dict[int, Public] = {}
        self.probed = False  # by the subject
        self.told_size = False
        self.means: dict[int, Mean] = {}  # what it has sent, by era

    @property
    def start(self) -> int | None:
        if self.offer is None or self.subject_offer is None:
            return None
        return max(self.offer.round, self.subject_offer.round)

    def counts_in(self, round_: int) -> bool:
        return self.start is not None and self.start < round_

    def _publish(self, delta: Delta) -> Delta:
        self.told_size = True
        new = self.publics[delta.round] = self._mirror.after(self.publics[delta.round - 1], delta)
        return replace(delta, checksum=checksum(new.h, new.g))
