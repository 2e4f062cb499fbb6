"""Each node's training loss in a simulation, as means over stretches of rounds."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


class NodeLosses:
    """Sums of each node's losses, since the last range was taken and over the last tenth."""

    def __init__(self, nodes: int, rounds: int) -> None:
        self._last_tenth = rounds - max(1, rounds // 10)
        # Each has two rows: the nodes' sums, and their counts.
        self._stretch, self._end = np.zeros((2, nodes)), np.zeros((2, nodes))

    def add(self, round_: int, losses: ArrayLike) -> None:
        """Takes a loss for each node, which is NaN if it has none in this round."""
        known = ~np.isnan(losses)
        for sums in (self._stretch, self._end) if round_ > self._last_tenth else (self._stretch,):
            sums += [np.where(known, losses, 0), known]

    def take_range(self) -> tuple[float, float] | None:
        """The lowest and the highest of the nodes' means since the last call."""
        known = [mean for mean in _means(self._stretch) if mean is not None]
        self._stretch[:] = 0
        return (min(known), max(known)) if known[1:] else None

    def at_the_end(self) -> list[float | None]:
        """Each node's mean over the last tenth of the rounds."""
        return _means(self._end)


def _means(sums: NDArray[np.float64]) -> list[float | None]:
    return [total / count if count else None for total, count in sums.T.tolist()]
