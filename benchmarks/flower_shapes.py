"""The apps of benchmarks/flower_apps on their own strategy, uncompressed and through BeerGrid.

    python -m benchmarks.flower_shapes [--seeds N] [APP ...]

It needs torch, peft, opacus, scikit-learn and jax.
"""

import argparse
import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from beer_flwr.fleet.config import load_fleet
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.grid.engine import run_on_a_grid
from beer_flwr.simulate.observer import Observer
from benchmarks.results import markdown

NODES = 10
APPS = {
    "custom_strategy": ("PyTorch with BatchNorm, and a custom strategy", 15),
    "scikit_learn": ("scikit-learn", 15),
    "with_jax": ("JAX", 15),
    "lora": ("LoRA by PEFT", 15),
    "private": ("Opacus", 15),
    "fedprox": ("FedProx, 3 nodes of 10 a round", 30),
    "fedadam": ("FedAdam", 20),
    "local_head": ("A local head", 15),
}
PYPROJECT = """
[tool.flwr.app.components]
clientapp = "benchmarks.flower_apps.{name}:client"
serverapp = "benchmarks.flower_apps.{name}:server"

[tool.flwr.app.config]
num-server-rounds = {rounds}
score-file = {score}
seed = 0
"""


def measure(name: str, seed: int) -> list[tuple[float, float]]:
    """The accuracy and a node's bytes both ways: uncompressed, and compressed."""
    with TemporaryDirectory() as scratch:
        app, score = Path(scratch), Path(scratch, "score.json")
        text = PYPROJECT.format(name=name, rounds=APPS[name][1], score=json.dumps(str(score)))
        (app / "pyproject.toml").write_text(text)
        results = []
        for algorithm in ("fedavg", "auto"):
            settings = [f"task.use=flower:{app}", f"fleet.nodes={NODES}", f"training.seed={seed}"]
            settings += [f"task.options.run-config.seed={seed}", f"training.algorithm={algorithm}"]
            folder = RunFolder.create(app / algorithm)
            verdict = run_on_a_grid(load_fleet(None, settings), folder, Observer()).verdict
            moved = verdict.bytes_sent + verdict.bytes_received
            results.append((json.loads(score.read_text()), moved))
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="APP", help=f"of {', '.join(APPS)}")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.names) - set(APPS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(APPS)}")
    logging.getLogger("flwr").addFilter(lambda record: "is set to 0.0" not in record.getMessage())
    head = ["App", "Rounds", "Uncompressed", "BeerGrid", "Worst seed", "Fewer bytes"]
    print(markdown([head]))
    for name in given.names or APPS:
        runs = np.array([measure(name, seed) for seed in range(given.seeds)])
        scores, moved = runs.mean(axis=0).T
        worst = 100 * (runs[:, 1:, 0] - runs[:, :1, 0]).min()
        cells = [*map(str, APPS[name]), *(f"{score:.1%}" for score in scores), f"{worst:+.1f}"]
        cells += [f"{moved[0] / each:.1f} times" for each in moved[1:]]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
