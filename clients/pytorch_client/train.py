"""An ordinary PyTorch training loop, as one node of a fleet."""

import argparse
import sys

import torch
from task import OPTIMIZERS, parts
from torch.nn.functional import cross_entropy

from beer_flwr.errors import BeerError
from beer_flwr.torch import join, node_info


def main(args: argparse.Namespace) -> None:
    overrides = {"data": args.data, "optimizer": args.optimizer, "lr": args.lr}
    model, optimizer, train, test = parts(node_info(args.bundle), args.device, **overrides)

    with join(
        args.bundle, model, optimizer, state=args.state, out=args.out, examples=len(train.dataset)
    ) as optimizer:
        for images, labels in optimizer.batches(train):
            optimizer.zero_grad()
            loss = cross_entropy(model(images.to(args.device)), labels.to(args.device))
            loss.backward()
            optimizer.step(loss=loss)
        optimizer.metrics["accuracy"] = accuracy(model, test, args.device)


@torch.no_grad()
def accuracy(model, batches, device) -> float:
    model.eval()
    hits = [model(images.to(device)).argmax(1).cpu() == labels for images, labels in batches]
    return torch.cat(hits).double().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="this node's folder, from `beer init`")
    parser.add_argument(
        "--optimizer", type=str.lower, choices=OPTIMIZERS, help="the same on all nodes"
    )
    parser.add_argument("--lr", type=float, help="default: 0.05 for sgd, 0.001 for adam")
    parser.add_argument("--data", help="a folder with the four IDX files")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--state", help="where checkpoints go")
    parser.add_argument("--out", help="where model.safetensors and summary.json go")
    try:
        main(parser.parse_args())
    except BeerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
