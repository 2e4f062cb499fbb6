"""Whether a model has collapsed, judged by a node's own training loss."""

import math
from collections import deque
from statistics import median

_RECENT_ROUNDS = 9
_TIMES_THE_BEST = 3
_SHARE_OF_THE_FIRST = 0.5  # a small loss may well triple by chance


class LossWatch:
    def __init__(self) -> None:
        self.first, self.best = math.nan, math.inf
        self._recent: deque[float] = deque(maxlen=_RECENT_ROUNDS)

    def note(self, loss: float) -> None:
        self._recent.append(loss)
        self.first = loss if math.isnan(self.first) else self.first
        self.best = min(self.best, median(self._recent))

    @property
    def collapsed(self) -> bool:
        if not self._recent or not 0 < self.best < self.first:
            return False  # it has learned nothing that could be lost
        limit = max(_TIMES_THE_BEST * self.best, _SHARE_OF_THE_FIRST * self.first)
        return median(self._recent) > limit
