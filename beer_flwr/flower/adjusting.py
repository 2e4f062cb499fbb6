"""BeerStrategy's `lr`, `schedule`, `momentum` and `weighting`, applied to the nodes' replies."""

from typing import Any

import numpy as np
from flwr.app import Message

from beer_flwr.core.layout import Role
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import Average
from beer_flwr.flower.app import model_in
from beer_flwr.flower.arrays import Schema, from_record, to_record
from beer_flwr.flower.grid.server import BeerGrid, Pending, phase_of


class AdjustingGrid(BeerGrid):
    """A BeerGrid that scales and averages each node's update before the strategy sees its reply.

    `weighted_by` is the metric by which the strategy weighs the replies.
    """

    def __init__(
        self, grid: Any, compressor: str, recipe: Recipe, schema: Schema, weighted_by: str
    ) -> None:
        super().__init__(grid, compressor)
        self._recipe, self._layout, self._weighted_by = recipe, schema.layout, weighted_by
        self._names = schema.names(Role.TRAINED)
        self._averages: dict[int, Average] = {}

    def _restore(self, reply: Message, pending: Pending) -> Message | None:
        restored = super()._restore(reply, pending)
        if restored and restored.has_content() and phase_of(restored) == "training":
            self._adjust(restored, pending.original)
        return restored

    def _adjust(self, reply: Message, asked: Message) -> None:
        recipe, layout, node = self._recipe, self._layout, asked.metadata.dst_node_id
        given, returned = from_record(model_in(asked)), from_record(record := model_in(reply))
        moves = {n: returned[n] - given[n] if n in returned else np.zeros(()) for n in self._names}
        update = self._averages.setdefault(node, Average(recipe))(layout.flatten(moves))
        steps = layout.views(update * recipe.lr * recipe.lr_factor(self.round))
        record.update(to_record({n: given[n] + steps[n] for n in steps if n in returned}))
        # Under uniform weighting, a node with any examples counts for one.
        for metrics in () if recipe.weigh_examples else reply.content.metric_records.values():
            metrics[self._weighted_by] = int(bool(metrics.get(self._weighted_by)))
