"""The time that a node may spend on checkpoints when the fleet file leaves them at "auto"."""

import math

SHARE = 0.05  # This is a share of the time since the node's first round.
FREE_SECONDS = 1.0  # With these on top, a small model's short run skips none.
# Until one has been timed: a model and Adam's two moments, written at 200 MB/s.
_SECONDS_PER_MODEL_BYTE = 3 / 200e6


class CheckpointBudget:
    """A checkpoint is allowed if all of them, this one included, stay within the budget."""

    def __init__(self, model_bytes: int) -> None:
        self._expected = model_bytes * _SECONDS_PER_MODEL_BYTE
        self._spent = 0.0
        self._began = math.inf

    def begin(self, now: float) -> None:
        """Starts the clock at the first round, so that waiting for the fleet earns no time."""
        self._began = min(self._began, now)

    def allows(self, now: float) -> bool:
        return self._spent + self._expected <= FREE_SECONDS + SHARE * max(0, now - self._began)

    def spend(self, seconds: float) -> None:
        """The next checkpoint is expected to take as long as this one."""
        self._spent += seconds
        self._expected = seconds
