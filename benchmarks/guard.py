"""What one bad node of ten costs on Fashion-MNIST, and what the guard costs without one.

A broken node runs our client on bad gradients. A hostile one has also taken the guard out of its
client, so only the aggregator's clipping stands in its way.
"""

from dataclasses import replace
from statistics import median

import numpy as np

from beer_flwr.core.step.guard import Guard
from beer_flwr.errors import DivergedError
from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import FASHION, SEEDS, Settings, make_fleet, qualified
from benchmarks.results import Result

LONG = {"task.options.partition": "dirichlet:0.3", "local-steps": 50, "lr": 0.1, "rounds": 30}
SHORT = {"task.options.partition": "dirichlet:0.3", "lr": 0.2, "rounds": 400}
ONE_CLASS = SHORT | {"task.options.partition": "by-label"}
GRAPH = {"fleet.topology": "regular:4"}


def noise(gradient: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 255 * gradient.std() * rng.standard_normal(gradient.shape, np.float32)


def negated(gradient: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return -10 * gradient


def accuracy(settings: Settings, seed: int, spoil=None, hostile: bool = False) -> float:
    fleet = {"task.use": FASHION, "fleet.nodes": 10, "seed": seed}
    run, rng = Simulation(make_fleet(qualified(fleet | settings))), np.random.default_rng(seed)
    honest = run.objectives.gradients

    def gradients(*arguments):
        rows = honest(*arguments)
        rows[0] = spoil(rows[0], rng)
        return rows

    if spoil:
        run.objectives.gradients = gradients
    if hostile:
        run.algorithm.members[0].guard = Guard(replace(run.recipe, guard=0))
    try:
        for _ in range(run.recipe.last_round):
            run.step()
    except DivergedError:
        return 0.1
    return run.objectives.evaluate(1, run.mean_model())["accuracy"]


def points(settings: Settings, spoil=None, hostile: bool = False) -> float:
    return 100 * median(accuracy(settings, seed, spoil, hostile) for seed in SEEDS)


def measure() -> list[Result]:
    head = ["No guard", "Guard", "Noise", "Negated", "Hostile noise", "Hostile, negated"]
    table, own_cost, on_mesh, on_graph = [["", *head]], [], [], []
    works = {"50 local steps": LONG, "one step": SHORT, "one step, one class a node": ONE_CLASS}
    for name, work in works.items():
        for mesh, settings in ((True, work), (False, work | GRAPH)):
            row = [points(settings | {"guard": 0}), points(settings)]
            own_cost.append(row[0] - row[1])
            if work is not ONE_CLASS:  # there, a bad node takes its class with it
                row += [points(settings, noise), points(settings, negated)]
            if work is not ONE_CLASS and mesh:
                row += [points(settings, noise, True), points(settings, negated, True)]
                on_mesh.append(row[1] - min(row[2:]))
            elif work is not ONE_CLASS:
                on_graph.append(row[1] - row[2])
            cells = [f"{each:.1f}%" for each in row] + [""] * (len(head) - len(row))
            table.append([f"{'mesh' if mesh else '`regular:4`'}, {name}", *cells])
    text = "{:.2f} points".format
    return [
        Result.within("Cost of the guard without a bad node", max(own_cost), 0.3, text),
        Result.within("Cost of one bad node of ten, on the mesh", max(on_mesh), 2, text),
        Result.within("Cost of one noisy node of ten, on a graph", max(on_graph), 2, text, table),
    ]
