"""A TorchTask's batches: drawing them, calling the model on one, and scoring a test set."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.data import Batch, cycle


def with_own_generator(loader: Iterable[Batch], seed: int) -> Iterator[Batch]:
    """A `cycle` whose shuffles depend on nothing else that draws from torch's global generator.

    So a node gets the same batches alone as in a stack, where all nodes share that generator.
    """
    source, state = cycle(loader), torch.Generator().manual_seed(seed).get_state()
    while True:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            batch, state = next(source), torch.get_rng_state()
        yield batch


@dataclass(frozen=True)
class SplitBatch:
    """A batch, split into the model's arguments and the loss's target."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    target: Any

    @classmethod
    def of(cls, batch: Any, device: torch.device) -> "SplitBatch":
        batch = _to_device(batch, device)
        if isinstance(batch, Mapping):
            return cls((), batch, batch)
        parts = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
        return cls(parts[:-1] or parts, {}, parts[-1])

    @property
    def size(self) -> int:
        """The number of examples."""
        values = (*self.args, *self.kwargs.values(), self.target)
        return next((len(v) for v in values if isinstance(v, torch.Tensor) and v.ndim), 1)

    def on(self, model: Callable[..., Any]) -> Any:
        """The model's output for this batch."""
        return model(*self.args, **self.kwargs)


def _to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [_to_device(part, device) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)  # `_make` is a named tuple's
    return batch


def score(
    model: nn.Module,
    device: torch.device,
    loader: Iterable[Any],
    loss_of: Callable[[Any, Any], torch.Tensor],
) -> dict[str, float]:
    """The mean loss, and the accuracy of a classifier."""
    loss = seen = right = labels = 0.0
    for batch in (SplitBatch.of(each, device) for each in loader):
        output, target = batch.on(model), batch.target
        loss += loss_of(output, target).item() * batch.size
        seen += batch.size
        if _are_class_scores(output, target):
            right += (output.argmax(1) == target).sum().item()
            labels += (target >= 0).sum().item()  # -100 marks a label to ignore
    if not seen:
        raise ConfigError("the `test` loader gives no batch.")
    return ({"accuracy": right / labels} if labels else {}) | {"loss": loss / seen}


def _are_class_scores(output: object, target: object) -> bool:
    """Whether they are scores and labels, in the shapes that cross_entropy takes."""
    return (
        isinstance(output, torch.Tensor)
        and isinstance(target, torch.Tensor)
        and not target.is_floating_point()
        and output.ndim > 1
        and output.shape[1] > 1
        and target.shape == output.shape[:1] + output.shape[2:]
    )
