"""Communication graphs, their mixing weights and their spectra."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from beer_flwr.core.spectrum import Spectrum, metropolis_spectrum
from beer_flwr.errors import ConfigError, suggestion

Edge = tuple[int, int]

MAX_EDGES = 2_000_000
_RANDOM_TRIES = 100
_MAX_CHOSEN_ENDS = 400


@dataclass(frozen=True)
class Topology:
    """A connected, undirected graph over nodes `0 .. nodes - 1`. Edges are sorted pairs."""

    nodes: int
    edges: tuple[Edge, ...]

    @cached_property
    def weights(self) -> dict[Edge, float]:
        """Metropolis weights: symmetric, and under 1 in sum at every node."""
        degree = Counter(node for edge in self.edges for node in edge)
        return {(a, b): 1 / (1 + max(degree[a], degree[b])) for a, b in self.edges}

    @cached_property
    def spectrum(self) -> Spectrum:
        return metropolis_spectrum(self.nodes, self.weights)


class _Complete(Topology):
    """The complete graph. It lists its edges only on demand, since the mesh never needs them."""

    def __init__(self, nodes: int) -> None:
        vars(self).update(nodes=nodes, spectrum=Spectrum(gap=1.0, lmax=1.0))

    @cached_property
    def edges(self) -> tuple[Edge, ...]:
        return tuple(_complete(self.nodes))


def normal_topology(name: str) -> str:
    return "".join(name.lower().split())


def named_topology(name: str, nodes: int, seed: int = 0) -> Topology:
    """`ring`, `star`, `grid[:RxC]`, `torus[:RxC]`, `complete`, `regular:D` or `erdos-renyi:P`."""
    kind, _, argument = normal_topology(name).partition(":")
    kind = _OTHER_SPELLINGS.get(kind, kind)
    if kind not in _BUILDERS:
        raise ConfigError(f"{kind!r} is not a topology. {suggestion(kind, _BUILDERS)}")
    if argument and kind in ("ring", "star", "complete"):
        raise ConfigError(f"{kind!r} takes no argument. Write just {kind!r}.")
    if kind == "complete":
        return _Complete(nodes)
    return Topology(nodes, _normal_edges(_BUILDERS[kind](nodes, argument, seed)))


def listed_topology(pairs: Iterable[Sequence[int | str]], names: Sequence[str]) -> Topology:
    """The graph of an edge list, whose ends are indices into `names` or the names themselves."""
    index: dict[int | str, int] = {name: i for i, name in enumerate(names)}
    index |= {i: i for i in range(len(names))}
    edges = []
    for pair in pairs:
        if len(pair) != 2 or (pair[0] in index and index[pair[0]] == index.get(pair[1])):
            raise ConfigError(f"the edge {list(pair)} must join two different nodes.")
        for end in pair:
            if isinstance(end, int) and end not in index:
                raise ConfigError(f"there is no node {end}: they count from 0 to {len(names) - 1}.")
            if end not in index:
                raise ConfigError(f"there is no node {end!r}. {suggestion(str(end), names[:50])}")
        edges.append((index[pair[0]], index[pair[1]]))
    if cut_off := _cut_off(len(names), edges):
        raise ConfigError(
            f"the graph is disconnected: no path leads from {names[0]} to {names[min(cut_off)]}. "
            "Add an edge that joins them."
        )
    return Topology(len(names), _normal_edges(edges))


def _normal_edges(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    return tuple(sorted({(min(a, b), max(a, b)) for a, b in edges if a != b}))


def _cut_off(nodes: int, edges: Iterable[Edge]) -> set[int]:
    import networkx as nx  # not at the top: a device builds no graph, and starts sooner without it

    graph: nx.Graph[int] = nx.empty_graph(nodes)
    graph.add_edges_from(edges)
    return set(graph) - nx.node_connected_component(graph, 0)


def _check_size(edges: float) -> None:
    if edges > MAX_EDGES:
        raise ConfigError(f"{edges:,.0f} edges are over the limit of {MAX_EDGES:,}. Use fewer.")


def _complete(nodes: int) -> Iterable[Edge]:
    _check_size(nodes * (nodes - 1) / 2)
    return combinations(range(nodes), 2)


def _lattice(nodes: int, shape: str, *, wrap: bool) -> Iterable[Edge]:
    rows = max(r for r in range(1, math.isqrt(nodes) + 1) if nodes % r == 0)
    if shape:
        match = re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", shape)
        if not match or int(match[1]) * int(match[2]) != nodes:
            raise ConfigError(
                f"{shape!r} is no shape for {nodes} nodes. Try {rows}x{nodes // rows}."
            )
        rows = int(match[1])
    columns = nodes // rows
    for node in range(nodes):
        row, column = divmod(node, columns)
        if wrap or column + 1 < columns:
            yield node, row * columns + (column + 1) % columns
        if wrap or row + 1 < rows:
            yield node, (node + columns) % nodes


def _connected(
    nodes: int, draw: Callable[[int], Iterable[Edge]], seed: int
) -> Iterator[list[Edge]]:
    """Yields the connected ones of many random graphs, and raises if there is none."""
    found = False
    for attempt in range(_RANDOM_TRIES):
        edges = list(draw(seed * _RANDOM_TRIES + attempt))
        if not _cut_off(nodes, edges):
            found = True
            yield edges
    if not found:
        raise ConfigError(
            f"the graph was disconnected in {_RANDOM_TRIES} random draws. Ask for more edges."
        )


def _regular(nodes: int, argument: str, seed: int) -> Iterable[Edge]:
    if not re.fullmatch(r"[0-9]{0,9}", argument):
        raise ConfigError(f"'regular' takes a degree, as in 'regular:4', not {argument!r}.")
    import networkx as nx

    degree = int(argument or 4)
    if degree >= nodes - 1:
        return _complete(nodes)
    if nodes * degree % 2:
        raise ConfigError(
            f"{nodes} nodes cannot each have {degree} neighbours. Use an even degree."
        )
    _check_size(nodes * degree / 2)
    draws = _connected(nodes, lambda s: nx.random_regular_graph(degree, nodes, s).edges, seed)
    if nodes * degree > _MAX_CHOSEN_ENDS:
        return next(draws)  # large random graphs all mix about equally well
    return max(draws, key=lambda edges: Topology(nodes, _normal_edges(edges)).spectrum.gap)


def _erdos_renyi(nodes: int, argument: str, seed: int) -> Iterable[Edge]:
    import networkx as nx

    if argument and not (re.fullmatch(r"[01]?\.?[0-9]+", argument) and float(argument) <= 1):
        raise ConfigError(f"{argument!r} is no edge probability. Write 'erdos-renyi:0.3', say.")
    chance = float(argument) if argument else min(1, 2 * math.log(nodes + 1) / nodes)
    _check_size(chance * nodes * (nodes - 1) / 2)
    return next(_connected(nodes, lambda s: nx.fast_gnp_random_graph(nodes, chance, s).edges, seed))


_BUILDERS: dict[str, Callable[[int, str, int], Iterable[Edge]]] = {
    "ring": lambda nodes, _, __: ((i, (i + 1) % nodes) for i in range(nodes)),
    "star": lambda nodes, _, __: ((0, i) for i in range(1, nodes)),
    "grid": lambda nodes, shape, _: _lattice(nodes, shape, wrap=False),
    "torus": lambda nodes, shape, _: _lattice(nodes, shape, wrap=True),
    "complete": lambda nodes, _, __: _complete(nodes),
    "regular": _regular,
    "erdos-renyi": _erdos_renyi,
}
_OTHER_SPELLINGS = {
    "random-regular": "regular",
    "erdős–rényi": "erdos-renyi",  # noqa: RUF001
    "erdős-rényi": "erdos-renyi",
}
