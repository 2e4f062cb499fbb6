"""Accuracy and bytes of clients/flower_app on FedAvg, on BEER inside Flower, and over relays.

    python -m benchmarks.flower_vs_fedavg [--seeds N] [--data-dir DIR] [ROUNDS ...]

Each final model is scored on the whole test set, and all figures are medians over the seeds.
FedAvg also sends its model out for each evaluation, which the last column leaves out.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from flwr.clientapp import ClientApp

from beer_flwr.flower.project import Project
from benchmarks.flower_routes import inside_flower, over_relays
from benchmarks.results import markdown, size

APP = Path(__file__).parents[1] / "clients" / "flower_app"
NODES = 10
ROUTES = {
    "FedAvg": (inside_flower, "fedavg"),
    "BEER inside Flower": (inside_flower, "beer"),
    "BEER over relays": (over_relays, "fedavg"),
}


def measure(route: str, rounds: int, seed: int, data: str) -> tuple[float, float, float]:
    """The accuracy, and a node's upload and download."""
    run, strategy = ROUTES[route]
    with TemporaryDirectory() as scratch:
        saved = Path(scratch, "model.npz")
        settings = {"data-dir": data, "num-server-rounds": rounds, "seed": seed}
        moved = run(APP, NODES, settings | {"strategy": strategy, "save-to": str(saved)})
        weights = list(np.load(saved).values())
    Project(APP, {}).load("clientapp", ClientApp)
    from fashion_app import task

    return task.test(weights, *task.load_split(data, "t10k"))["accuracy"], *moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="*", type=int, default=[3, 5, 40])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data-dir", default=Project(APP, {}).run_config["data-dir"])
    given = parser.parse_args()
    head = ["Rounds", "", "Accuracy", "Worst seed", "Upload", "Download", "Fewer bytes in all"]
    print(markdown([[*head, "Than its training alone"]]))
    for rounds in given.rounds:
        fedavg = None
        for route in ROUTES:
            runs = np.array([measure(route, rounds, s, given.data_dir) for s in range(given.seeds)])
            fedavg = runs if fedavg is None else fedavg
            (accuracy, up, down), (_, their_up, their_down) = np.median([runs, fedavg], axis=1)
            cells = [str(rounds), route, f"{accuracy:.1%}", "", size(up), size(down), "", ""]
            if runs is not fedavg:
                cells[3] = f"{100 * (runs - fedavg)[:, 0].min():+.1f}"
                totals = their_up + their_down, 2 * their_up
                cells[6:] = [f"{total / (up + down):.1f} times" for total in totals]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
