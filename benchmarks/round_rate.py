"""Rounds a second of ten nodes that take one batch a round, beside Flower's simulation runtime.

All run clients/flower_app, unedited and without evaluation. Both engines also run the same network
as a plain task, which spares them the app's records.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.fleet import BEER, FASHION, ROOT, Settings, overrides
from benchmarks.results import Result

APP = ROOT / "clients" / "flower_app"
NODES, FLOWER_ROUNDS, ROUNDS = 10, 60, 500
RUN_CONFIG = {"local-steps": 1, "fraction-evaluate": 0.0}
TASKS = {
    "the Flower app": {"task.use": f"flower:{APP}"}
    | {f"task.options.run-config.{key}": value for key, value in RUN_CONFIG.items()},
    "a plain task": {"task.use": FASHION, "training.lr": 0.02},
}


def on_flower() -> None:
    """Prints the rate of FedAvg, from its second round on. Start it through scripts/offline."""
    import time

    from flwr.app import ArrayRecord, ConfigRecord
    from flwr.serverapp.strategy import FedAvg

    from benchmarks.flower_runtime import simulate

    def main(grid, context):
        from fashion_app import task

        ends: list[float] = []
        FedAvg(fraction_evaluate=0).start(
            grid,
            ArrayRecord(task.initial_weights(0)),
            FLOWER_ROUNDS + 1,
            train_config=ConfigRecord({"lr": 0.05}),
            evaluate_fn=lambda *_: ends.append(time.monotonic()),
        )
        print(FLOWER_ROUNDS / (ends[-1] - ends[1]))

    simulate(APP, RUN_CONFIG, NODES, main, cores=2)


def on_engine(engine: str, task: Settings) -> float:
    fixed = {"fleet.nodes": NODES, "training.rounds": ROUNDS, "training.consensus-rounds": 0}
    options = [f"--set={each}" for each in overrides(task | fixed)]
    with TemporaryDirectory() as out:
        command = [*BEER, "simulate", "--engine", engine, "--out", out, *options]
        subprocess.run(command, check=True, capture_output=True)
        return ROUNDS / json.loads(Path(out, "summary.json").read_text())["seconds"]


def measure() -> list[Result]:
    command = [ROOT / "scripts" / "offline", sys.executable, "-m", __name__]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    flower, results = float(printed.split()[-1]), []
    for engine, target in (("relay", 7), ("vector", 12)):
        for label, task in TASKS.items():
            rate = on_engine(engine, task)
            name = f"Rounds a second, {engine} engine, {label}"
            figures = f"{rate:.0f}", f"{flower:.1f} on Flower's runtime"
            results.append(Result(name, *figures, rate / flower, target))
    return results


if __name__ == "__main__":
    on_flower()
