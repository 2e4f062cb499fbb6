"""The apps of benchmarks/flower_apps on their own strategy, and on BEER by both routes.

    python -m benchmarks.flower_shapes [--seeds N] [APP ...]

It needs torch, peft, opacus, scikit-learn and jax.
"""

import argparse
import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.flower_routes import inside_flower, over_relays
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
beer = false
seed = 0
"""


def measure(name: str, seed: int) -> list[tuple[float, float]]:
    """The accuracy and a node's bytes both ways: on its own strategy, inside, and over relays."""
    with TemporaryDirectory() as scratch:
        app, score = Path(scratch), Path(scratch, "score.json")
        text = PYPROJECT.format(name=name, rounds=APPS[name][1], score=json.dumps(str(score)))
        (app / "pyproject.toml").write_text(text)
        results = []
        for route, beer in ((inside_flower, False), (inside_flower, True), (over_relays, False)):
            moved = sum(route(app, NODES, {"seed": seed, "beer": beer}))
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
    head = ["App", "Rounds", "Own strategy", "Inside Flower", "Over relays", "Worst seed"]
    print(markdown([[*head, "Fewer bytes, inside", "Over relays"]]))
    for name in given.names or APPS:
        runs = np.array([measure(name, seed) for seed in range(given.seeds)])
        scores, moved = runs.mean(axis=0).T
        worst = 100 * (runs[:, 1:, 0] - runs[:, :1, 0]).min()
        cells = [*map(str, APPS[name]), *(f"{score:.1%}" for score in scores), f"{worst:+.1f}"]
        cells += [f"{moved[0] / each:.1f} times" for each in moved[1:]]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
