"""Poisson sampling from a user's DataLoader: each example is in each batch by its own coin.

Batches are filled up to one size with rows that do not count. So neither a step's time nor the
divisor of a mean loss depends on how many examples were drawn, and no batch is empty. The rows
are in a secret random order. Otherwise one more example would move the others to other rows, and so
to other masks of a seeded dropout.
"""

from collections import deque
from collections.abc import Iterator, Sized
from typing import Any, cast

import torch
from scipy.stats import binom
from torch import Tensor
from torch.utils import data

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.ledger import Record
from beer_flwr.torch.privacy.randomness import uniform
from beer_flwr.torch.shared.data import indices_of

_OVERFLOW = 1e-6  # the chance that a sample has more rows than that. It is never cut
_COUNT_DEVIATIONS = 5
_LOADER_OPTIONS = (
    *("dataset", "collate_fn", "pin_memory", "timeout"),
    *("num_workers", "worker_init_fn", "multiprocessing_context"),
)


class Examples:
    """A DataLoader's examples, without its order. `batch_size` is the expected size of a sample."""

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
        if (indices := indices_of(loader)) is None:
            raise ConfigError(
                f"[privacy] draws every example equally often, so it cannot follow a "
                f"{type(loader.sampler).__name__}. Leave the sampler out, and pick this node's "
                "share with Subset."
            )
        if not indices:
            raise ConfigError("the loader gives no batch: this node has no data.")
        self._loader, self.batch_size, self.collate = loader, loader.batch_size, loader.collate_fn
        self._indices = torch.tensor(sorted(set(indices)))

    def __len__(self) -> int:
        return len(self._indices)

    def load_any(self, count: int) -> list[Any]:
        """`count` examples, drawn with replacement and not yet collated."""
        indices = [self._any(count).tolist()]
        [examples] = data.DataLoader(self._loader.dataset, batch_sampler=indices, collate_fn=list)
        return cast(list[Any], examples)

    def batches(self, rate: float, rows: int) -> Iterator[tuple[Any, Tensor]]:
        """Endless batches, each with a mask of the rows that count."""
        masks: deque[Tensor] = deque()  # Workers load ahead.

        def samples() -> Iterator[list[int]]:
            while True:
                drawn = self._indices[uniform(len(self)) < rate]
                filled = torch.cat([drawn, self._any(max(0, rows - len(drawn)))])
                order = uniform(len(filled)).argsort()
                masks.append(order < len(drawn))
                yield filled[order].tolist()

        options = {key: getattr(self._loader, key) for key in _LOADER_OPTIONS}
        for batch in data.DataLoader(batch_sampler=samples(), **options):
            yield batch, masks.popleft()

    def _any(self, count: int) -> Tensor:
        return self._indices[(uniform(count) * len(self)).long()]


def rows_for(record: Record) -> int:
    """The size that batches are filled up to. It follows from the noisy count alone."""
    most = record.examples + round(_COUNT_DEVIATIONS * record.count_noise)
    return max(4, int(binom.isf(_OVERFLOW, most, record.shares[-1].sample_rate)))
