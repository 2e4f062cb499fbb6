"""What slow and frozen devices cost a fleet of ten real clients, whose computing is a sleep."""

import json
import time

import numpy as np
from safetensors.numpy import load_file

from benchmarks.fleet import ROOT, Settings, deploy, qualified
from benchmarks.results import Result
from benchmarks.sleepers import point

TASKS = ROOT / "benchmarks" / "sleepers.py"
ROUTES = {"mesh": {}, "`regular:4`": {"fleet.topology": "regular:4"}}
LONG = {"task.use": f"{TASKS}:fashion", "task.options.partition": "dirichlet:0.3"}
LONG |= {"task.options.seconds": 0.02, "local-steps": 50, "lr": 0.1, "rounds": 20}
SHORT = {"task.use": f"{TASKS}:quadratic", "task.options.seconds": 0.06, "rounds": 400}
FROZEN_SECONDS = 20


def fleet(settings: Settings, slow: list[int], factor: float):
    options = {"task.options.slow": slow, "task.options.factor": factor}
    return deploy(qualified({"fleet.nodes": 10} | settings | options))


def run(settings: Settings, slow: list[int], factor: float) -> tuple[float, float]:
    """Its seconds, and its accuracy or else its relative distance from the optimum."""
    with fleet(settings, slow, factor) as deployed:
        summaries = deployed.train()
        quality = summaries[0].metrics.get("accuracy")
        if quality is None:
            optimum = np.mean([point(index) for index in range(10)], axis=0)
            x = load_file(deployed.folder / "out/node-0/model.safetensors")["x"]
            quality = float(np.linalg.norm(x - optimum) / np.linalg.norm(optimum))
    return max(summary.seconds for summary in summaries), quality


def seconds_with_a_freeze(seconds: float) -> float:
    with fleet(SHORT, [], 1) as deployed:
        deployed.relay()
        clients = deployed.clients()
        while "trains on" not in (deployed.folder / "node-1.log").read_text():
            time.sleep(0.05)
        time.sleep(2)
        clients[0].suspend()
        time.sleep(seconds)
        clients[0].resume()
        while deployed.running(clients):
            time.sleep(0.1)
        return json.loads((deployed.folder / "out/node-1/summary.json").read_text())["seconds"]


def measure() -> list[Result]:
    table = [["", "Seconds, even", "Seconds, uneven", "Result, even", "Result, uneven"]]
    long, short = {}, {}
    for route, settings in ROUTES.items():
        long[route] = run(LONG | settings, [], 1), run(LONG | settings, [1, 4, 7], 8)
        short[route] = run(SHORT | settings, [], 1), run(SHORT | settings, [1], 10)
    for name, runs, text in (
        ("50 local steps, three devices 8 times slower: accuracy", long, "{:.1%}"),
        ("one step, one device 10 times slower: distance from the optimum", short, "{:.1e}"),
    ):
        for route, pair in runs.items():
            times, results = (f"{s:.1f}" for s, _ in pair), (text.format(q) for _, q in pair)
            table.append([f"{route}, {name}", *times, *results])

    def worst_time(name: str, runs: dict, target: float) -> Result:
        even, uneven = max(runs.values(), key=lambda pair: pair[1][0] / pair[0][0])
        figures = f"{uneven[0]:.1f} s", f"{even[0]:.1f} s without"
        return Result(name, *figures, uneven[0] / even[0], target, at_most=True)

    lost = max(100 * (even[1] - uneven[1]) for even, uneven in long.values())
    frozen = seconds_with_a_freeze(FROZEN_SECONDS) - short["mesh"][0][0]
    return [
        worst_time("Time with three of ten devices 8 times slower, long rounds", long, 1.3),
        Result.within("The accuracy that they cost", lost, 1, "{:.2f} points".format),
        worst_time("Time with one device 10 times slower, one step a round", short, 1.5),
        Result.within(
            "What a device frozen for 20 s costs the mesh", frozen, 3, "{:.1f} s".format, table
        ),
    ]
