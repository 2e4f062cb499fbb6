"""Training with Hugging Face's `Trainer` as one node of a fleet."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainerCallback, get_scheduler

from beer_flwr.torch.loop.joining import join
from beer_flwr.torch.loop.optimizer import FleetOptimizer
from beer_flwr.torch.shared.objects import set_until

_ENDLESS = 10**9  # steps. A node may enter at any round, so the fleet says when it is done


def train(trainer: Any, bundle: Path | str, **options: Any) -> Any:
    """In place of `trainer.train()`, whose result it returns. `options` are those of `join`.

    The run's rounds replace the trainer's epochs and steps, also in the schedule that it would
    make, and where it logs, evaluates or saves after a share of them. Its `max_grad_norm` clips the
    fleet's gradient, as under DDP.
    """
    args, inner = trainer.args, trainer.create_optimizer()
    options.setdefault("max_grad_norm", args.max_grad_norm or None)
    with join(bundle, trainer.model, inner, **options) as optimizer, ExitStack() as undo:
        set_until(undo, args, "max_steps", _ENDLESS)
        set_until(undo, args, "max_grad_norm", 0)
        steps = optimizer.rounds * optimizer.recipe.local_steps
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if 0 < (share := getattr(args, name) or 0) < 1:
                set_until(undo, args, name, math.ceil(share * steps))
        trainer.lr_scheduler = trainer.lr_scheduler or get_scheduler(
            args.lr_scheduler_type,
            inner,
            num_warmup_steps=args.get_warmup_steps(steps),
            num_training_steps=steps,
            scheduler_specific_kwargs=args.lr_scheduler_kwargs,
        )
        trainer.add_callback(follower := _Follower(optimizer, args.gradient_accumulation_steps))
        undo.callback(trainer.remove_callback, follower)
        undo.enter_context(
            trainer.model.register_forward_hook(follower.after_forward, with_kwargs=True)
        )
        return trainer.train()


@dataclass
class _Follower(TrainerCallback):
    """Reports the model's loss to the fleet, and stops the trainer when the run has ended."""

    optimizer: FleetOptimizer
    accumulation: int  # batches in a step

    def after_forward(self, model: nn.Module, _: object, kwargs: Any, output: object) -> None:
        if model.training and isinstance(output, Mapping) and output.get("loss") is not None:
            # A model that is given this count divides by the tokens of all the step's batches.
            parts = 1 if kwargs.get("num_items_in_batch") is None else self.accumulation
            self.optimizer.report(parts * output["loss"])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.optimizer.finished
