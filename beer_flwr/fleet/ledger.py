"""What a device has spent of its privacy budget.

A budget belongs to a bundle's task, and all runs of that task share it. So only the device's owner
can grant another, by installing a new bundle. Nothing that comes over the network can.
"""

import hashlib
from pathlib import Path

from pydantic import BaseModel, Field

from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.schema import PrivacySection
from beer_flwr.fleet.storage import checked_json, stored_json, write_atomically

FORMAT = 2
NEW_BUDGET = (
    "To grant the same data another budget, change training.seed or [privacy], run `beer init`, "
    "and copy the bundles again."
)

# Noise multiplier, sample rate and steps, as in the `history` of Opacus's accountants.
History = list[tuple[float, float, int]]


class Share(BaseModel):
    """A run's part of the budget."""

    run: str
    noise_multiplier: float = Field(gt=0)
    sample_rate: float = Field(gt=0, le=1)
    allowed: int = Field(ge=0)  # steps
    charged: int = Field(ge=0)  # it is written before they are taken


class Record(BaseModel):
    """The content of a ledger's file."""

    epsilon: float = Field(ge=0)  # of all that is charged
    examples: int = Field(ge=1)  # their number, with noise
    count_noise: float = Field(gt=0)  # the deviation of that
    order: float = Field(gt=1)  # of the Renyi divergence at which the budget is kept
    shares: list[Share]

    @property
    def history(self) -> History:
        steps = [(s.noise_multiplier, s.sample_rate, s.charged) for s in self.shares if s.charged]
        return [(self.count_noise, 1.0, 1), *steps]


class Ledger:
    """A node's privacy spending. Without a `path`, as in a simulation, it is not saved."""

    def __init__(self, name: str, settings: PrivacySection, path: Path | None = None) -> None:
        self.name, self.settings, self.path = name, settings, path
        self.run = ""
        self.record: Record | None = None  # until the first gradient
        self.used_up = False  # when the present round began

    @classmethod
    def of(cls, bundle: Bundle, state: Path | None) -> "Ledger | None":
        """The ledger of a bundle's task, or None if the fleet file has no [privacy]."""
        if not (settings := bundle.node.privacy):
            return None
        task = hashlib.sha256(bundle.node.task_digest.encode()).hexdigest()[:16]
        return cls(bundle.name, settings, state and state / "privacy" / f"{task}.json")

    @property
    def epsilon(self) -> float:
        return self.record.epsilon if self.record else 0.0

    @property
    def examples(self) -> int:
        """The node's number of examples with noise, which may be told in place of the true one."""
        return self.record.examples if self.record else 1

    @property
    def history(self) -> History:
        return self.record.history if self.record else []

    def open(self, run: str) -> None:
        """Reads what earlier runs have spent. The state folder must be locked."""
        self.run = run
        if self.path and self.path.exists():
            # An older copy would not do, since it lacks what was spent after it.
            advice = f"The privacy that {self.name} has spent is unknown. {NEW_BUDGET}"
            with stored_json(self.path, FORMAT, checked_from=2, advice=advice) as document:
                self.record = Record.model_validate(document)

    def write(self, record: Record) -> None:
        """Replaces the record, which is on disk when this returns."""
        if self.path:
            write_atomically(self.path, checked_json({"format": FORMAT, **record.model_dump()}))
        self.record = record
