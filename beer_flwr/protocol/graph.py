"""Which links the nodes that are present should have."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import combinations

Pair = tuple[str, str]

# Around a gap with more neighbours than this, all pairs would cost each too much memory.
_MAX_FULL_BRIDGE = 8


def pair(a: str, b: str) -> Pair:
    return (a, b) if a < b else (b, a)


def links_among(
    present: Set[str], planned: Mapping[Pair, float], bridge: bool
) -> dict[Pair, float]:
    """The planned links between present nodes, and bridges around each set of missing ones.

    A bridge spends only the weight that its ends had on missing nodes, so no node's sum grows.
    """
    links = {(a, b): weight for (a, b), weight in planned.items() if a in present and b in present}
    if not bridge:
        return links
    missing = {node for ends in planned for node in ends} - present
    gaps = groups(missing, planned)
    gap_of = {node: i for i, gap in enumerate(gaps) for node in gap}
    freed: list[dict[str, float]] = [defaultdict(float) for _ in gaps]
    for (a, b), weight in planned.items():
        if (a in present) != (b in present):
            here, gone = (a, b) if a in present else (b, a)
            freed[gap_of[gone]][here] += weight
    for around in freed:
        for ends, weight in _bridges(around):
            if ends not in planned:
                links[ends] = links.get(ends, 0) + weight
    return links


def _bridges(freed: Mapping[str, float]) -> Iterator[tuple[Pair, float]]:
    nodes = sorted(freed)
    if len(nodes) <= _MAX_FULL_BRIDGE:
        for a, b in combinations(nodes, 2):
            yield (a, b), freed[a] * freed[b] / sum(freed.values())
        return
    # A ring with chords of length 4, 16, ...: few links each, and short paths.
    strides = [4**power for power in range(len(nodes).bit_length()) if 2 * 4**power <= len(nodes)]
    pairs = {pair(a, nodes[i - stride]) for i, a in enumerate(nodes) for stride in strides}
    degree = Counter(node for ends in pairs for node in ends)
    for a, b in sorted(pairs):
        yield (a, b), min(freed[a] / degree[a], freed[b] / degree[b])


def groups(nodes: Set[str], links: Mapping[Pair, float]) -> list[set[str]]:
    """The connected groups of `nodes`, in a fixed order."""
    import networkx as nx  # Not at the top: a mesh has no graph, and starts sooner without it.

    graph: nx.Graph[str] = nx.empty_graph(sorted(nodes))
    graph.add_edges_from((a, b) for a, b in links if a in nodes and b in nodes)
    return list(nx.connected_components(graph))


def spanning_tree(links: Iterable[Pair]) -> dict[str, str]:
    """Each node's parent, from the root down. Leaves send least, so a hub is the best root."""
    import networkx as nx

    graph: nx.Graph[str] = nx.Graph(sorted(links))
    root = min(graph, key=lambda name: (-graph.degree[name], name), default=None)
    return {child: parent for parent, child in nx.bfs_edges(graph, root)} if root else {}
