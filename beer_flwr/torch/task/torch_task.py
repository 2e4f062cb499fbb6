"""A Task made of a module, a loader and a loss, for `beer simulate` and `beer client`."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from beer_flwr.core.layout import Array
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.tasks import Stack
from beer_flwr.torch.shared.evaluation import Evaluate, evaluating
from beer_flwr.torch.shared.flat_module import FlatModule
from beer_flwr.torch.shared.node_optimizer import NodeOptimizer
from beer_flwr.torch.shared.optimizers import Optimizers
from beer_flwr.torch.shared.stepper import Stepper
from beer_flwr.torch.task.batches import SplitBatch, score
from beer_flwr.torch.task.gradients import ModuleGradients
from beer_flwr.torch.task.labels import count_labels
from beer_flwr.torch.task.stack import stack_of

if TYPE_CHECKING:
    from beer_flwr.torch.privacy.mechanism import Mechanism


class TorchTask(ModuleGradients):
    """Trains `model` as `join` would: by `optimizer`, or else by plain SGD.

    A batch `(*inputs, target)` costs `loss(model(*inputs), target)`, a dict costs
    `loss(model(**batch), batch)`, and anything else `loss(model(batch), batch)`.

    Args:
        test: a loader to evaluate on: the loss, and the accuracy of a classifier.
        evaluate: metrics of your own, from the model in eval mode and without gradients.
        optimizer: one that is made from `model`, or a list of several.
        lr: of plain SGD, for a fleet file that sets none.
        examples: the size of this node's data. Default: that of a DataLoader's data set.
        max_grad_norm, constant, averaged, local: as for `join`.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        loss: Callable[[Any, Any], torch.Tensor],
        *,
        test: Iterable[Any] | None = None,
        evaluate: Evaluate | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        lr: float = 0.05,
        examples: int | None = None,
        max_grad_norm: float | None = None,
        constant: Iterable[str] = (),
        averaged: Iterable[str] = (),
        local: Iterable[str] = (),
    ) -> None:
        if isinstance(test, Iterator):
            raise ConfigError("`test` is read many times. Pass a DataLoader or a list.")
        if optimizer is None and max_grad_norm is not None:
            raise ConfigError("max_grad_norm clips what an optimizer is handed. Pass `optimizer`.")
        self._optimizers = optimizers = None if optimizer is None else Optimizers(optimizer)
        optimized = optimizers.parameters if optimizers else None
        flat = FlatModule(model, optimized, constant=constant, averaged=averaged, local=local)
        super().__init__(model, flat, loader, loss)
        for name in flat.inventory.trained_locally:
            raise ConfigError(
                f"{name!r} is trained and local, which only `join` can do. Share it, or freeze it."
            )
        self.own_optimizer = optimizers and _task_optimizer(flat, optimizers, max_grad_norm)
        self.lr, self.roles, self.aliases = lr, flat.roles, flat.aliases
        self.num_examples = _count(loader) if examples is None else examples
        self._mechanism: Mechanism | None = None
        self.label_counts = count_labels(loader)
        self._loader, self._test, self._evaluate = loader, test, evaluate

    def gradient(self, parameters: dict[str, Array]) -> tuple[float, dict[str, Array]]:
        if not self._mechanism:
            return self.gradient_on(self.next_batch(), parameters)
        with closing(self._mechanism) as mechanism:
            while True:  # past any trial batches that are due
                self.load(parameters)  # first, since `draw` changes the module for its batch
                loss = self._backward(SplitBatch.of(mechanism.draw(), self.flat.device))
                if (noisy := mechanism.gradients()) is not None:
                    return loss, self._read(noisy, parameters)

    def make_private(self, ledger: Ledger) -> "Mechanism":
        """From now on its gradients are those of DP-SGD, for a fleet with [privacy]."""
        from beer_flwr.torch.privacy.mechanism import Mechanism  # it needs Opacus

        self._mechanism = Mechanism(self.flat, self._optimizers, ledger)
        self._mechanism.use(self._loader)
        return self._mechanism

    def evaluate(self, parameters: dict[str, Array]) -> dict[str, float]:
        self.load(parameters)
        with evaluating(self.model):
            tested = (
                {}
                if self._test is None
                else score(self.model, self.flat.device, self._test, self.loss_of)
            )
            return tested | dict(self._evaluate(self.model) if self._evaluate else {})

    def export(self, parameters: dict[str, Array]) -> dict[str, Array]:
        return self.flat.export(parameters)

    @staticmethod
    def stack(tasks: Sequence["TorchTask"]) -> Stack | None:
        # A subclass may have a gradient of its own.
        return stack_of(tasks) if all(type(task) is TorchTask for task in tasks) else None


def _task_optimizer(flat: FlatModule, optimizers: Optimizers, limit: float | None) -> NodeOptimizer:
    for wrapper in optimizers.wrappers:
        raise ConfigError(
            f"{type(wrapper).__name__} wraps another optimizer, which only `join` can run. "
            "Give TorchTask the inner one, if a run without the wrapper is what you want."
        )
    if optimizers.scheduled:
        raise ConfigError(
            "the optimizer has a scheduler, which only your own loop in `join` can step. "
            "Leave it out here: training.schedule scales the rate of a TorchTask."
        )
    return NodeOptimizer(Stepper(flat, optimizers, limit), has_loop=False)


def _count(loader: object) -> int | None:
    """The size of a DataLoader's data set, or of the part that its sampler picks."""
    if not isinstance(loader, DataLoader):
        return None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return min((len(d) for d in (loader.dataset, sampler) if isinstance(d, Sized)), default=None)
