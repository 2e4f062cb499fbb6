"""Seeded random training loops, which run alike under `join` and under DistributedDataParallel.

As a script, it is one rank of DDP: RANK FOLDER. It saves what each loop ends with.
"""

import os
import random
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import torch
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler

from tests.torch.test_wrappers import Lookahead

NODES, STEPS, SEEDS = 2, 15, range(32)

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, weight_decay=0.01),
    "nesterov": lambda p: optim.SGD(p, 0.05, momentum=0.9, nesterov=True),
    "adam": lambda p: optim.Adam(p, 0.02, amsgrad=True),
    "adamw": lambda p: optim.AdamW([{"params": p[:2], "lr": 0.03}, {"params": p[2:]}], 0.01),
    "rmsprop": lambda p: optim.RMSprop(p, 0.003, momentum=0.5),
    "lookahead": lambda p: Lookahead(optim.Adam(p, 0.02)),
}
RATES = ("constant", "one-cycle", "cosine", "by epoch", "plateau", "by hand", "late warm-up")
FEATURES = (
    "accumulation",
    "batch norm",
    "branch of one node",
    "branch of some steps",
    "clamped weights",
    "closure",
    "complex",
    "float64",
    "frozen later",
    "grad scaler",
    "max_grad_norm",
    "second optimizer",
    "thawed group",
    "tied weights",
    "zero gradient",
    "zeroed in place",
)


@dataclass(frozen=True)
class Loop:
    seed: int
    optimizer: str
    rate: str
    features: frozenset

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        optimizer, rate = draw.choice(sorted(OPTIMIZERS)), draw.choice(RATES)
        features = {each for each in FEATURES if draw.random() < 0.35}
        # Plain torch cannot run these together either.
        if rate not in ("constant", "by hand"):
            features -= {"thawed group"}
        if optimizer == "lookahead" or "grad scaler" in features:
            features -= {"closure"}
        if "grad scaler" in features:
            features -= {"complex"}
        # A step of `join` is one for all optimizers. It clips their gradients together, and a
        # wrapper does not see it if another optimizer has yet to step.
        if optimizer == "lookahead":
            features -= {"second optimizer"}
        if "second optimizer" in features:
            features -= {"closure", "max_grad_norm"}
        return cls(seed, optimizer, rate, frozenset(features))

    def __contains__(self, feature):
        return feature in self.features

    @property
    def dtype(self):
        return torch.float64 if "float64" in self else torch.float32

    @property
    def options(self):
        """For `join`."""
        options = {"max_grad_norm": 0.5} if "max_grad_norm" in self else {}
        return options | ({"trained": ["backbone.*"]} if "thawed group" in self else {})

    def optimizers(self, model):
        model.backbone.requires_grad_("thawed group" not in self)
        apart = list(model.head.parameters()) if "second optimizer" in self else []
        main = [p for p in model.parameters() if p.requires_grad and p not in set(apart)]
        return [OPTIMIZERS[self.optimizer](main), *([optim.Adam(apart, 0.01)] if apart else [])]

    def batches(self, node):
        generator = torch.Generator().manual_seed(1000 * self.seed + node)
        while True:
            x = torch.randn(8, 4, generator=generator, dtype=self.dtype) + node
            yield x, x[:, :2].sin() * (1 + node)

    def train(self, node, model, forward, optimizers, batches, *, clip, no_sync=nullcontext):
        main, scaler = optimizers[0], torch.amp.GradScaler("cpu", enabled="grad scaler" in self)
        after_step, parts = self._schedule(model, getattr(main, "base", main)), self.parts
        for step in count():
            if step == 5 and "frozen later" in self:
                model.middle.requires_grad_(False)
            if step == 7 and "thawed group" in self:
                thawed = list(model.backbone.requires_grad_().parameters())
                getattr(main, "base", main).add_param_group({"params": thawed, "lr": 0.005})
            if not (drawn := list(islice(batches, parts))):
                return
            stepping = optimizers if step % 3 == 0 else optimizers[:1]

            def backward(drawn=drawn, step=step, stepping=stepping):
                model.zero_grad(set_to_none="zeroed in place" not in self)
                for number, (x, y) in enumerate(drawn, 1):
                    with no_sync() if number < parts else nullcontext():
                        loss = mse_loss(forward(x, node, step), y) / parts
                        scaler.scale(loss).backward()
                for each in stepping:
                    scaler.unscale_(each)
                clip(model.parameters())

            if "closure" in self:
                main.step(backward)
            else:
                backward()
                for each in stepping:
                    scaler.step(each)
                scaler.update()
            yield
            if "clamped weights" in self and step < STEPS - 1:
                model.head.weight.data.clamp_(-0.3, 0.3)
            after_step(step + 1)

    @property
    def parts(self):
        return 2 if "accumulation" in self else 1

    def _schedule(self, model, optimizer):
        """What the loop does after so many steps."""
        match self.rate:
            case "one-cycle":
                cycle = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS + 1)
                return lambda _: cycle.step()
            case "cosine":
                cosine = lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
                return lambda _: cosine.step()
            case "by epoch":
                halving = lr_scheduler.StepLR(optimizer, 1, 0.5)
                return lambda done: done % 5 or halving.step()
            case "late warm-up":
                linear = lr_scheduler.LinearLR(optimizer, 0.2, total_iters=8)
                return lambda done: done < 6 or linear.step()
            case "plateau":
                plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
                return lambda done: plateau.step(abs(done - 6))
            case "by hand":
                group = optimizer.param_groups[0]
                return lambda done: group.update(lr=group["lr"] * 0.9, weight_decay=done % 2 / 10)
        return lambda _: None


class Network(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop = loop
        self.backbone, self.middle = nn.Linear(4, 6, bias=False), nn.Linear(6, 6)
        self.branch, self.last, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2)
        self.norm = nn.BatchNorm1d(6) if "batch norm" in loop else nn.Identity()
        self.to(loop.dtype)
        self.turn = nn.Parameter(torch.ones(3, dtype=torch.cfloat)) if "complex" in loop else None
        generator = torch.Generator().manual_seed(loop.seed)
        for p in self.parameters():
            p.data.copy_(torch.randn(p.shape, generator=generator) / 2)
        if "tied weights" in loop:
            self.last.weight = self.branch.weight
        if "zero gradient" in loop:  # as in LoRA, the first step has one for the layers before
            self.head.weight.data.zero_()

    def forward(self, x, node, step):
        hidden = self.middle(self.norm(self.backbone(x)).tanh()).tanh()
        absent = ("branch of one node" in self.loop and node) or (
            "branch of some steps" in self.loop and step % 4 == 2
        )
        if not absent:
            hidden = hidden + self.branch(hidden).tanh()
        if self.turn is not None:
            pairs = torch.view_as_complex(hidden.view(-1, 3, 2))
            hidden = torch.view_as_real(pairs * self.turn).flatten(1)
        return self.head(self.last(hidden).tanh())


def under_ddp(loop, rank):
    model = Network(loop)
    ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def clip(parameters):
        if limit := loop.options.get("max_grad_norm"):
            nn.utils.clip_grad_norm_(parameters, limit)

    batches, optimizers = islice(loop.batches(rank), STEPS * loop.parts), loop.optimizers(model)
    list(loop.train(rank, model, ddp, optimizers, batches, clip=clip, no_sync=ddp.no_sync))
    return dict(model.named_parameters())


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = torch.distributed.FileStore(str(folder / "store"), NODES)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=NODES)
    torch.save([under_ddp(Loop.drawn(seed), rank) for seed in SEEDS], folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
