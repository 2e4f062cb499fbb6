"""Runs the manual's sample for Trainer or Lightning as one node: FRAMEWORK BUNDLE [BATCHES]."""

import runpy
import sys

import torch
from mine import make_loader, make_model
from safetensors.torch import save_file
from torch import nn

from beer_flwr.torch import node_info

framework, bundle, *batches = sys.argv[1:]
node, network, seen = node_info(bundle), make_model(), []
dataset = make_loader(node.index).dataset


def loss(points, labels):
    seen.append(1)
    if batches and len(seen) > int(batches[0]):
        raise InterruptedError
    return nn.functional.cross_entropy(network(points), labels)


if framework == "lightning":
    from lightning import LightningModule

    class Model(LightningModule):
        def training_step(self, batch):
            return loss(*batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    sample, given = "with_lightning.py", {"loader": torch.utils.data.DataLoader(dataset, 32)}
else:

    class Model(nn.Module):
        def forward(self, points, labels):
            return {"loss": loss(points, labels)}

    rows = [{"points": points, "labels": label} for points, label in dataset]
    sample, given = "with_trainer.py", {"dataset": rows}

model = Model()
model.network = network
after = runpy.run_path(sample, given | {"bundle": bundle, "model": model})
if framework == "transformers":  # a second call of `train` must clip as well
    assert (after["args"].max_grad_norm, after["args"].max_steps) == (1.0, -1)
save_file(network.state_dict(), f"{node.name}.safetensors")
