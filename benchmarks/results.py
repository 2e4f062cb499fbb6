"""What a benchmark returns."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Result:
    """One measure beside its baseline. `table` has the figures behind it, head first."""

    measure: str
    ours: str
    baseline: str
    ratio: float
    target: float
    at_most: bool = False
    table: list[list[str]] = field(default_factory=list)

    @classmethod
    def within(
        cls,
        measure: str,
        ours: float,
        allowed: float,
        text: Callable[[float], str],
        table: list[list[str]] | None = None,
    ) -> "Result":
        figures = text(ours), f"{text(allowed)} allowed"
        return cls(measure, *figures, ours / allowed, 1, at_most=True, table=table or [])

    @property
    def row(self) -> list[str]:
        met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
        target = f"{'at most' if self.at_most else 'at least'} {self.target:g}"
        verdict = "met" if met else "**missed**"
        return [self.measure, self.ours, self.baseline, f"{self.ratio:.3g}", target, verdict]


class Timed:
    """A function that adds up the CPU seconds of its calls."""

    def __init__(self, function: Callable) -> None:
        self._function, self.seconds = function, 0.0

    def __call__(self, *arguments, **options):
        began = time.process_time()
        result = self._function(*arguments, **options)
        self.seconds += time.process_time() - began
        return result


def size(count: float) -> str:
    if count == math.inf:
        return "not reached"
    return f"{count / 1e3:.3g} kB" if count < 999_500 else f"{count / 1e6:.3g} MB"


def markdown(table: list[list[str]]) -> str:
    head, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
