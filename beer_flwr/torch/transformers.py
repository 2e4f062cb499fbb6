"""Training with Hugging Face's `Trainer` as one node of a fleet."""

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
    make. Its `max_grad_norm` clips the fleet's gradient, as under DDP.
    """
    args, inner = trainer.args, trainer.create_optimizer()
    options.setdefault("max_grad_norm", args.max_grad_norm or None)
    with join(bundle, trainer.model, inner, **options) as optimizer, ExitStack() as undo:
        set_until(undo, args, "max_steps", _ENDLESS)
        set_until(undo, args, "max_grad_norm", 0)
        steps = optimizer.rounds * optimizer.recipe.local_steps
        schedule = args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs
        trainer.lr_scheduler = trainer.lr_scheduler or get_scheduler(
            args.lr_scheduler_type, inner, *schedule
        )
        trainer.add_callback(follower := _Follower(optimizer))
        undo.callback(trainer.remove_callback, follower)
        undo.enter_context(trainer.model.register_forward_hook(follower.after_forward))
        return trainer.train()


@dataclass
class _Follower(TrainerCallback):
    """Reports the model's loss to the fleet, and stops the trainer when the run has ended."""

    optimizer: FleetOptimizer

    def after_forward(self, model: nn.Module, _: object, output: object) -> None:
        if model.training and isinstance(output, Mapping):
            self.optimizer.report(output.get("loss"))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.optimizer.finished
