"""A fleet's graph as the shapes of an SVG picture."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from beer_flwr.report.rows import Graph

SIZE = 1000
_MARGIN = 70
_MAX_SPRING_NODES = 300
_SPRING_PAIRS = 4_000_000  # each step of the layout weighs all pairs of nodes
_MAX_DOTS = 1024
_MAX_LABELS = 24
_MAX_CHORDS = 1500

Points = NDArray[np.float64]


@dataclass(frozen=True)
class Drawing:
    path: str  # the links
    links_drawn: int
    line_width: float
    dots: list[tuple[int, str, int, int]]  # index, name, x, y
    radius: float
    labelled: bool


def draw_graph(graph: Graph, topology: str) -> Drawing:
    """Lays the graph out in the shape that its topology's name suggests, or else by springs."""
    kind = topology.partition(":")[0].strip().lower()
    edges = graph.edges
    columns = _columns(graph) if kind in ("grid", "torus") else None
    if columns:
        points = np.stack(np.divmod(np.arange(graph.nodes), columns)[::-1], axis=1).astype(float)
    elif kind == "star" and graph.nodes > 3:
        points = np.concatenate([[[0, 0]], _circle(graph.nodes - 1)])
    elif kind in ("ring", "complete", "grid", "torus") or not 3 < graph.nodes <= _MAX_SPRING_NODES:
        points = _circle(graph.nodes)
    else:
        points = _by_springs(graph)
    if not columns and kind != "ring":  # all the chords of a large graph are a grey disc
        edges = edges[:: -(-len(edges) // _MAX_CHORDS) or 1]

    points -= (points.min(axis=0) + points.max(axis=0)) / 2
    scale = (SIZE - 2 * _MARGIN) / (np.ptp(points, axis=0).max() or 1)
    points = points * scale + SIZE / 2
    segments = []
    for a, b in edges:
        offset = points[b] - points[a]
        if columns and (length := np.hypot(*offset)) > 1.5 * scale:  # it wraps around a torus
            stub = offset / length * min(0.45 * scale, 0.9 * _MARGIN)
            segments += [(*points[a], *(points[a] - stub)), (*points[b], *(points[b] + stub))]
        else:
            segments.append((*points[a], *points[b]))
    names = graph.names or [f"node-{i}" for i in range(graph.nodes)]
    shown = graph.nodes if graph.nodes <= _MAX_DOTS else 0
    crowd = graph.nodes**0.5 * 2 if columns else graph.nodes**0.85 / 1.5
    return Drawing(
        path="".join("M{:.0f} {:.0f}L{:.0f} {:.0f}".format(*segment) for segment in segments),
        links_drawn=len(edges),
        line_width=4
        if kind == "ring"
        else round(min(4, max(0.7, 25 / (1 + len(edges)) ** 0.5)), 1),
        dots=[(i, names[i], round(points[i, 0]), round(points[i, 1])) for i in range(shown)],
        radius=38 if graph.nodes <= _MAX_LABELS else round(max(3, 330 / crowd), 1),
        labelled=graph.nodes <= _MAX_LABELS,
    )


def _circle(count: int) -> Points:
    angles = np.arange(count) * 2 * np.pi / count
    return np.stack([np.sin(angles), -np.cos(angles)], axis=1)


def _by_springs(graph: Graph) -> Points:
    import networkx as nx  # Not at the top: a mesh or a ring is drawn sooner without it.

    network: nx.Graph[int] = nx.empty_graph(graph.nodes)
    network.add_edges_from(graph.edges)
    start, steps = dict(enumerate(_circle(graph.nodes))), min(300, _SPRING_PAIRS // graph.nodes**2)
    places = nx.spring_layout(network, 3 / graph.nodes**0.5, start, iterations=steps, seed=0)
    return np.array([*places.values()])


def _columns(graph: Graph) -> int | None:
    """The columns of a lattice: its most common step besides 1 leads to the next row."""
    steps = Counter(b - a for a, b in graph.edges if b - a > 1)
    [(columns, _)] = steps.most_common(1) or [(0, 0)]
    return columns if columns and graph.nodes % columns == 0 else None
