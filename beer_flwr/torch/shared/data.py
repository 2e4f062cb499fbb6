"""Reading a user's loader: its batches, and which examples it draws."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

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


def indices_of(loader: "DataLoader[Any]") -> Sequence[int] | None:
    """Which examples of its data set a loader draws. None unless it draws them equally often."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    return sampler if isinstance(sampler, list | tuple | range) else None
