"""Unlike problems, each trained with the defaults and with `compressor = "none"`."""

import logging
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import NamedTuple

import torch

from beer_flwr.simulate.vector.simulation import Simulation
from beer_flwr.tasks import NodeInfo
from benchmarks import flower_grid
from benchmarks.fleet import SEEDS, make_fleet, qualified
from benchmarks.results import Result
from benchmarks.zoo import fits, held_out, networks, pretrained
from benchmarks.zoo.problem import make_task

MODULES = networks, fits, pretrained, held_out
PROBLEMS = {kind.__name__: kind for module in MODULES for kind in module.PROBLEMS}
POINTS, PERCENT = 1, 2  # that the defaults may end behind, in accuracy and in loss


class Outcome(NamedTuple):
    scores: dict[str, float]
    fewer: float  # times fewer bytes than FedAvg, up and down together


def make(node):
    return make_task(PROBLEMS[node.options["problem"]], node)


def train(name: str, seed: int, **training) -> Outcome:
    kind = PROBLEMS[name]
    settings = {"task.use": "benchmarks.zoo:make", "task.options.problem": name, "seed": seed}
    settings |= {"fleet.nodes": kind.nodes, "rounds": kind.rounds, "local-steps": kind.local_steps}
    run = Simulation(make_fleet(qualified(settings | training)))
    for _ in range(kind.rounds):
        run.step()
    dense = 2 * 4 * run.layout.size() * kind.rounds * kind.sampled
    moved = sum(run.traffic.of_a_member())
    return Outcome(run.objectives.evaluate(0, run.mean_model()), dense / moved)


def train_in_flower(name: str, seed: int, compressor: str = "auto") -> Outcome:
    """An app under Flower's FedAvg, through `BeerGrid`. Its bytes are those of both directions."""
    kind = PROBLEMS[name]
    nodes = (NodeInfo("", index, kind.nodes, seed) for index in range(kind.nodes))
    tasks = flower_grid.Tasks([make_task(kind, node) for node in nodes])
    torch.manual_seed(seed)
    options = {"rounds": kind.rounds, "fraction_train": kind.sampled}
    scores, traffic = flower_grid.run("FedAvg", tasks, kind.nodes, seed, compressor, **options)
    first = traffic.downloaded["joining"]
    moved = traffic.uploaded.total() + traffic.downloaded.total() - first
    return Outcome(scores, (traffic.plain_uploaded + traffic.plain_downloaded - first) / moved)


def mean_of(outcomes: list[Outcome]) -> Outcome:
    scores = {key: fmean(each.scores[key] for each in outcomes) for key in outcomes[0].scores}
    return Outcome(scores, fmean(each.fewer for each in outcomes))


def shortfall(ours: Outcome, exact: Outcome) -> float:
    """How far behind the worst score is, as a share of what is allowed."""
    return max(
        100 * (ours.scores[key] / value - 1) / PERCENT
        if key == "loss"
        else 100 * (value - ours.scores[key]) / POINTS
        for key, value in exact.scores.items()
    )


def compare(route: str, run: Callable[..., Outcome], names: Iterable[str]) -> Result:
    table, shortfalls = [["Problem", "Defaults", "Uncompressed", "Times fewer bytes"]], []
    for name in names:
        ours = mean_of([run(name, seed) for seed in SEEDS])
        exact = mean_of([run(name, seed, compressor="none") for seed in SEEDS])
        shortfalls.append(shortfall(ours, exact))
        table.append([f"`{name}`", _text(ours), _text(exact), f"{ours.fewer:.0f}"])
    measure = f"The zoo's worst problem {route}, as a share of 1 point or 2% of the loss"
    return Result.within(measure, max(shortfalls), 1, "{:.2f}".format, table)


def measure() -> list[Result]:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    apps = [name for name, kind in PROBLEMS.items() if kind.steps]
    return [compare("on the mesh", train, PROBLEMS), compare("in Flower", train_in_flower, apps)]


def _text(outcome: Outcome) -> str:
    key, value = next(iter(outcome.scores.items()))
    return f"loss {value:.4g}" if key == "loss" else f"{value:.1%}"
