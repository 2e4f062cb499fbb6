"""How a node has fared: its share of the work, and what the guard made of its updates."""

import math

from pydantic import BaseModel

from beer_flwr.text import counted
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable


class Health(BaseModel):
    work: float | None = None  # the share that it did of what its rounds asked for
    slow: bool = False
    clipped_rounds: int = 0
    aside_rounds: int = 0
    skipped_batches: int = 0
    rejected: int = 0  # plans, views and parcels that were altered or outdated
    rejection: str = ""  # the last of them
    epsilon: float | None = None  # what it has spent under [privacy]
    budget_spent: bool = False  # before the run's end

    @classmethod
    def of(cls, health: pb.Health) -> "Health":
        usable = 0 <= health.epsilon < 1e6
        return cls(
            work=min(1, health.work / health.rounds)
            if health.rounds and health.work >= 0
            else None,
            slow=health.slow,
            clipped_rounds=health.clipped_rounds,
            aside_rounds=health.aside_rounds,
            skipped_batches=health.skipped_batches,
            rejected=health.rejected,
            rejection=printable(health.rejection),
            epsilon=health.epsilon if health.HasField("epsilon") and usable else None,
            budget_spent=health.budget_spent,
        )

    @property
    def share(self) -> str:
        """The node's `work` as a percentage."""
        return "" if self.work is None else f"{self.work:.0%}"

    @property
    def spent(self) -> str:
        """The node's epsilon as text, rounded up since it is a bound."""
        return "" if self.epsilon is None else f"{math.ceil(100 * self.epsilon) / 100:.2f}"

    @property
    def remarks(self) -> str:
        """All that is amiss with the node, in a few words each."""
        remarks = {
            "slow": self.slow,
            f"clipped in {counted(self.clipped_rounds, 'round')}": self.clipped_rounds,
            f"set aside for {counted(self.aside_rounds, 'round')}": self.aside_rounds,
            f"skipped {self.skipped_batches:,} bad batch{'es' * (self.skipped_batches > 1)}": (
                self.skipped_batches
            ),
            f"rejected {counted(self.rejected, 'message')}": self.rejected,
            "privacy budget spent": self.budget_spent,
        }
        return ", ".join(text for text, holds in remarks.items() if holds)
