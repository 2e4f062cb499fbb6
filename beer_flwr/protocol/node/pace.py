"""Whether a node is late, by its own round times and those of the fleet's typical member."""

import math
from collections import deque
from statistics import median

_LATE_FROM = 2  # A node is late from this many times the typical member's seconds.
_HICCUP_SECONDS = 0.5  # A single round may take this much longer, whatever the fleet's pace.
_JITTER_SECONDS = 0.02  # Any number of rounds may take this much longer.
_STEP_SECONDS = 0.25  # A local step may be under way when the time is up.
_PASS_SECONDS = 1  # A late member's word takes a while to arrive.


class Pace:
    """Times the node's rounds, and sets the deadlines that follow from the fleet's pace."""

    def __init__(self) -> None:
        self.typical = 0.0  # The coordinator gives these seconds. While they are 0, nobody is late.
        self._began = 0.0
        self.excused = False  # The round has had an evaluation, for which the others wait.
        self._recent: deque[float] = deque(maxlen=3)  # Whole rounds took, or would take, so long.

    @property
    def seconds(self) -> float | None:
        """How long a round takes this node. None until it has timed one."""
        return median(self._recent) if self._recent else None

    @property
    def slow(self) -> bool:
        """Whether its last round was very late, or all of its recent ones were late."""
        if not (self.typical and self._recent):
            return False
        lasting = len(self._recent) == self._recent.maxlen
        usual = _LATE_FROM * self.typical + _JITTER_SECONDS
        return self._recent[-1] > self._most or (lasting and min(self._recent) > usual)

    @property
    def patience(self) -> float:
        """How long an aggregator waits for the others, once half of its children have delivered."""
        return self._most - self.typical + self._last_step + _PASS_SECONDS

    def begin(self, now: float) -> None:
        self._began, self.excused = now, False

    def excuse(self, until: float) -> None:
        """Lets the round's work count as beginning only at `until`, after an evaluation."""
        self._began, self.excused = until, True

    def count(self, seconds: float) -> None:
        """Adds work that was done for this round before it began."""
        self._began -= seconds

    def end(self, now: float, share_done: float) -> None:
        self._recent.append(self.elapsed(now) / share_done)

    def elapsed(self, now: float) -> float:
        return now - self._began

    def is_excused(self, now: float) -> bool:
        """Whether an evaluation still accounts for the time that the round has taken."""
        return self.excused and (not self.typical or self.elapsed(now) < self._most)

    def is_time_up(self, now: float, steps_taken: int) -> bool:
        """Whether to take no further local step. A slow node ends with the typical member."""
        if self.slow:
            return self.elapsed(now) * (1 + 0.5 / steps_taken) > self.typical
        return bool(self.typical) and self.elapsed(now) > self._most

    def deadline(self, *, takes_steps: bool) -> float:
        """The time from which the node's rounds go on without its gradient, if others wait."""
        if not self.typical:
            return math.inf
        if takes_steps:
            return self._began + (self.typical if self.slow else self._most) + self._last_step
        return self._began + (0 if self.slow else self._most)

    @property
    def _most(self) -> float:
        """The seconds that a single round may take without being late."""
        return max(_LATE_FROM * self.typical, self.typical + _HICCUP_SECONDS)

    @property
    def _last_step(self) -> float:
        """The seconds that are allowed for the local step under way when the time is up."""
        return max(self.typical / 2, _STEP_SECONDS)
