"""Drawing batches from a loader, and calling a model on one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, SubsetRandomSampler

from beer_flwr.errors import ConfigError

Batch = TypeVar("Batch")


def cycle(loader: Iterable[Batch]) -> Iterator[Batch]:
    """Epoch after epoch. Unlike itertools.cycle it keeps no batch, so each epoch is reshuffled."""
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise ConfigError(
                "the loader is an iterator, and has run out. Pass something that can start "
                "again, such as a DataLoader or a list."
                if isinstance(loader, Iterator)
                else "the loader gives no batch. Either this node has no data, "
                "or drop_last=True has dropped its only batch."
            )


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


def indices_of(loader: "DataLoader[Any]") -> Sequence[int] | None:
    """Which examples of its data set a loader draws. None unless it draws them equally often."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    return sampler if isinstance(sampler, list | tuple | range) else None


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
