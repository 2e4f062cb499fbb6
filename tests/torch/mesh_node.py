"""One node of test_mesh.py, as a script. It notes its weights and its rate in every round."""

import json
import os
import signal
import sys
import zlib
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from beer_flwr.torch import join
from tests.support.processes import eventually
from tests.torch.support import Zoo, token_batches


def main(
    folder,
    index,
    *,
    dtype="float32",
    rounding=0,
    decay=None,
    by_hand=False,
    wait_at=None,
    die_at=None,
):
    model = Zoo().to(getattr(torch, dtype))
    adam = torch.optim.Adam(model.parameters(), lr := 0.03)
    adam.register_step_post_hook(lambda *_: model.head.bias.mul_(1 + rounding))
    scheduler = decay and torch.optim.lr_scheduler.ExponentialLR(adam, decay)
    name = f"node-{index}"
    folders = {"state": folder / "state" / name, "out": folder / "out" / name}
    with join(folder / "bundles" / "nodes" / name, model, adam, **folders) as optimizer:
        for count, (tokens, target) in enumerate(optimizer.batches(token_batches(index))):
            weights = torch.cat([p.detach().float().flatten() for p in model.parameters()])
            print("holds", optimizer.round, zlib.crc32(weights.numpy()), flush=True)
            if optimizer.round == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if optimizer.round == wait_at:
                eventually((folder / "gate").exists)
            optimizer.zero_grad()
            cross_entropy(model(tokens), target).backward()
            if by_hand:
                optimizer.param_groups[0]["lr"] = lr * 0.99**count
                torch.nn.utils.clip_grad_norm_(model.head.parameters(), 0.5)
            optimizer.step()
            if scheduler:
                scheduler.step()
        [(tokens, target)] = token_batches(9, 1)
        optimizer.metrics["accuracy"] = (model.eval()(tokens).argmax(1) == target).float().mean()


if __name__ == "__main__":
    main(Path.cwd(), int(sys.argv[1]), **json.loads(sys.argv[2]))
