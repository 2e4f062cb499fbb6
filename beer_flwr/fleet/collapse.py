"""Whether a model has collapsed, judged by a node's own training loss at each checkpoint.

A node's own loss may also rise on the way to the fleet's optimum. So the loss must have stayed low
for a whole interval, and have left that level abruptly.
"""

import math
from collections import deque
from statistics import median, quantiles

_RECENT_ROUNDS, _KEPT_ROUNDS = 9, 1000
_TIMES_THE_CALM = 3
_SHARE_OF_THE_FIRST = 0.5  # a small loss may well triple by chance


class CollapseDetector:
    """Follows a node's training loss, and says at each checkpoint whether it has jumped.

    `first` is the run's first loss, and `calm` the upper quartile of recent healthy intervals.
    """

    def __init__(self, first: float = math.nan, calm: float = math.inf) -> None:
        self.first = first
        self._levels = deque([calm], maxlen=2)  # the last interval may hold a collapse's beginning
        self._losses: deque[float] = deque(maxlen=_KEPT_ROUNDS)
        self._collapsed = False

    @property
    def calm(self) -> float:
        return min(self._levels)

    def note(self, loss: float) -> None:
        self._losses.append(loss)
        self.first = loss if math.isnan(self.first) else self.first

    def end_interval(self) -> bool:
        """Ends the interval between two checkpoints, and says if the model has collapsed."""
        if losses := [*self._losses]:
            self._losses.clear()
            has_learned = 0 < _TIMES_THE_CALM * self.calm < self.first
            limit = max(_TIMES_THE_CALM * self.calm, _SHARE_OF_THE_FIRST * self.first)
            self._collapsed = has_learned and median(losses[-_RECENT_ROUNDS:]) > limit
            if not self._collapsed:
                self._levels.append(quantiles(2 * losses, method="inclusive")[-1])
        return self._collapsed
