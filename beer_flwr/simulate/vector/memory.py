"""How much memory a run will take, known before most of it is taken."""

from collections.abc import Callable

import psutil

from beer_flwr.core.compressors import Compressor, make_codec
from beer_flwr.core.layout import Layout, Role
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.topology import Topology
from beer_flwr.simulate.memory import require_memory

# Float32 vectors that a node has at the peak of a round, besides its flows and its compressor's.
_VECTORS = 10
_MESH_VECTORS = 3  # what has not been sent, the correction of local steps, and the payloads
_NODE_BYTES, _LINK_BYTES = 3000, 200
_NOISE_BYTES = 32e6  # a process may grow by this much for reasons of its own


def array_bytes(recipe: Recipe, layout: Layout, topology: Topology) -> int:
    codec = make_codec(recipe.compressor, layout)
    vectors = _VECTORS + (codec.temporaries if isinstance(codec, Compressor) else 0)
    vectors += _MESH_VECTORS * recipe.mesh
    node = 4 * (vectors * layout.size() + 5 * layout.size(Role.BUFFER)) + _NODE_BYTES
    link = 4 * layout.size() * recipe.tracking + _LINK_BYTES
    return topology.nodes * node + (0 if recipe.mesh else 2 * len(topology.edges) * link)


def memory_check(recipe: Recipe, layout: Layout, topology: Topology) -> Callable[[int], None]:
    """A function of the number of tasks made so far. It raises unless the arrays fit, and the
    remaining tasks if they are like those. Make it after the first task, which loads shared data.
    """
    arrays, process = array_bytes(recipe, layout, topology), psutil.Process()
    edges = "" if recipe.mesh else f" and {len(topology.edges):,} edges"
    before = process.memory_info().rss

    def check(tasks: int) -> None:
        grown = max(0, process.memory_info().rss - before - _NOISE_BYTES)
        remaining = grown / max(1, tasks - 1) * (topology.nodes - tasks)
        require_memory(
            arrays + remaining,
            f"{topology.nodes:,} nodes{edges} with {layout.size():,} parameters",
            "Most of that is the tasks' own: use fewer nodes, or let them share their data."
            if remaining > arrays
            else "Use fewer nodes, a sparser graph or a smaller model.",
        )

    return check
