"""What a benchmark returns."""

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

    @property
    def row(self) -> list[str]:
        met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
        target = f"{'at most' if self.at_most else 'at least'} {self.target:g}"
        verdict = "met" if met else "**missed**"
        return [self.measure, self.ours, self.baseline, f"{self.ratio:.3g}", target, verdict]


def markdown(table: list[list[str]]) -> str:
    head, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
