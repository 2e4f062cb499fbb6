"""Keeping out a node that fails again and again, since each return costs the others a model."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_MOST_DOUBLINGS = 10


class Backoff(Generic[Key]):
    """Bars a node for twice as long after each failure. Time is in the caller's unit."""

    def __init__(self) -> None:
        self.barred: dict[Key, float] = {}  # Each is barred until this time.
        self.strikes: Counter[Key] = Counter()

    def strike(self, node: Key, now: float, first_wait: float) -> float:
        """Bars the node for twice as long as the last time, and returns how long that is."""
        wait: float = first_wait * 2 ** min(self.strikes[node], _MOST_DOUBLINGS)
        self.strikes[node] += 1
        self.barred[node] = now + wait
        return wait

    def forgive(self, node: Key) -> None:
        del self.strikes[node]

    def release(self, now: float) -> bool:
        """Lifts the bars whose time is up, and returns whether there were any."""
        before, self.barred = self.barred, {n: t for n, t in self.barred.items() if t > now}
        return len(self.barred) < len(before)
