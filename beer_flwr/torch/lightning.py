"""Training with Lightning as one node of a fleet."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from beer_flwr.torch.loop.joining import join


class Join(Callback):
    """Makes `trainer.fit` train as one node of a fleet. `options` are those of `join`.

    The run's rounds replace the trainer's epochs and steps.
    """

    def __init__(self, bundle: Path | str, **options: Any) -> None:
        self._bundle, self._options, self._block = bundle, options, ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.optimizer = self._block.enter_context(
            join(self._bundle, pl_module, trainer.optimizers, **self._options)
        )
        steps = self.optimizer.rounds * self.optimizer.recipe.local_steps
        if trainer.lr_scheduler_configs and trainer.estimated_stepping_batches != steps:
            rank_zero_warn(
                f"The run has {steps} steps, and the trainer has planned for "
                f"{trainer.estimated_stepping_batches}. If the schedule takes its length from the "
                f"trainer, pass max_steps={steps} in place of max_epochs."
            )
        # A node may enter at any round, so the fleet says when it is done.
        trainer.fit_loop.max_epochs = trainer.fit_loop.epoch_loop.max_steps = -1
        trainer.should_stop = self.optimizer.finished

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self.optimizer.report(loss * trainer.accumulate_grad_batches)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.optimizer.end_batch()
        trainer.should_stop |= self.optimizer.finished

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._block.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._block.__exit__(type(error), error, error.__traceback__)
