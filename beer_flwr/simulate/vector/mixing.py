"""Sums over every node's neighbours, in time and memory that follow the number of edges."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from beer_flwr.core import kernels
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
        links = _links(topology, names)
        self._batches = list(_batches(links, dimension))
        self._firsts = np.cumsum([0, *map(len, links)])
        self._neighbours = np.array([other for own in links for other in own], np.intp)
        self._weights = np.array([weight for own in links for weight in own.values()])
        # A row for each link. Until it is written to, it takes no memory.
        self._flows = np.zeros((len(self._neighbours), dimension), np.float32)
        self.public_buffers: Vector = np.zeros((topology.nodes, 0), np.float32)

    def mix(self, z: Vector) -> Vector:
        """A new array: `sum(w_j * (z_j - z))`."""
        return self._mix(z, z)

    def mix_buffers(self, buffers: Vector) -> Vector:
        return self._mix(self.public_buffers, buffers)

    def pull_model(self, total: Vector, public: Vector, factor: float) -> None:
        if kernels.compiled:
            theirs = _rows(public)[self._neighbours]
            kernels.compiled.add_pulls(
                total, public, self._firsts, theirs, None, self._weights, factor
            )
        else:
            total += np.float32(factor) * self.mix(public)

    pull_tracker = pull_model  # here the neighbours' copies are rows of the same array

    def advance_flows(self, v: Vector, g: Vector, gamma: float) -> None:
        if kernels.compiled:
            theirs, flows = _rows(g)[self._neighbours], _rows(self._flows)
            kernels.compiled.add_pulls(v, g, self._firsts, theirs, flows, gamma * self._weights)
            return
        rest = self._flows
        for batch in self._batches:
            pulls, count = batch.pulls(g, g, gamma), batch.neighbours.size
            flows, rest = rest[:count].reshape(pulls.shape), rest[count:]
            flows += pulls
            v[batch.nodes] += flows.sum(axis=0)

    def _mix(self, theirs: Vector, ours: Vector) -> Vector:
        total = np.empty_like(ours)
        for batch in self._batches:
            total[batch.nodes] = batch.pulls(theirs, ours).sum(axis=0)
        return total


def _rows(matrix: Vector) -> Array:
    """The address of each row."""
    return matrix.ctypes.data + matrix.strides[0] * np.arange(len(matrix), dtype=np.uintp)


def _links(topology: Topology, names: Sequence[str]) -> list[dict[int, float]]:
    """For each node its neighbours' weights, in the order of their names."""
    links: list[dict[int, float]] = [{} for _ in names]
    for (a, b), weight in topology.weights.items():
        links[a][b] = links[b][a] = weight
    return [dict(sorted(own.items(), key=lambda link: names[link[0]])) for own in links]


def _batches(links: list[dict[int, float]], dimension: int) -> Iterator[_Batch]:
    by_degree = defaultdict(list)
    for node, own in enumerate(links):
        by_degree[len(own)].append(node)
    for degree, alike in by_degree.items():
        size = max(1, _BATCH_VALUES // max(1, degree * dimension))
        for start in range(0, len(alike), size):
            nodes = alike[start : start + size]
            in_a_row = nodes[-1] - nodes[0] < len(nodes)  # then indexing need not copy
            yield _Batch(
                slice(nodes[0], nodes[-1] + 1) if in_a_row else np.array(nodes),
                np.array([list(links[node]) for node in nodes], np.intp).T.copy(),
                np.array([list(links[node].values()) for node in nodes]).T[..., None].copy(),
            )
