"""A module's loss and gradients on a batch, for parameters that are given as arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from beer_flwr.core.layout import Array, Role
from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.flat_module import FlatModule
from beer_flwr.torch.task.batches import SplitBatch, with_own_generator


class ModuleGradients:
    """The part of a TorchTask that runs its module. A stack of tasks uses it too."""

    def __init__(
        self,
        model: torch.nn.Module,
        flat: FlatModule,
        loader: Iterable[Any],
        loss: Callable[[Any, Any], torch.Tensor],
    ) -> None:
        self.model, self.flat, self.loss = model, flat, loss
        self._batches = with_own_generator(loader, seed=int(torch.randint(2**62, ())))
        self._frozen: dict[str, Array | None] = dict.fromkeys(flat.names(Role.FROZEN))

    def initial_parameters(self) -> dict[str, Array]:
        parameters = self.flat.model().named(self.flat.layout)
        self._frozen = {name: parameters[name] for name in self._frozen}
        return parameters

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
