"""Sums over every node's neighbours, in time and memory that follow the number of edges."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from beer_flwr.core.layout import Array, Vector
from beer_flwr.core.topology import Topology

_BATCH_VALUES = 1 << 16  # a batch's differences should stay in the processor's cache


@dataclass(frozen=True)
class _Batch:
    """Some nodes of one degree. Row `k` of the two tables is about each one's `k`th neighbour."""

    nodes: Array | slice
    neighbours: Array
    weights: Array

    def pulls(self, theirs: Vector, ours: Vector, gamma: float = 1) -> Vector:
        differences: Vector = theirs.take(self.neighbours, axis=0)
        differences -= ours[self.nodes]
        differences *= (gamma * self.weights).astype(np.float32)
        return differences


class Mixer:
    """The Neighbourhood of all nodes at once.

    It rounds as a real node does: a flow for each link, and sums in the order of the neighbours'
    names. One summed flow a node would be smaller, but in float32 it drifts.
    """

    def __init__(self, topology: Topology, names: Sequence[str], dimension: int) -> None:
        self._batches = list(_batches(topology, names, dimension))
        self._flows: list[Vector] = []
        self.public_buffers: Vector = np.zeros((topology.nodes, 0), np.float32)

    def mix_model(self, h: Vector) -> Vector:
        return self._mix(h, h)

    def mix_buffers(self, buffers: Vector) -> Vector:
        return self._mix(self.public_buffers, buffers)

    def advance_flows(self, g: Vector, gamma: float) -> Vector:
        self._flows = self._flows or [
            np.zeros((*batch.neighbours.shape, g.shape[-1]), np.float32) for batch in self._batches
        ]
        total = np.empty_like(g)
        for batch, flows in zip(self._batches, self._flows, strict=True):
            flows += batch.pulls(g, g, gamma)
            total[batch.nodes] = flows.sum(axis=0)
        return total

    def _mix(self, theirs: Vector, ours: Vector) -> Vector:
        total = np.empty_like(ours)
        for batch in self._batches:
            total[batch.nodes] = batch.pulls(theirs, ours).sum(axis=0)
        return total


def _batches(topology: Topology, names: Sequence[str], dimension: int) -> Iterator[_Batch]:
    links: list[dict[int, float]] = [{} for _ in names]
    for (a, b), weight in topology.weights.items():
        links[a][b] = links[b][a] = weight
    by_degree = defaultdict(list)
    for node, own in enumerate(links):
        by_degree[len(own)].append(node)
    for degree, alike in by_degree.items():
        size = max(1, _BATCH_VALUES // max(1, degree * dimension))
        for start in range(0, len(alike), size):
            nodes = alike[start : start + size]
            rows = {node: sorted(links[node], key=names.__getitem__) for node in nodes}
            weights = [[links[node][other] for other in row] for node, row in rows.items()]
            in_a_row = nodes[-1] - nodes[0] < len(nodes)  # then indexing need not copy
            yield _Batch(
                slice(nodes[0], nodes[-1] + 1) if in_a_row else np.array(nodes),
                np.array(list(rows.values()), np.intp).T.copy(),
                np.array(weights).T[..., None].copy(),
            )
