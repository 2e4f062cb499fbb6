"""Each node's training loss in a simulation, as means over stretches of rounds."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


class NodeLosses:
    """A loss is NaN in a round in which its node has none."""

    def __init__(self, nodes: int, rounds: int) -> None:
        self._last_tenth = rounds - max(1, rounds // 10)
        self._stretch, self._end = _Means(nodes), _Means(nodes)

    def add(self, round_: int, losses: ArrayLike) -> None:
        self._stretch.add(values := np.asarray(losses, np.float64))
        if round_ > self._last_tenth:
            self._end.add(values)

    def take_range(self) -> tuple[float, float] | None:
        """The lowest and the highest of the nodes' means since the last call."""
        means, self._stretch = self._stretch.values(), _Means(self._stretch.sums.size)
        known = means[~np.isnan(means)]
        return (float(known.min()), float(known.max())) if known.size > 1 else None

    def at_the_end(self) -> list[float | None]:
        """Each node's mean over the last tenth of the rounds."""
        return [None if np.isnan(mean) else mean for mean in self._end.values().tolist()]


class _Means:
    def __init__(self, size: int) -> None:
        self.sums, self._counts = np.zeros(size), np.zeros(size)

    def add(self, values: NDArray[np.float64]) -> None:
        known = ~np.isnan(values)
        np.add(self.sums, values, out=self.sums, where=known)
        self._counts += known

    @np.errstate(invalid="ignore")
    def values(self) -> NDArray[np.float64]:
        return self.sums / self._counts
