"""Wall time to 83% with real clients on slow links, against the least that FedAvg could take.

Ten nodes that share a machine's cores wait for each other's gradients, as devices do not. So both
sides are also measured with a core for each node: the clients then replay recorded gradients.
"""

import time
from pathlib import Path
from statistics import median, median_low
from tempfile import TemporaryDirectory

from safetensors.numpy import load_file

from beer_flwr.core.layout import Model
from beer_flwr.core.threads import usable_cores
from beer_flwr.report.averages import mean_model
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.vector.simulation import Simulation
from beer_flwr.tasks.objective import LocalSteps, Objective
from benchmarks import replay, upload
from benchmarks.fleet import Settings, deploy, make_fleet
from benchmarks.results import Result

UP, DOWN, ROUND_TRIP, NODES = 1e6, 10e6, 0.05, 10


def until_the_goal(label: str) -> tuple[Settings, upload.Reach]:
    """The median run, with the compressor that it had as a whole, since `auto` heeds the rounds."""
    reach = median_low(upload.MILD.runs(label))
    settings = upload.MILD.settings(upload.MILD.lines[label], reach.seed)
    compressor = Simulation(make_fleet(settings)).recipe.compressor
    return settings | {"training.rounds": reach.round, "training.compressor": compressor}, reach


def training_seconds(settings: Settings, judge: Objective, *, slow: bool = True) -> float:
    link = {"up": UP, "down": DOWN, "delay": ROUND_TRIP / 2} if slow else {}
    with deploy(settings, **link) as fleet:
        seconds = max(summary.seconds for summary in fleet.train())
        paths = [RunFolder(fleet.folder / "out" / name).model_path() for name in fleet.fleet.names]
        mean = mean_model(map(load_file, paths))[0]
    model = Model(judge.layout.flatten(mean), judge.initial.buffers, {})
    accuracy = judge.evaluate(model)["accuracy"]
    assert accuracy >= upload.GOAL, f"the real fleet reached only {accuracy:.1%}"
    return seconds


def gradient_seconds(objective: Objective, settings: Settings) -> float:
    steps = LocalSteps(settings["training.lr"], settings["training.local-steps"])
    began = time.perf_counter()
    objective.gradient(objective.initial, steps)
    return time.perf_counter() - began


def measure() -> list[Result]:
    settings, _ = until_the_goal(upload.DEFAULTS)
    theirs, their_reach = until_the_goal(upload.FEDAVG)
    objective = Simulation(make_fleet(settings)).objectives.first
    gradient = median(gradient_seconds(objective, theirs) for _ in range(15))
    shared = training_seconds(settings, objective)
    loopback = training_seconds(settings, objective, slow=False)
    with TemporaryDirectory() as folder:
        replay.record(Simulation(make_fleet(settings)), Path(folder))
        task = {
            "task.use": f"{replay.__file__}:Replay",
            "task.options.folder": folder,
            "task.options.seconds": gradient,
            "training.local-steps": 1,
            "training.weighting": "uniform",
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
    figures = f"{shared:.1f} s", f"{loopback:.1f} s on loopback"
    name = f"The same with {NODES} nodes on {cores} cores, beside a fast network"
    return [*results, Result(name, *figures, shared / loopback, 1.5, at_most=True)]
