"""Random batches for one node, and the same batches for a whole fleet at once."""

from collections.abc import Iterator, Sequence

import numpy as np

from beer_flwr.core.layout import Array
from beer_flwr.tasks.task import NodeInfo

_ROUNDS_AHEAD = 16


class Shard:
    """The indices of one node's examples, from which it draws batches with replacement."""

    def __init__(self, indices: Array, node: NodeInfo, batch_size: int) -> None:
        self.indices = indices.astype(np.int32)  # a copy: a view would keep the whole order alive
        self._batch_size = batch_size
        self._rng = np.random.default_rng([node.seed, node.index])

    def batches(self, count: int) -> Array:
        """The next `count` batches, one a row."""
        return self.indices[self._rng.integers(len(self.indices), size=(count, self._batch_size))]


def stacked_batches(shards: Sequence[Shard]) -> Iterator[Array]:
    """Yields every node's next batch, one a row, without end."""
    while True:
        yield from np.stack([shard.batches(_ROUNDS_AHEAD) for shard in shards], axis=1)
