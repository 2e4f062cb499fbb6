"""How the vector engine's CPU time and memory grow with a fleet's nodes and edges.

    python benchmarks/vector_scale.py paper/a9a.toml task.options.data=DIR

The arguments are a fleet file and its overrides. Each row is measured in a new process.
"""

import resource
import sys
import time
from multiprocessing import get_context
from pathlib import Path

from beer_flwr.fleet.config import load_fleet
from beer_flwr.simulate.vector.simulation import Simulation

ROUNDS = 32
FLEETS = [
    *((nodes, "ring") for nodes in (100, 2500, 10_000)),
    *((10_000, graph) for graph in ("star", "regular:16")),
    *((nodes, "auto") for nodes in (1000, 10_000)),
]


def measure(nodes: int, graph: str, file: str, *overrides: str) -> str:
    began = time.process_time()
    fleet = load_fleet(Path(file), [*overrides, f"fleet.nodes={nodes}", f"fleet.topology={graph}"])
    simulation = Simulation(fleet)
    ready = time.process_time()
    for _ in range(ROUNDS):
        simulation.step()
    each = (time.process_time() - ready) / ROUNDS
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    edges = "" if simulation.recipe.mesh else f"{len(fleet.topology.edges):,}"
    return (
        f"| {nodes:,} | `{graph}` | {edges} | {ready - began:.1f} s "
        f"| {1000 * each:.0f} ms | {peak / 1e6:.0f} MB |"
    )


if __name__ == "__main__":
    print("| Nodes | Graph | Edges | Set-up | A round | Peak memory |\n" + "|---" * 6 + "|")
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size in FLEETS:
            print(pool.apply(measure, (*size, *sys.argv[1:])), flush=True)
