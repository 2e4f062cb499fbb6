"""Looks for fleets on which FedAvg converges and the defaults diverge. If any, it exits with 1.

python -m benchmarks.sweep [--cases N] [--first SEED] [--graphs ring star ...]
"""

import argparse
import math
import sys
from dataclasses import dataclass
from statistics import median

import numpy as np

from beer_flwr.core.step.settings import MESH
from beer_flwr.errors import DivergedError
from beer_flwr.simulate.vector.simulation import Simulation
from beer_flwr.tasks import NodeInfo
from benchmarks.bowls import Bowl
from benchmarks.fleet import Settings, make_fleet, qualified
from benchmarks.results import markdown

GRAPHS = ["ring", "star", "regular:4", "complete", MESH]
_MOST_STEPS_TAKEN = 2000  # in a run. An app's steps cost nothing, since it has them in closed form


@dataclass(frozen=True)
class Case:
    seed: int
    nodes: int
    rounds: int
    steps: int
    lr: float
    app: bool
    imbalance: int  # the most examples on a node, where the fewest are 1
    one_giant: bool  # else the counts are spread in between
    flattest: float

    @classmethod
    def draw(cls, seed: int) -> "Case":
        rng = np.random.default_rng(seed)

        def between(low: int, high: int) -> int:
            """Even in the logarithm, and one time in five at each end."""
            return round(low * (high / low) ** np.clip(rng.uniform(-1 / 3, 4 / 3), 0, 1))

        nodes, rounds, steps, imbalance = map(between, (2, 3, 1, 1), (32, 200, 200, 1000))
        app = bool(rng.integers(2)) or rounds * steps > _MOST_STEPS_TAKEN
        lr, flattest = float(rng.choice([0.03, 0.3, 1])), float(rng.choice([0.01, 0.3, 1]))
        return cls(seed, nodes, rounds, steps, lr, app, imbalance, bool(rng.integers(2)), flattest)

    def settings(self) -> Settings:
        options = {f"task.options.{key.replace('_', '-')}": v for key, v in vars(self).items()}
        fleet = {"task.use": f"{Bowl.__module__}:Bowl", "fleet.nodes": self.nodes}
        training = {"rounds": self.rounds, "seed": self.seed, "weighting": "examples"}
        if not self.app:
            training |= {"lr": self.lr, "local-steps": self.steps}
        return qualified(options | fleet | training)

    def error(self, route: str) -> float:
        """The final model's excess loss, over that at the start.

        It is infinite if a node ends its training twice as far from the optimum as the start
        and every node's own point are, since the mean of the models could hide that.
        """
        own = {"algorithm": route}
        if route not in (MESH, "fedavg"):
            own = {"algorithm": "beer", "fleet.topology": route}
        run = Simulation(make_fleet(self.settings() | qualified(own)))
        options = run.fleet.file.task.options
        tasks = [Bowl(NodeInfo("", i, self.nodes, self.seed, options)) for i in range(self.nodes)]
        curvatures = np.array([task.num_examples * task.curvature for task in tasks], np.float64)
        points, total = np.array([task.point for task in tasks]), curvatures.sum(axis=0)
        best = np.linalg.solve(total, (curvatures @ points).sum(axis=0))
        try:
            for _ in range(run.recipe.rounds):
                run.step()
        except DivergedError:
            return math.inf
        models = run.models.x.reshape(points.shape)
        spread, reach = (np.linalg.norm(x - best, axis=(1, 2)).max() for x in (models, points))
        if spread > 2 * max(reach, np.linalg.norm(best)):
            return math.inf
        offset = run.mean_model().x.reshape(best.shape) - best
        return float(np.vdot(offset, total @ offset) / np.vdot(best, total @ best))


def sweep(seeds: range, graphs: list[str]) -> dict[str, dict[Case, float]]:
    """The error on each graph and of FedAvg, in the cases where FedAvg's is below 1."""
    errors: dict[str, dict[Case, float]] = {route: {} for route in ["fedavg", *graphs]}
    for case in map(Case.draw, seeds):
        if (error := case.error("fedavg")) < 1:
            errors["fedavg"][case] = error
            for graph in graphs:
                errors[graph][case] = case.error(graph)
    return errors


def failures(errors: dict[str, dict[Case, float]]) -> list[str]:
    return [
        f"{route}: {error:.3g} for {case}"
        for route, own in errors.items()
        for case, error in own.items()
        if error >= 1
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=GRAPHS)
    asked = parser.parse_args()
    errors = sweep(range(asked.first, asked.first + asked.cases), asked.graphs)
    table = [["", "Cases", "Diverged", "Median error"]]
    for route, own in errors.items():
        diverged = sum(error >= 1 for error in own.values())
        table.append([f"`{route}`", f"{len(own)}", f"{diverged}", f"{median(own.values()):.2g}"])
    print(markdown(table), *(found := failures(errors)), sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
