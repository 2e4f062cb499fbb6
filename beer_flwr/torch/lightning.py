"""Training with Lightning as one node of a fleet."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from beer_flwr.torch.loop.joining import join


class Join(Callback):
    """Makes `trainer.fit` train as one node of a fleet. `options` are those of `join`.

    The run's rounds replace the trainer's epochs.
    """

    def __init__(self, bundle: Path | str, **options: Any) -> None:
        self._bundle, self._options, self._block = bundle, options, ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.optimizer = self._block.enter_context(
            join(self._bundle, pl_module, trainer.optimizers, **self._options)
        )
        trainer.fit_loop.max_epochs, trainer.should_stop = -1, self.optimizer.finished

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self.optimizer.report(loss * trainer.accumulate_grad_batches)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.optimizer.end_batch()
        trainer.should_stop |= self.optimizer.finished

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._block.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._block.__exit__(type(error), error, error.__traceback__)
