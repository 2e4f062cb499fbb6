"""The bytes that a node uploads until the mean model reaches 83% on Fashion-MNIST.

Every algorithm has its lr tuned for the median of three seeds. The vector engine counts what the
codec sends.
"""

import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from statistics import median, median_low

from beer_flwr.errors import DivergedError
from beer_flwr.simulate.vector.objectives import row
from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import FASHION, Settings, make_fleet
from benchmarks.results import Result

GOAL, SEEDS = 0.83, (0, 1, 2)
ALGORITHMS = {"BEER": "beer", "FedAvg": "fedavg", "CHOCO-SGD": "choco", "EF21": "ef21"}
HALF = "topsign:50%"
PETERSEN = [e for i in range(5) for e in ([i, (i + 1) % 5], [i, i + 5], [i + 5, (i + 2) % 5 + 5])]


@dataclass(frozen=True)
class Trial:
    partition: str
    rounds: int
    every: int  # rounds between evaluations
    topology: str | list[list[int]]
    algorithm: str = "beer"
    lr: float = 0.1
    local_steps: int = 1
    compressor: str = "sign"
    seed: int = 0

    def settings(self, schedule: str) -> Settings:
        return {
            "task.use": FASHION,
            "task.options.partition": self.partition,
            "fleet.nodes": 10,
            "fleet.topology": self.topology,
            "training.algorithm": self.algorithm,
            "training.rounds": self.rounds,
            "training.lr": self.lr,
            "training.local-steps": self.local_steps,
            "training.compressor": self.compressor,
            "training.schedule": schedule,
            "training.seed": self.seed,
        }


@dataclass(frozen=True, order=True)
class Reach:
    sent: float = math.inf
    shortfall: float = 0  # of the best accuracy, if it never reached the goal
    received: float = math.inf
    round: float = math.inf


MILD = Trial("dirichlet:0.3", rounds=40, every=1, topology="regular:4", local_steps=100)
EXTREME = Trial("by-label", rounds=1000, every=5, topology=PETERSEN)
MILD_CHOICES = {arm: [(lr, 100) for lr in (0.07, 0.1, 0.15, 0.2)] for arm in ALGORITHMS}
EXTREME_CHOICES = {
    "BEER": [(0.05, 1), (0.07, 1), (0.1, 1), (0.14, 1)],
    "FedAvg": [(0.1, 1), (0.2, 1), (0.3, 1), (0.1, 3), (0.2, 3), (0.05, 10)],
    "CHOCO-SGD": [(0.02, 1), (0.05, 1)],
    "EF21": [(0.1, 1), (0.2, 1), (0.3, 1)],
}


def reach(trial: Trial) -> Reach:
    """At a constant lr."""
    simulation, best = Simulation(make_fleet(trial.settings("constant"))), 0.0
    for round_ in range(1, trial.rounds + 1):
        try:
            simulation.step()
        except DivergedError:
            break
        if round_ % trial.every == 0:
            best = max(best, simulation.objectives.evaluate(0, simulation.mean_model())["accuracy"])
            if best >= GOAL:
                traffic = simulation.traffic
                return Reach(traffic.sent.mean(), 0, traffic.received.mean(), round_)
    return Reach(shortfall=GOAL - best)


def worst_node(trial: Trial) -> str:
    """At the end of a whole run with the default schedule and closing rounds."""
    simulation = Simulation(make_fleet(trial.settings("decay")))
    try:
        for _ in range(simulation.recipe.last_round):
            simulation.step()
    except DivergedError:
        return "diverged"
    models = (row(simulation.models, index) for index in range(10))
    return f"{min(simulation.objectives.evaluate(0, model)['accuracy'] for model in models):.1%}"


def workers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(mp_context=get_context("spawn"))


def tuned(
    pool: ProcessPoolExecutor, base: Trial, arm: str, choices: list[tuple[float, int]]
) -> tuple[Trial, list[Reach]]:
    """The choice with the best median, and its run for each seed."""
    trials = [replace(base, algorithm=ALGORITHMS[arm], lr=lr, local_steps=k) for lr, k in choices]
    runs = [pool.map(reach, [replace(trial, seed=seed) for seed in SEEDS]) for trial in trials]
    return min(zip(trials, map(list, runs), strict=True), key=lambda pair: median_low(pair[1]))


def compare(name: str, base: Trial, choices: dict[str, list], target: float) -> list[Result]:
    table = [["", "Compressor", "lr, local steps", "Rounds", "Upload", "Download", "Worst node"]]
    lines = [(arm, "none" if arm == "FedAvg" else "sign") for arm in choices]
    lines += [(arm, HALF) for arm in choices if arm != "FedAvg"]
    uploads = {}
    with workers() as pool:
        for arm, compressor in lines:
            trial, runs = tuned(pool, replace(base, compressor=compressor), arm, choices[arm])
            uploads[arm, compressor] = sent = median(run.sent for run in runs)
            rounds = ", ".join(f"{run.round:g}".replace("inf", "never") for run in runs)
            sizes = map(megabytes, (sent, median(run.received for run in runs)))
            setting = f"{trial.lr}, {trial.local_steps}"
            table.append([arm, compressor, setting, rounds, *sizes, pool.submit(worst_node, trial)])
        for line in table[1:]:
            line[-1] = line[-1].result()
    theirs, results = uploads["FedAvg", "none"], []
    for compressor in ("sign", HALF):
        ours, measure = uploads["BEER", compressor], f"Upload to reach 83%, {name}, {compressor}"
        figures = megabytes(ours), f"{megabytes(theirs)} on FedAvg"
        results.append(Result(measure, *figures, theirs / ours, target))
    results[-1].table = table
    return results


def megabytes(count: float) -> str:
    return f"{count / 1e6:.3g} MB" if count < math.inf else "not reached"


def measure() -> list[Result]:
    return [
        *compare("Dirichlet 0.3 and 100 local steps", MILD, MILD_CHOICES, 20),
        *compare("one class a node", EXTREME, EXTREME_CHOICES, 12),
    ]
