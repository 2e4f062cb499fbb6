"""Poisson sampling from a user's DataLoader: each example is in each batch by its own coin.

Batches are filled up to one size with rows that do not count. So neither a step's time nor the
divisor of a mean loss depends on how many examples were drawn, and no batch is empty.
"""

from collections import deque
from collections.abc import Iterator, Sequence, Sized
from typing import Any, cast

import numpy as np
from scipy.stats import binom
from torch.utils import data

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.ledger import Record
from beer_flwr.torch.dpsgd.randomness import uniform

_OVERFLOW = 1e-6  # the chance that a sample has more rows than that. It is never cut
_COUNT_DEVIATIONS = 5


class Examples:
    """It keeps the loader's data set, collate_fn and workers. `batch_size` is the expected one."""

    def __init__(self, loader: object) -> None:
        if not (
            isinstance(loader, data.DataLoader)
            and isinstance(loader.dataset, Sized)
            and not isinstance(loader.dataset, data.IterableDataset)
            and loader.batch_size
        ):
            raise ConfigError(
                "[privacy] draws each batch itself, example by example. So the loader must be a "
                "DataLoader with a batch_size, over a data set that has a length and an index."
            )
        self.loader, self.batch_size = loader, loader.batch_size
        self._indices = np.unique(_population(loader))
        if not len(self._indices):
            raise ConfigError("the loader gives no batch: this node has no data.")

    def __len__(self) -> int:
        return len(self._indices)

    def any(self, count: int) -> list[int]:
        """With replacement."""
        return cast(list[int], self._indices[(uniform(count) * len(self)).long().numpy()].tolist())

    def load(self, indices: list[int]) -> Any:
        return next(iter(data.DataLoader(**self._common(), batch_sampler=[indices])))

    def batches(self, rate: float, rows: int) -> Iterator[tuple[Any, int, int]]:
        """For ever a batch, its rows, and how many of its first rows count."""
        sizes: deque[tuple[int, int]] = deque()  # workers load ahead

        def samples() -> Iterator[list[int]]:
            while True:
                drawn = self._indices[uniform(len(self)).numpy() < rate].tolist()
                sizes.append((max(rows, len(drawn)), len(drawn)))
                yield drawn + self.any(max(0, rows - len(drawn)))

        kept = "num_workers", "worker_init_fn", "multiprocessing_context", "pin_memory", "timeout"
        options = self._common() | {key: getattr(self.loader, key) for key in kept}
        for batch in data.DataLoader(batch_sampler=samples(), **options):
            yield batch, *sizes.popleft()

    def _common(self) -> dict[str, Any]:
        return {"dataset": self.loader.dataset, "collate_fn": self.loader.collate_fn}


def rows_for(record: Record) -> int:
    """From the noisy count alone."""
    most = record.examples + round(_COUNT_DEVIATIONS * record.count_noise)
    return max(4, int(binom.isf(_OVERFLOW, most, record.shares[-1].sample_rate)))


def _population(loader: "data.DataLoader[Any]") -> Sequence[int]:
    sampler: Any = loader.sampler
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    if isinstance(sampler, list | tuple | range):
        return sampler
    raise ConfigError(
        f"[privacy] draws every example equally often, so it cannot follow a "
        f"{type(sampler).__name__}. Leave the sampler out, and pick this node's share with Subset."
    )
