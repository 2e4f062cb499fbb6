"""The bytes that a node uploads until the mean model reaches 83% on Fashion-MNIST.

The settings of each line are the best of those tried, which docs/performance.md lists.
"""

import math
from dataclasses import dataclass
from statistics import median_low

from beer_flwr.errors import DivergedError
from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import FASHION, SEEDS, Settings, make_fleet, qualified
from benchmarks.results import Result, size

GOAL = 0.83
PETERSEN = [e for i in range(5) for e in ([i, (i + 1) % 5], [i, i + 5], [i + 5, (i + 2) % 5 + 5])]
DEFAULTS, TUNED, FEDAVG = "`beer-mesh`, defaults", "`beer-mesh`, tuned", "FedAvg"


@dataclass(frozen=True, order=True)
class Reach:
    sent: float = math.inf
    received: float = math.inf
    round: float = math.inf
    seed: int = 0


@dataclass(frozen=True)
class Work:
    name: str
    partition: str
    rounds: int
    every: int  # rounds between evaluations
    lines: dict[str, Settings]
    least_ratio: float  # of FedAvg's upload to that with the defaults
    tuned_bytes: float
    tuned_rounds: int

    def settings(self, line: Settings, seed: int) -> Settings:
        task = {"task.use": FASHION, "task.options.partition": self.partition, "fleet.nodes": 10}
        return qualified(
            task | {"rounds": self.rounds, "schedule": "constant", "seed": seed} | line
        )

    def reach(self, line: Settings, seed: int) -> Reach:
        run = Simulation(make_fleet(self.settings(line, seed)))
        for round_ in range(1, run.recipe.rounds + 1):
            try:
                run.step()
            except DivergedError:
                break
            due = round_ % self.every == 0
            if due and run.objectives.evaluate(0, run.mean_model())["accuracy"] >= GOAL:
                return Reach(*run.traffic.of_a_member(), round_, seed)
        return Reach(seed=seed)

    def runs(self, label: str) -> list[Reach]:
        return [self.reach(self.lines[label], seed) for seed in SEEDS]


LONG = {"local-steps": 100, "lr": 0.1}
MILD = Work(
    "Dirichlet 0.3 and 100 local steps",
    "dirichlet:0.3",
    rounds=40,
    every=1,
    lines={
        DEFAULTS: LONG,
        TUNED: LONG | {"outer-lr": 1.5, "ahead": 0.4, "compressor": "lowrank:18%"},
        "`beer`, `regular:4`": LONG | {"fleet.topology": "regular:4"},
        FEDAVG: LONG | {"algorithm": "fedavg"},
        "`stc`": LONG | {"algorithm": "stc", "stc-share": 0.005},
        "`powersgd`": LONG | {"algorithm": "powersgd", "lr": 0.05, "powersgd-rank": 2},
    },
    least_ratio=150,
    tuned_bytes=3800,
    tuned_rounds=16,
)
EXTREME = Work(
    "one class a node",
    "by-label",
    rounds=1000,
    every=5,
    lines={
        DEFAULTS: {"lr": 0.2},
        TUNED: {"lr": 0.22, "compressor": "lowrank:7%"},
        "`beer`, Petersen graph": {"lr": 0.1, "fleet.topology": PETERSEN},
        FEDAVG: {"lr": 0.2, "local-steps": 3, "algorithm": "fedavg"},
        "`stc`": {"lr": 0.1, "algorithm": "stc", "stc-share": 0.01},
        "`powersgd`": {"lr": 0.2, "algorithm": "powersgd", "powersgd-rank": 1},
    },
    least_ratio=200,
    tuned_bytes=52_000,
    tuned_rounds=200,
)


def compare(work: Work) -> list[Result]:
    table, medians = [["", "Settings", "Rounds, by seed", "Upload", "Download"]], {}
    for label, line in work.lines.items():
        runs = work.runs(label)
        medians[label] = run = median_low(runs)
        named = ("algorithm", "fleet.topology")  # by the label
        own = ", ".join(f"`{key}` {value}" for key, value in line.items() if key not in named)
        rounds = ", ".join(f"{each.round:g}".replace("inf", "never") for each in runs)
        table.append([label, own, rounds, size(run.sent), size(run.received)])
    ours, tuned, theirs = (medians[label] for label in (DEFAULTS, TUNED, FEDAVG))
    name, ratio = f"Upload to reach 83%, {work.name}", theirs.sent / ours.sent
    return [
        Result(name, size(ours.sent), f"{size(theirs.sent)} on FedAvg", ratio, work.least_ratio),
        Result.within("The same, tuned", tuned.sent, work.tuned_bytes, size),
        Result.within("Its rounds", tuned.round, work.tuned_rounds, "{:g}".format, table),
    ]


def measure() -> list[Result]:
    return [*compare(MILD), *compare(EXTREME)]
