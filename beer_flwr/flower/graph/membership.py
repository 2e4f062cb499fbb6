"""Which Flower nodes are members of the graph, and at which of its positions.

A node takes the position that its partition-id names. A named graph also has room for any other
node, and grows with the fleet. An edge list says who may hear whom, and so is fixed.
"""

import time
from collections.abc import Sequence
from logging import INFO, WARNING

from flwr.common import log

from beer_flwr.core.topology import Topology, listed_topology, named_topology
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.schema import MAX_NODES
from beer_flwr.flower.graph.messages import QUERY, Instruction, Response
from beer_flwr.flower.graph.transport import Transport
from beer_flwr.flower.grid.server import WRAP_HINT
from beer_flwr.protocol.backoff import Backoff
from beer_flwr.protocol.graph import Pair, groups, links_among, pair

GraphSetting = str | Sequence[Sequence[int | str]]
"""A topology's name, or a list of edges."""

# What a plain ClientApp of each API says to our first message.
_FLOWERS_REFUSALS = ("No query function registered", f"Invalid message type: {QUERY}")
_NO_POSITION = "the topology is an edge list, so each node needs a partition-id of its own in it."


def first_topology(graph: GraphSetting, seed: int) -> Topology:
    """The topology while the fleet's size is unknown: the edge list's, or one of a single node."""
    if isinstance(graph, str):
        return named_topology(graph.partition(":")[0], 1, seed)
    ends = [end for edge in graph for end in edge]
    if not all(isinstance(end, int) and 0 <= end < MAX_NODES for end in ends):
        raise ConfigError("an edge list joins partition-ids, as in [[0, 1], [1, 2]].")
    return listed_topology(
        graph, [f"partition {i}" for i in range(1 + max(map(int, ends), default=0))]
    )


class GraphMembership:
    """Gives each connected node a position in the graph, which `positions` has by its node id.

    Round 1 waits up to `grace` seconds for all nodes.
    """

    def __init__(self, graph: GraphSetting, seed: int, transport: Transport, grace: float) -> None:
        self.topology = first_topology(graph, seed)
        self.positions: dict[int, int] = {}
        self.last_failure = "the fleet", Response(reason="no node is connected")
        self.backoff: Backoff[int] = Backoff()
        self._graph, self._seed, self._transport, self._grace = graph, seed, transport, grace
        self._hellos: dict[int, Response] = {}

    def update(self, round_: int) -> None:
        """Drops the members that are gone, and admits the connected nodes that are not barred."""
        for node in self.positions.keys() - (connected := self._transport.connected()):
            self.drop(node, Response(reason="it is no longer connected"), round_)
        self.backoff.release(round_)
        waiting = connected - {*self.positions, *(self.backoff.barred if self.positions else ())}
        greeted, trained = self._greet(waiting, round_), set(self.positions.values())
        if round_ == 1:
            waiting = self._await_all(connected)
        partitions = {node: self._hellos[node].partition for node in waiting & self._hellos.keys()}
        free = set(range(self.topology.nodes)) - trained
        # Those whose own position is free come first, so that no other takes it.
        for node in sorted(
            partitions, key=lambda n: (partitions[n] not in free, partitions[n] or 0, n)
        ):
            # A restarted node may arrive before its former self is missed, so it waits a round.
            if not (partitions[node] in trained and node in greeted):
                self._place(node, partitions[node], round_)
        self._keep_one_part(trained)

    def drop(self, node: int, cause: Response, round_: int) -> None:
        """Goes on without a node, which is barred for twice as many rounds as the last time."""
        log(WARNING, "BEER: going on without %s: %s", self.label(node), cause.reason)
        self.last_failure = self.label(node), cause
        self.positions.pop(node, None)
        # Flower lists a dead node for a while. It must speak again before it can claim a position.
        self._hellos.pop(node, None)
        self.backoff.strike(node, round_, 1)

    def label(self, node: int) -> str:
        partition = self._hellos.get(node, Response()).partition
        return f"node {node}" + ("" if partition is None else f" (partition {partition})")

    def links(self) -> dict[int, dict[int, float]]:
        """For each position that is taken, the weights of its links by their other ends."""
        links: dict[int, dict[int, float]] = {position: {} for position in self.positions.values()}
        for (a, b), weight in self._weights().items():
            links[int(a)][int(b)] = links[int(b)][int(a)] = weight
        return links

    def _weights(self) -> dict[Pair, float]:
        """The links between the positions that are taken. A named graph's gaps are bridged."""
        planned = {pair(str(a), str(b)): w for (a, b), w in self.topology.weights.items()}
        taken = {*map(str, self.positions.values())}
        return links_among(taken, planned, bridge=isinstance(self._graph, str))

    def _greet(self, nodes: set[int], round_: int) -> set[int]:
        """Asks those that are not known yet for their partition, and returns them."""
        new = dict.fromkeys(nodes - self._hellos.keys(), (QUERY, Instruction(kind="hello").write()))
        for node, (response, _, _) in self._transport.ask("other", new).items():
            self._hellos[node] = response
            if response.failure:
                unwrapped = any(refusal in response.reason for refusal in _FLOWERS_REFUSALS)
                self.drop(node, Response(reason=WRAP_HINT) if unwrapped else response, round_)
        return set(new)

    def _await_all(self, connected: set[int]) -> set[int]:
        """Waits a while for the nodes that `num-partitions` promises, and sizes the graph."""
        promised = max((hello.partitions or 0 for hello in self._hellos.values()), default=0)
        deadline = time.monotonic() + self._grace
        while len(now := self._transport.connected()) < promised and time.monotonic() < deadline:
            log(INFO, "BEER: Waiting for more nodes: %d here, of %d.", len(now), promised)
            time.sleep(min(1, self._grace))
        self._greet(now - connected, 1)
        if here := len(now & self._hellos.keys()):  # a graph that is mostly gaps would mix badly
            self._resize(promised if here <= promised <= 2 * here else here)
        return now

    def _resize(self, nodes: int) -> None:
        if isinstance(self._graph, str):
            self.topology = named_topology(self._graph, nodes, self._seed)

    def _place(self, node: int, partition: int | None, round_: int) -> None:
        """Gives a node its partition's position, or on a named graph else the first free one."""
        if len(self.positions) == self.topology.nodes:
            self._resize(len(self.positions) + 1)
        free = set(range(self.topology.nodes)) - set(self.positions.values())
        if partition in free or isinstance(self._graph, str):
            self.positions[node] = partition if partition in free else min(free)
        else:
            self.drop(node, Response(reason=_NO_POSITION), round_)

    def _keep_one_part(self, trained: set[int]) -> None:
        """Keeps the connected part with the most positions of `trained`, and then the largest."""
        named = groups({*map(str, self.positions.values())}, self._weights())
        parts = sorted(({*map(int, group)} for group in named), key=min)
        main = max(parts, key=lambda part: (len(part & trained), len(part)), default=set())
        for node in [node for node, position in self.positions.items() if position not in main]:
            log(WARNING, "BEER: %s waits: no edge leads to it.", self.label(node))
            del self.positions[node]
