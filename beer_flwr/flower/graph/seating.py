"""Which place in the graph each Flower node takes, and which links the taken places have."""

from collections.abc import Sequence, Set

from beer_flwr.core.topology import listed_topology, named_topology
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.schema import MAX_NODES
from beer_flwr.protocol.graph import Pair, groups, links_among, pair


class Seating:
    """A named graph grows with the fleet. An edge list says who may hear whom, and is fixed."""

    def __init__(self, graph: str | Sequence[Sequence[int | str]], seed: int) -> None:
        self._seed, self._name = seed, graph if isinstance(graph, str) else None
        if isinstance(graph, str):
            self.topology = named_topology(graph.partition(":")[0], 1, seed)
            return
        ends = [end for edge in graph for end in edge]
        if not all(isinstance(end, int) and 0 <= end < MAX_NODES for end in ends):
            raise ConfigError("an edge list joins partition-ids, as in [[0, 1], [1, 2]].")
        count = 1 + max(map(int, ends), default=0)
        self.topology = listed_topology(graph, [f"partition {i}" for i in range(count)])

    def plan(self, nodes: int) -> None:
        if self._name:
            self.topology = named_topology(self._name, nodes, self._seed)

    def seat(self, partition: int | None, taken: Set[int]) -> int | None:
        """The one that the partition names, or else any. In an edge list there is no other."""
        if partition in range(self.topology.nodes) and partition not in taken:
            return partition
        if len(taken) == self.topology.nodes:
            self.plan(len(taken) + 1)
        return min(set(range(self.topology.nodes)) - taken) if self._name else None

    def links(self, taken: Set[int]) -> dict[Pair, float]:
        planned = {pair(str(a), str(b)): w for (a, b), w in self.topology.weights.items()}
        return links_among(set(map(str, taken)), planned, bridge=bool(self._name))

    def main_group(self, taken: Set[int], trained: Set[int]) -> set[int]:
        """The connected group with the most seats of `trained`, and then with the most seats."""
        found = [set(map(int, g)) for g in groups(set(map(str, taken)), self.links(taken))]
        return max(found, key=lambda group: (len(group & trained), len(group)), default=set())
