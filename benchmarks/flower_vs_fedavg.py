"""Accuracy and bytes of clients/flower_app on FedAvg, on BEER inside Flower, and over relays.

    scripts/offline python -m benchmarks.flower_vs_fedavg [--data-dir DIR] [--rounds N] [--seed N]

The first two run in Flower's simulation runtime, where every message's content is measured as
protobuf. The third is `beer simulate`. Each final model is scored on the whole test set.
"""

import argparse
import json
import logging
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from flwr.clientapp import ClientApp
from flwr.common.serde import recorddict_to_proto
from flwr.serverapp import ServerApp
from safetensors.numpy import load_file

from beer_flwr.flower.project import Project
from benchmarks.flower_runtime import simulate

APP = Path(__file__).parents[1] / "clients" / "flower_app"


class Meter:
    """A Grid that counts bytes. The closing begins once the last train message is answered."""

    def __init__(self, grid):
        self.grid = grid
        self.run, self.closing = Counter(), Counter()

    def get_node_ids(self):
        return self.grid.get_node_ids()

    def send_and_receive(self, messages, timeout):
        sent = list(messages)
        replies = list(self.grid.send_and_receive(sent, timeout=timeout))
        self.closing.update(down=size(sent), up=size(replies))
        if any(message.metadata.message_type == "train" for message in sent):
            self.run += self.closing
            self.closing.clear()
        return replies


def size(messages):
    return sum(recorddict_to_proto(message.content).ByteSize() for message in messages)


def inside_flower(strategy, settings, nodes, folder):
    saved = folder / f"{strategy}.npz"
    meters = []

    def main(grid, context):
        meters.append(Meter(grid))
        Project(APP, {}).load("serverapp", ServerApp)(meters[0], context)

    simulate(APP, settings | {"strategy": strategy, "save-to": str(saved)}, nodes, main, cores=1)
    run, closing = meters[0].run, meters[0].closing
    totals = run["up"], closing["up"], run["down"] + closing["down"]
    return list(np.load(saved).values()), *(total / nodes for total in totals)


def over_relays(settings, nodes, folder):
    values = {"fleet.nodes": nodes, "training.rounds": settings["num-server-rounds"]}
    values |= {f"task.options.run-config.{key}": value for key, value in settings.items()}
    overrides = [f"--set={key}={json.dumps(value)}" for key, value in values.items()]
    command = ["simulate", APP / "fleet.toml", "--out", folder / "relays", *overrides]
    subprocess.run([sys.executable, "-m", "beer_flwr", *command], check=True, stdout=sys.stderr)
    summary = json.loads((folder / "relays" / "summary.json").read_text())
    sent, closing, received = (
        np.mean([node[key] for node in summary["nodes"]])
        for key in ("bytes_sent", "closing_bytes_sent", "bytes_received")
    )
    model = load_file(folder / "relays" / "model.safetensors")
    return [model[name] for name in sorted(model)], sent - closing, closing, received


def main():
    project = Project(APP, {})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default=project.run_config["data-dir"])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--nodes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    settings = {"data-dir": given.data_dir, "num-server-rounds": given.rounds, "seed": given.seed}
    logging.getLogger("flwr").setLevel(logging.WARNING)

    project.load("clientapp", ClientApp)
    from fashion_app import task

    test_set = task.load_split(given.data_dir, "t10k")
    with TemporaryDirectory() as name:
        runs = {
            "FedAvg": lambda: inside_flower("fedavg", settings, given.nodes, Path(name)),
            "BEER inside Flower": lambda: inside_flower("beer", settings, given.nodes, Path(name)),
            "BEER over relays": lambda: over_relays(settings, given.nodes, Path(name)),
        }
        print("| | Accuracy | Upload in training | Of FedAvg's | Upload to close | Download |")
        print("|---|---|---|---|---|---|")
        baseline = None
        for label, run in runs.items():
            weights, training, closing, download = run()
            baseline = baseline or training
            print(
                f"| {label} | {task.test(weights, *test_set)['accuracy']:.2%} "
                f"| {training / 1e6:.2f} MB | {training / baseline:.1%} "
                f"| {closing / 1e6:.2f} MB | {download / 1e6:.2f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
