"""Which of the fleet's models a training loop's module holds, and what the loop adds to it."""

import logging
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Model, Role, Vector
from beer_flwr.net.client import Client
from beer_flwr.torch.shared.flat_module import FlatModule

log = logging.getLogger(__name__)

_IDLE_BUFFER_BYTES = 4096  # a round. Less is not worth a warning


class ModuleSync:
    """Writes the fleet's models into the module, and reads back the buffers that it changes."""

    def __init__(self, client: Client, flat: FlatModule, frozen: Mapping[str, Array]) -> None:
        """`frozen` are the arrays that the module holds already, which need no writing."""
        self._client, self._flat, self._frozen = client, flat, frozen
        self._has_read_buffers = False

    def show(self, shown: Model) -> None:
        flat, model, self._flat.shown = self._flat, self._client.model, shown.x
        flat.write(flat.layout.views(shown.x) | flat.layout.views(shown.buffers, Role.BUFFER))
        if model.frozen is self._frozen:
            return
        flat.write(model.frozen)
        # The module's copy will do, unless its dtype has rounded the fleet's values.
        own = flat.arrays(Role.FROZEN)
        finer = {n: a for n, a in model.frozen.items() if not np.array_equal(a, own[n])}
        self._frozen = model.frozen = ChainMap(finer, cast(Any, own))

    def show_final(self, model: Model) -> None:
        """Also sets BatchNorm's counters to the run's number of steps."""
        self.show(model)
        recipe = self._client.recipe
        for name in self._flat.inventory.batch_counters:  # nodes have seen different numbers
            self._flat[name].fill_(recipe.rounds * recipe.local_steps)

    def read_buffers(self, buffers: Vector, *, after_bad_batch: bool) -> None:
        """Copies the module's buffers into `buffers`, unless a bad batch has spoilt them."""
        views = self._flat.layout.views(buffers, Role.BUFFER)
        before = {} if self._has_read_buffers else {n: view.copy() for n, view in views.items()}
        self._has_read_buffers = True
        kept = buffers.copy()
        self._flat.read(views)
        if after_bad_batch and not is_finite(buffers):
            buffers[...] = kept
        idle = [name for name, old in before.items() if np.array_equal(old, views[name])]
        if (cost := sum(views[name].nbytes for name in idle)) > _IDLE_BUFFER_BYTES:
            log.warning(
                "buffers such as %r did not change, yet cost %s bytes a round. "
                "If they never do, name them in join(..., constant=[...]).",
                *(max(idle, key=lambda name: views[name].size), f"{cost:,}"),
            )
