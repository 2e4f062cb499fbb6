"""Which place in the graph each Flower node takes, and which links the taken places have."""

from collections.abc import Sequence, Set

from beer_flwr.core.step.settings import Training, choose_route
from beer_flwr.core.topology import Edge, listed_topology, named_topology, normal_topology
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.schema import MAX_NODES
from beer_flwr.protocol.graph import Pair, groups, links_among, pair


class Seating:
    """A named graph grows with the fleet. An edge list says who may hear whom, and is fixed."""

    def __init__(self, graph: str | Sequence[Sequence[int | str]], seed: int) -> None:
        self._seed = seed
        self.name = normal_topology(graph) if isinstance(graph, str) else None
        if self.name is not None:
            kind = "complete" if self.name == "auto" else self.name.partition(":")[0]
            self.topology = named_topology(kind, 1, seed)  # a misspelling shows at once
            return
        ends = [end for edge in graph for end in edge]
        if not all(isinstance(end, int) and 0 <= end < MAX_NODES for end in ends):
            raise ConfigError("an edge list joins partition-ids, as in [[0, 1], [1, 2]].")
        count = 1 + max(map(int, ends), default=0)
        self.topology = listed_topology(graph, [f"partition {i}" for i in range(count)])

    @property
    def is_listed(self) -> bool:
        return self.name is None

    def choose(self, training: Training, nodes: int) -> str:
        """Plans the graph for the fleet's first nodes, and returns its algorithm."""
        algorithm, self.name = choose_route(training, self.name, nodes)
        self.plan(nodes)
        return algorithm

    def plan(self, nodes: int) -> None:
        if self.name is not None:
            self.topology = named_topology(self.name, nodes, self._seed)

    def fits(self, partition: int | None, taken: Set[int]) -> bool:
        return partition in range(self.topology.nodes) and partition not in taken

    def other_seat(self, taken: Set[int]) -> int:
        """For a node whose partition-id names no free seat."""
        if self.is_listed:
            raise ConfigError(
                "the topology is an edge list, so each node needs its own partition-id "
                f"from 0 to {self.topology.nodes - 1} in its node config."
            )
        if len(taken) == self.topology.nodes:
            self.plan(len(taken) + 1)
        return min(set(range(self.topology.nodes)) - taken)

    def links(self, taken: Set[int]) -> dict[Edge, float]:
        """In both directions."""
        links = {(int(a), int(b)): weight for (a, b), weight in self._links(taken).items()}
        return links | {(b, a): weight for (a, b), weight in links.items()}

    def main_group(self, taken: Set[int], trained: Set[int]) -> set[int]:
        """The connected group with the most seats of `trained`, and then with the most seats."""
        found = [set(map(int, g)) for g in groups(set(map(str, taken)), self._links(taken))]
        return max(found, key=lambda group: (len(group & trained), len(group)), default=set())

    def _links(self, taken: Set[int]) -> dict[Pair, float]:
        planned = {pair(str(a), str(b)): w for (a, b), w in self.topology.weights.items()}
        return links_among(set(map(str, taken)), planned, bridge=not self.is_listed)
