"""Trains clients/pytorch_client through `join`: a relay, and a train.py process for each node.

python benchmarks/torch_join.py [--set KEY=VALUE]... [ARGUMENTS OF train.py]
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.provision import bundle_path, provision
from beer_flwr.report.run_folder import SUMMARY_FILE, NodeSummary, Summary

CLIENT = Path(__file__).parents[1] / "clients" / "pytorch_client"


def train(folder: Path, overrides: list[str], arguments: list[str]) -> list[NodeSummary]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relays = f'fleet.relays=["127.0.0.1:{listener.getsockname()[1]}"]'
    # A long grace, so that a slow machine starts no run before every node is there.
    fleet = load_fleet(CLIENT / "fleet.toml", [relays, "fleet.grace=600", *overrides])
    provision(fleet, folder)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "XDG_STATE_HOME": str(folder / "state")}
    with ExitStack() as running:

        def start(*command: object) -> subprocess.Popen[bytes]:
            process = subprocess.Popen([sys.executable, *map(str, command)], env=environment)
            running.enter_context(process)
            running.callback(process.terminate)
            return process

        relay = start("-m", "beer_flwr", "relay", bundle_path(folder, "relay", "relay-0"))
        outs = {name: folder / "out" / name for name in fleet.names}
        nodes = [
            start(CLIENT / "train.py", bundle_path(folder, "node", name), "--out", out, *arguments)
            for name, out in outs.items()
        ]
        while [node.poll() for node in nodes] != [0] * len(nodes):
            if any(process.poll() for process in (relay, *nodes)):
                sys.exit("a process has failed: see above")
            time.sleep(0.2)
    texts = [(out / SUMMARY_FILE).read_text() for out in outs.values()]
    return [Summary.model_validate_json(text).nodes[0] for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    own, arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        nodes = train(Path(folder), own.set, arguments)
    accuracies = [node.metrics["accuracy"] for node in nodes]
    sender = max(nodes, key=lambda node: node.bytes_sent)
    print(f"worst node {min(accuracies):.2%}, best node {max(accuracies):.2%}")
    print(
        f"a node sent {sender.bytes_sent / 1e6:.1f} MB ({sender.closing_bytes_sent / 1e6:.1f} MB "
        f"to close the run) and received {sender.bytes_received / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    main()
