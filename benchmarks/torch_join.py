"""Trains clients/pytorch_client through `join`: a relay, and a train.py process for each node.

python -m benchmarks.torch_join [--compressor NAME] [ARGUMENTS OF train.py]
"""

import argparse
import os
import sys

from benchmarks.fleet import ROOT, deploy

CLIENT = ROOT / "clients" / "pytorch_client"


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compressor")
    own, rest = parser.parse_known_args()
    settings = {"training.compressor": own.compressor} if own.compressor else {}
    with deploy(settings, CLIENT / "fleet.toml") as fleet:
        summaries = fleet.train(sys.executable, CLIENT / "train.py", *rest)
    nodes = [summary.nodes[0] for summary in summaries]
    accuracies = [node.metrics["accuracy"] for node in nodes]
    sender = max(nodes, key=lambda node: node.bytes_sent)
    print(f"worst node {min(accuracies):.2%}, best node {max(accuracies):.2%}")
    print(
        f"a node sent {sender.bytes_sent / 1e6:.1f} MB ({sender.closing_bytes_sent / 1e6:.1f} MB "
        f"to close the run) and received {sender.bytes_received / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    main()
