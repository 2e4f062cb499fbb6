"""Batches whose loss or gradient is not finite. One is skipped, and many in a row are an error."""

import logging

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import BadDataError
from beer_flwr.text import counted

log = logging.getLogger(__name__)

_MOST_IN_A_ROW = 20


class BadBatches:
    """Counts a node's skipped batches. The caller sets `in_a_row` to 0 after a good one."""

    def __init__(self, node: str) -> None:
        self.count = self.in_a_row = 0
        self.is_logged = True
        self._node, self._most = node, 1

    def prepare(self, recipe: Recipe) -> None:
        """Lowers the limit for a short run, which must not end well without having trained."""
        self._most = max(1, min(_MOST_IN_A_ROW, (recipe.rounds * recipe.local_steps + 1) // 2))

    def skip(self) -> None:
        self.count += 1
        self.in_a_row += 1
        if self.in_a_row >= self._most:
            times = f" {counted(self.in_a_row, 'time')} in a row" * (self.in_a_row > 1)
            raise BadDataError(f"its loss or gradient was not finite{times}")
        if self.count == 1 and self.is_logged:
            log.warning("%s skips a batch whose loss or gradient is not finite", self._node)
