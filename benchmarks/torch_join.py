"""Trains clients/pytorch_client through `join`: a relay, and a train.py process for each node.

python -m benchmarks.torch_join [--optimizer adam] [--topology ring] [--compressor NAME] [--seed N]

Beside it stands central training: a plain loop with the same model, optimizer and schedule, whose
every batch is the nodes' batches of that round together.
"""

import argparse
import os
import sys

from beer_flwr.fleet.config import Fleet
from beer_flwr.tasks import NodeInfo
from benchmarks.fleet import ROOT, deploy

CLIENT = ROOT / "clients" / "pytorch_client"


def central_accuracy(fleet: Fleet) -> float:
    sys.path.insert(0, str(CLIENT))
    import torch
    from task import parts
    from train import accuracy

    from beer_flwr.torch.shared.data import cycle

    rounds, seed, options = fleet.training.rounds, fleet.training.seed, fleet.file.task.options
    nodes = [
        parts(NodeInfo(name, index, len(fleet.names), seed, options))
        for index, name in enumerate(fleet.names)
    ]
    model, optimizer, _, test = nodes[0]
    loaders = [cycle(train) for _, _, train, _ in nodes]
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, 2 * (1 - t / rounds)))
    for _ in range(rounds):
        images, labels = map(torch.cat, zip(*map(next, loaders), strict=True))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        decay.step()
    return accuracy(model, test, "cpu")


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="sgd")
    parser.add_argument("--topology", default="auto")
    parser.add_argument("--compressor", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    settings = {
        "task.options.optimizer": args.optimizer,
        "fleet.topology": args.topology,
        "training.compressor": args.compressor,
        "fleet.pace": "slowest",  # nodes that share a few cores would be late at random
        "training.seed": args.seed,
    }
    with deploy(settings, CLIENT / "fleet.toml") as deployed:
        summaries = deployed.train(sys.executable, CLIENT / "train.py")
    nodes = [summary.nodes[0] for summary in summaries]
    accuracies = [node.metrics["accuracy"] for node in nodes]
    sender = max(nodes, key=lambda node: node.bytes_sent)
    print(f"compressor {summaries[0].settings['compressor']}")
    print(f"worst node {min(accuracies):.2%}, best node {max(accuracies):.2%}")
    print(f"central training {central_accuracy(deployed.fleet):.2%}")
    print(
        f"a node sent {sender.bytes_sent / 1e6:.2f} MB ({sender.closing_bytes_sent / 1e6:.2f} MB "
        f"to close the run) and received {sender.bytes_received / 1e6:.2f} MB"
    )


if __name__ == "__main__":
    main()
