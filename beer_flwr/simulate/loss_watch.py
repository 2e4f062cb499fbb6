"""Noticing a run that blew up and yet stayed finite, which no single node can tell."""

from collections import deque
from statistics import fmean

_BLOWN_UP = 5  # times the first loss
_RECOVERED = 0.5


class LossWatch:
    """Give it the fleet's mean training loss of each round."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._peak = (0.0, 0)
        self._latest: deque[float] = deque(maxlen=10)

    def add(self, round_: int, loss: float) -> None:
        self._first = loss if self._first is None else self._first
        self._peak = max(self._peak, (loss, round_))
        self._latest.append(loss)

    def doubt(self, lr: float) -> str | None:
        first, (peak, round_) = self._first or 0, self._peak
        if not 0 < _BLOWN_UP * first < peak or fmean(self._latest) < _RECOVERED * first:
            return None
        return (
            f"the run has not learned. Its loss went from {first:.3g} up to {peak:.3g} in round "
            f"{round_}, and ended at {self._latest[-1]:.3g}. Lower training.lr (now {lr:g})."
        )
