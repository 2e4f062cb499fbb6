"""Writing the fleet's models into a training loop's module, and reading its buffers back."""

import logging
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Model, Role, Vector
from beer_flwr.net.client.client import Client
from beer_flwr.torch.shared.flat_module import FlatModule

log = logging.getLogger(__name__)

_IDLE_BUFFER_BYTES = 4096  # a round. Less is not worth a warning


class ModuleSync:
    """Keeps a loop's module and the node's model alike.

    `frozen` are the frozen arrays that the module holds already, and so need no writing.
    """

    def __init__(self, client: Client, flat: FlatModule, frozen: Mapping[str, Array]) -> None:
        self._client, self.flat, self._frozen = client, flat, frozen
        self._has_read_buffers = False

    def load(self, loaded: Model) -> None:
        """Writes a model into the module. The frozen tensors are those of the node's own."""
        flat, model = self.flat, self._client.model
        flat.loaded = model.x if loaded.x is model.x else None
        flat.write(flat.layout.views(loaded.x) | flat.layout.views(loaded.buffers, Role.BUFFER))
        if model.frozen is not self._frozen:
            flat.write(model.frozen)
            # The module's copy will do, unless its dtype has rounded the fleet's values.
            own = flat.arrays(Role.FROZEN)
            finer = {n: a for n, a in model.frozen.items() if not np.array_equal(a, own[n])}
            self._frozen = model.frozen = ChainMap(finer, cast(Any, own))

    def load_final(self, model: Model) -> None:
        """Writes the run's last model, and sets BatchNorm's counters to its number of steps."""
        self.load(model)
        for name in self.flat.inventory.batch_counters:  # nodes have seen different numbers
            self.flat[name].fill_(self._client.recipe.rounds * self._client.recipe.local_steps)

    def read_buffers(self, buffers: Vector, *, after_bad_batch: bool) -> None:
        """Copies the module's buffers into `buffers`, unless a bad batch has spoilt them."""
        before = buffers.copy()
        old, new = (self.flat.layout.views(each, Role.BUFFER) for each in (before, buffers))
        self.flat.read(new)
        if after_bad_batch and not is_finite(buffers):
            buffers[...] = before
        idle = [] if self._has_read_buffers else [n for n in new if np.array_equal(old[n], new[n])]
        self._has_read_buffers = True
        if (cost := sum(new[name].nbytes for name in idle)) > _IDLE_BUFFER_BYTES:
            log.warning(
                "buffers such as %r did not change, yet cost %s bytes a round. "
                "If they never do, name them in join(..., constant=[...]).",
                *(max(idle, key=lambda name: new[name].size), f"{cost:,}"),
            )
