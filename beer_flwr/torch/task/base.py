"""A module's gradient on one batch, at parameters that are given as arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from beer_flwr.core.layout import Array, Role
from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.data import SplitBatch, with_own_generator
from beer_flwr.torch.shared.flat_module import FlatModule

Loss = Callable[[Any, Any], torch.Tensor]


class BaseTask:
    """The part of a TorchTask that holds its module, its loader and its loss."""

    def __init__(
        self, model: nn.Module, flat: FlatModule, loader: Iterable[Any], loss: Loss
    ) -> None:
        self.model, self.flat, self.loss = model, flat, loss
        self._batches = with_own_generator(loader, seed=int(torch.randint(2**62, ())))
        self._frozen: dict[str, Array | None] = dict.fromkeys(flat.names(Role.FROZEN))

    def next_batch(self) -> SplitBatch:
        return SplitBatch.of(next(self._batches), self.flat.device)

    def gradient_on(
        self, batch: SplitBatch, parameters: Mapping[str, Array]
    ) -> tuple[float, dict[str, Array]]:
        self.load(parameters)
        loss = self._backward(batch)
        return loss, self._read({p: p.grad for p in self.flat.trained.values()}, parameters)

    def loss_of(self, output: Any, target: Any) -> torch.Tensor:
        """The user's loss, checked to be one number."""
        loss = self.loss(output, target)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise ConfigError(f"the loss must be a tensor of one number, not {got}.")
        return loss.reshape(())

    def load(self, parameters: Mapping[str, Array]) -> None:
        """Writes the parameters into the module, except the frozen arrays of the last call."""
        names = (tensor.name for tensor in self.flat.layout.tensors)
        self.flat.write(
            {n: parameters[n] for n in names if parameters[n] is not self._frozen.get(n)}
        )
        self._frozen = {name: parameters[name] for name in self._frozen}

    @torch.enable_grad()
    def _backward(self, batch: SplitBatch) -> float:
        loss = self.loss_of(batch.on(self.model), batch.target)
        if loss.requires_grad:  # else this batch has reached no trained parameter
            loss.backward()  # type: ignore[no-untyped-call]
        return loss.item()

    def _read(
        self, gradients: Mapping[torch.Tensor, torch.Tensor | None], parameters: Mapping[str, Array]
    ) -> dict[str, Array]:
        """The gradients as arrays. The buffers' new values go into `parameters`."""
        vector = self.flat.gradient(gradients)
        self.model.zero_grad()
        self.flat.require_constant()
        self.flat.read({name: parameters[name] for name in self.flat.names(Role.BUFFER)})
        return {**self.flat.layout.views(vector)}
