"""Unlike problems, each trained with the defaults and with `compressor = "none"`."""

from statistics import fmean
from typing import NamedTuple

from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import SEEDS, make_fleet, qualified
from benchmarks.results import Result
from benchmarks.zoo import fits, held_out, networks, pretrained
from benchmarks.zoo.problem import make_task

MODULES = networks, fits, pretrained, held_out
PROBLEMS = {kind.__name__: kind for module in MODULES for kind in module.PROBLEMS}
POINTS, PERCENT = 1, 2  # that the defaults may end behind, in accuracy and in loss


class Outcome(NamedTuple):
    scores: dict[str, float]
    fewer: float  # times fewer bytes than the same updates in float32


def make(node):
    return make_task(PROBLEMS[node.options["problem"]], node)


def train(name: str, seed: int, **training) -> Outcome:
    kind = PROBLEMS[name]
    settings = {"task.use": "benchmarks.zoo:make", "task.options.problem": name, "seed": seed}
    settings |= {"fleet.nodes": kind.nodes, "rounds": kind.rounds, "local-steps": kind.local_steps}
    run = Simulation(make_fleet(qualified(settings | training)))
    for _ in range(kind.rounds):
        run.step()
    dense = 4 * run.layout.size() * kind.rounds * kind.sampled
    return Outcome(run.objectives.evaluate(0, run.mean_model()), dense / run.traffic.sent.mean())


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


def measure() -> list[Result]:
    table, shortfalls = [["Problem", "Defaults", "Uncompressed", "Times fewer bytes"]], []
    for name in PROBLEMS:
        ours = mean_of([train(name, seed) for seed in SEEDS])
        exact = mean_of([train(name, seed, compressor="none") for seed in SEEDS])
        shortfalls.append(shortfall(ours, exact))
        table.append([f"`{name}`", _text(ours), _text(exact), f"{ours.fewer:.0f}"])
    measure = "The zoo's worst problem, as a share of 1 point or 2% of the loss"
    return [Result.within(measure, max(shortfalls), 1, "{:.2f}".format, table)]


def _text(outcome: Outcome) -> str:
    key, value = next(iter(outcome.scores.items()))
    return f"loss {value:.4g}" if key == "loss" else f"{value:.1%}"
