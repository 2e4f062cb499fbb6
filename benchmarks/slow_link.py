"""Wall time to 83% with real clients on slow links, against the least that FedAvg could take.

Ten nodes that share a machine's cores wait for each other's gradients, as devices do not. So both
sides are also measured with a core for each node: the clients then replay recorded gradients.
"""

import time
from dataclasses import replace
from pathlib import Path
from statistics import median, median_low
from tempfile import TemporaryDirectory

from safetensors.numpy import load_file

from beer_flwr.core.layout import Model
from beer_flwr.report.averages import mean_model
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.placement import usable_cores
from beer_flwr.simulate.vector.simulation import Simulation
from beer_flwr.tasks.objective import Objective
from benchmarks import replay, upload
from benchmarks.fleet import Settings, deploy, make_fleet
from benchmarks.results import Result

UP, DOWN, ROUND_TRIP, NODES = 1e6, 10e6, 0.05, 10


def median_run(trial: upload.Trial, runs: list[upload.Reach]) -> tuple[upload.Trial, upload.Reach]:
    run = median_low(runs)
    return replace(trial, seed=upload.SEEDS[runs.index(run)]), run


def until_the_goal(trial: upload.Trial, rounds: int) -> Settings:
    """With the numbers that `auto` has in the whole run, since it heeds the rounds."""
    numbers = Simulation(make_fleet(trial.settings("constant"))).settings()
    pinned = ("momentum", "tracker_interval", "outer_lr")
    settings = replace(trial, rounds=rounds).settings("constant")
    settings |= {f"training.{key.replace('_', '-')}": numbers[key] for key in pinned}
    return settings | {"training.consensus-rounds": 0}


def training_seconds(settings: Settings, judge: Objective) -> float:
    with deploy(settings, up=UP, down=DOWN, delay=ROUND_TRIP / 2) as fleet:
        seconds = max(summary.seconds for summary in fleet.train())
        paths = [RunFolder(fleet.folder / "out" / name).model_path() for name in fleet.fleet.names]
        mean = mean_model(map(load_file, paths))[0]
    model = Model(judge.layout.flatten(mean), judge.initial.buffers, {})
    accuracy = judge.evaluate(model)["accuracy"]
    assert accuracy >= upload.GOAL, f"the real fleet reached only {accuracy:.1%}"
    return seconds


def gradient_seconds(objective: Objective, trial: upload.Trial) -> float:
    began = time.perf_counter()
    objective.gradient(objective.initial, trial.lr, trial.local_steps)
    return time.perf_counter() - began


def measure() -> list[Result]:
    with upload.workers() as pool:
        (ours, our_reach), (theirs, their_reach) = (
            median_run(*upload.tuned(pool, upload.MILD, arm, upload.MILD_CHOICES[arm]))
            for arm in ("BEER", "FedAvg")
        )
    settings = until_the_goal(ours, int(our_reach.round))
    objective = Simulation(make_fleet(settings)).objectives.first
    gradient = median(gradient_seconds(objective, theirs) for _ in range(15))
    shared = training_seconds(settings, objective)
    with TemporaryDirectory() as folder:
        replay.record(Simulation(make_fleet(settings)), Path(folder))
        task = {
            "task.use": f"{replay.__file__}:Replay",
            "task.options.folder": folder,
            "task.options.seconds": gradient,
            "training.local-steps": 1,
        }
        apart = training_seconds(settings | task, objective)

    cores, results = min(NODES, usable_cores()), []
    transfer = 8 * their_reach.sent / UP + 8 * their_reach.received / DOWN
    for label, seconds, turns in (
        (f"{NODES} nodes on {cores} cores", shared, NODES / cores),
        ("a core for each node", apart, 1),
    ):
        bound = transfer + their_reach.round * (ROUND_TRIP + turns * gradient)
        name = f"Time to 83% at 1 Mbit/s up, 10 down and 50 ms, {label}"
        figures = f"{seconds:.1f} s", f"{bound:.1f} s or more on FedAvg"
        results.append(Result(name, *figures, bound / seconds, 5))
    return results
