"""The bytes and the final model of whole runs of the apps in apps.py, beside FedAvg's."""

from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import NamedTuple

from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import SEEDS, make_fleet, qualified
from benchmarks.results import Result, size

MESH, REGULAR, RING, FEDAVG = "`beer-mesh`", "`beer`, `regular:4`", "`beer`, `ring`", "FedAvg"
LINES = {
    MESH: {},
    REGULAR: {"fleet.topology": "regular:4"},
    RING: {"fleet.topology": "ring"},
    FEDAVG: {"algorithm": "fedavg"},
    "`stc`": {"algorithm": "stc"},
    "`powersgd`": {"algorithm": "powersgd"},
}
RIVALS = ("`stc`", "`powersgd`")


class Outcome(NamedTuple):
    accuracy: float
    loss: float
    sent: float  # by an ordinary member
    received: float
    busiest: float  # up and down together, by the node that moves the most
    mean: float  # the same for the mean node


@cache
def whole_run(app: str, rounds: int, line: str, nodes: int, seed: int) -> Outcome:
    task = {"task.use": "benchmarks.apps:App", "task.options.app": app, "fleet.nodes": nodes}
    run = Simulation(make_fleet(qualified(task | {"rounds": rounds, "seed": seed} | LINES[line])))
    for _ in range(run.recipe.last_round):
        run.step()
    metrics, moved = (
        run.objectives.evaluate(0, run.mean_model()),
        run.traffic.sent + run.traffic.received,
    )
    return Outcome(
        metrics["accuracy"], metrics["loss"], *run.traffic.of_a_member(), moved.max(), moved.mean()
    )


@dataclass(frozen=True)
class Comparison:
    """Its targets are how many times fewer bytes than FedAvg, and how far behind it at most."""

    app: str
    rounds: int
    line: str
    fewer: float | None = None
    points: float | None = None  # of accuracy
    percent: float | None = None  # of the loss
    both_ways: bool = False  # the download counts too
    nodes: int = 10
    seeds: tuple[int, ...] = SEEDS[:1]
    rivals: tuple[str, ...] = ()

    def outcome(self, line: str) -> Outcome:
        """Each figure's median."""
        runs = [whole_run(self.app, self.rounds, line, self.nodes, seed) for seed in self.seeds]
        return Outcome(*map(median, zip(*runs, strict=True)))

    def table(self) -> list[list[str]]:
        table = [[f"`{self.app}`", "Accuracy", "Loss", "Upload", "Download", "Busiest", "Mean"]]
        for line in (self.line, FEDAVG, *self.rivals):
            accuracy, loss, *counts = self.outcome(line)
            table.append([line, f"{accuracy:.1%}", f"{loss:.3f}", *map(size, counts)])
        return table

    def results(self) -> list[Result]:
        ours, theirs = self.outcome(self.line), self.outcome(FEDAVG)
        name = f"`{self.app}`, {self.nodes} nodes, {self.rounds} rounds, {self.line}"
        name += f", seeds {list(self.seeds)}"
        if self.percent:
            behind, allowed, unit = ours.loss / theirs.loss - 1, self.percent, "% of loss"
        else:
            behind, allowed, unit = theirs.accuracy - ours.accuracy, self.points, " points"
        text = f"{{:.1f}}{unit}".format
        results = [Result.within(f"{name}: behind", 100 * behind, allowed, text, self.table())]
        if self.fewer:
            few, many = (each.sent + self.both_ways * each.received for each in (ours, theirs))
            measure = f"{name}: {'up and down' if self.both_ways else 'upload'}"
            figures = size(few), f"{size(many)} on FedAvg"
            results.append(Result(measure, *figures, many / few, self.fewer))
        return results


COMPARISONS = [
    Comparison("cnn", 20, MESH, fewer=100, points=1, both_ways=True, seeds=SEEDS),
    Comparison("cnn", 20, MESH, fewer=100, points=1, both_ways=True, nodes=100, rivals=RIVALS[:1]),
    Comparison("cnn", 20, MESH, fewer=100, points=1, both_ways=True, nodes=1000),
    Comparison("transformer", 20, MESH, fewer=60, percent=2, seeds=SEEDS),
    Comparison("cnn", 20, MESH, points=1, rivals=RIVALS),
    Comparison("transformer", 20, MESH, percent=3, rivals=RIVALS),
    Comparison("quickstart", 3, MESH, fewer=6, points=1, both_ways=True),
    Comparison("quickstart", 5, MESH, fewer=6, points=1, both_ways=True),
    Comparison("quickstart", 15, MESH, points=1),
    Comparison("resnet", 20, MESH, fewer=100, points=1),
    Comparison("embedding", 20, MESH, fewer=100, points=1),
    Comparison("mlp", 5, REGULAR, fewer=5, points=2.5, seeds=SEEDS),
    Comparison("mlp", 20, REGULAR, points=1, seeds=SEEDS),
    Comparison("cnn", 5, REGULAR, fewer=5, points=2.5),
    Comparison("cnn", 20, REGULAR, points=1),
    Comparison("transformer", 20, REGULAR, percent=3),
    Comparison("quickstart", 15, RING, points=2.5),
]


def measure() -> list[Result]:
    return [result for comparison in COMPARISONS for result in comparison.results()]
