"""What the members of a mesh settle for each round, besides the sum of their updates.

A training loop may change its optimizer's settings, and may leave some tensors without a gradient.
Each delta carries a proposal of both, and every member derives the same decision from them:

    settings = those of the member whose loop has missed the fewest rounds, or the first of those
    idle     = the tensors that no member has a gradient for
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

Settings = Mapping[str, float]
"""Numbers such as a learning rate, under names that the adapter chooses. An absent one is 0."""


@dataclass(frozen=True)
class Proposal:
    """One member's part in a decision. The empty proposal costs no bytes."""

    changes: Settings = field(default_factory=dict)  # from the fleet's last settings
    idle: int = 0  # bit `n` is set if the member has no gradient for trained tensor `n`
    behind: int = 0  # how many of the run's rounds its loop has taken no step for


@dataclass(frozen=True)
class Decision:
    """The settings that all take a round with, and the tensors that stay where they are."""

    settings: Settings = field(default_factory=dict)
    idle: int = 0


def decide(last: Settings, proposals: Sequence[Proposal], counted: Sequence[bool]) -> Decision:
    """From all members' proposals, in the order of their names. Only a `counted` one can lead."""
    candidates = [each for each, counts in zip(proposals, counted, strict=True) if counts]
    leader = min(candidates, key=lambda each: each.behind, default=Proposal())
    settings = {name: value for name, value in {**last, **leader.changes}.items() if value}
    return Decision(settings, reduce(and_, (each.idle for each in proposals)))


def changes(last: Settings, wanted: Settings) -> Settings:
    """What a proposal must carry to turn the fleet's last settings into the wanted ones."""
    named = dict.fromkeys(last, 0.0) | dict(wanted)
    return {name: value for name, value in named.items() if value != last.get(name, 0)}
