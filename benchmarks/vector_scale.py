"""A node's round in the vector engine at 10,000 nodes: the default mesh beside `sign` on a graph.

Each node has six pictures of Fashion-MNIST, and the network is 784-4-10.
"""

import time

from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import FASHION, Settings, make_fleet
from benchmarks.results import Result

NODES, ROUNDS = 10_000, 3
TASK = {"task.use": FASHION, "task.options.partition": "iid", "task.options.hidden": 4}


def seconds(settings: Settings) -> float:
    """The CPU time of one node's round."""
    run = Simulation(make_fleet(TASK | {"fleet.nodes": NODES} | settings))
    run.step()
    began = time.process_time()
    for _ in range(ROUNDS):
        run.step()
    return (time.process_time() - began) / (ROUNDS * NODES)


def measure() -> list[Result]:
    mesh, graph = seconds({}), seconds({"fleet.topology": "regular:4"})
    name = f"The vector engine on the mesh, a node's round among {NODES:,}"
    figures = f"{mesh * 1e6:.0f} µs", f"{graph * 1e6:.0f} µs for `sign` on a graph"
    return [Result(name, *figures, mesh / graph, 3, at_most=True)]
