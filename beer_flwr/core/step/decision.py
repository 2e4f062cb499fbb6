"""What the members of a mesh settle for each round, besides the sum of their updates.

A training loop may change its optimizer's settings, and may leave some tensors without a gradient.
Each delta carries a proposal of both. Aggregators combine them, and the log has the result:

    settings = those of the member whose loop has missed the fewest rounds, or the first of those
    idle     = the tensors that no member has a gradient for

With a guard, the settings that most of those members want come before the first one's.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

_NO_SAY = 2**32 - 1  # as `behind`, in a sum in which no member has counted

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


def combine(
    proposals: Sequence[Proposal], counted: Sequence[bool], *, by_majority: bool = False
) -> Proposal:
    """One proposal for all of these, which are in name order. Only a `counted` one can lead."""
    candidates = [each for each, counts in zip(proposals, counted, strict=True) if counts]
    fewest = min((each.behind for each in candidates), default=_NO_SAY)
    wishes = [tuple(sorted(each.changes.items())) for each in candidates if each.behind == fewest]
    votes = Counter(wishes if by_majority else wishes[:1])
    idle = reduce(and_, (each.idle for each in proposals)) if proposals else 0
    return Proposal(dict(max(votes, key=votes.__getitem__, default=())), idle, fewest)


def decide(last: Settings, proposal: Proposal) -> Decision:
    """A round's decision, from the last round's settings and the fleet's combined proposal."""
    settings = {name: value for name, value in {**last, **proposal.changes}.items() if value}
    return Decision(settings, proposal.idle)


def changes(last: Settings, wanted: Settings) -> Settings:
    """What a proposal must carry to turn the fleet's last settings into the wanted ones."""
    named = dict.fromkeys(last, 0.0) | dict(wanted)
    return {name: value for name, value in named.items() if value != last.get(name, 0)}
