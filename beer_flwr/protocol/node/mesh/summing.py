"""When an aggregator sums: what each child has sent, and who is worth waiting for.

    a child is   while                                         the next sum
    held         its input is here                             takes that input
    awaited      none of the others applies                    waits for it, up to a deadline
    missing      it has sent nothing since missing a deadline  goes on without it
    slow         its last input has said so                    goes on without it
    excused      it has missed deadlines again and again       goes on without it
    ahead        it waits for a round that the log dropped     counts it as having delivered

No sum is made before half of those present have delivered.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from beer_flwr.core.step.aggregation import Aggregator, Input
from beer_flwr.core.step.mesh import Sum
from beer_flwr.wire import beer_pb2 as pb

_MOST_DOUBLINGS, _LONGEST_EVALUATION_SECONDS = 6, 60
_FORGIVEN_A_ROUND = 0.1  # Of a missed deadline, for each round in which the child is on time.


@dataclass
class Child:
    """What an aggregator knows of one node below it, or of itself. This outlasts their link."""

    session: int = 0
    held: Input | None = None  # Its input is kept until it is summed.
    serial: int = 0  # Its last input had this one.
    receipt: pb.Receipt | None = None  # That input has one once it is summed.
    weight: float = 0
    is_missing: bool = False  # It has sent nothing since it missed a deadline.
    is_slow: bool = False
    is_ahead: bool = False  # Its receipt names a round that the log has dropped.
    evaluating_seconds: int = 0  # Its next input may be so much later.
    misses: float = 0
    excused_until: int = 0  # A child that keeps missing deadlines is waited for ever more rarely.

    def is_awaited(self, round_: int) -> bool:
        return not (self.is_missing or self.is_slow or round_ < self.excused_until)


class Summing:
    """The inputs of one aggregator's next sum. `present` are its own name and its children's."""

    def __init__(self, aggregator: Aggregator) -> None:
        self.aggregator = aggregator
        self.children: dict[str, Child] = {}
        self.present: set[str] = set()
        self._half_at = math.inf  # Since when half of those present have delivered.
        self._is_overdue = False

    def admit(self, name: str, session: int) -> None:
        """Notes a child's new link. A delta of its earlier process is summed all the same."""
        child = self.children.setdefault(name, Child(session))
        child.is_missing = False
        if child.session != session:
            child.session, child.serial, child.receipt = session, 0, None

    def hold(self, name: str, serial: int, input_: Input, *, slow: bool) -> None:
        child = self.children[name]
        child.held, child.serial, child.receipt = input_, serial, None
        child.is_missing, child.is_slow, child.evaluating_seconds = False, slow, 0

    def awaited(self, round_: int) -> list[str]:
        """The children that this round's sum still waits for. With none, it can be made."""
        lacking = self._lacking()
        if 2 * len(lacking) > len(self.present):
            return lacking
        return (
            [] if self._is_overdue else [n for n in lacking if self.children[n].is_awaited(round_)]
        )

    def watch(self, now: float, patience: float) -> None:
        """Notes when the time is up for those who have not delivered with the first half."""
        has_half = 2 * len(self._lacking()) <= len(self.present)
        self._half_at = min(self._half_at, now) if has_half else math.inf
        evaluating = max(self.children[name].evaluating_seconds for name in self.present)
        patience += min(evaluating, _LONGEST_EVALUATION_SECONDS)
        self._is_overdue = now - self._half_at >= patience

    def inputs(self) -> dict[str, Input]:
        return {name: child.held for name, child in sorted(self.children.items()) if child.held}

    def sum(self, round_: int, *, fades: bool) -> tuple[Sum, dict[str, float]]:
        """The round's sum, and the share kept of each input. Their receipts are then ready."""
        inputs, children = self.inputs(), self.children
        absent = [children[name] for name in sorted(self.present - inputs.keys())]
        total, kept = self.aggregator.sum(
            round_, inputs, sum(child.weight for child in absent), fades=fades
        )
        for name, each in inputs.items():
            child, share = children[name], None if kept[name] == 1 else kept[name]
            child.receipt = pb.Receipt(serial=child.serial, round=round_, kept=share)
            child.held, child.weight = None, self.aggregator.weight_of(each) * bool(kept[name])
            child.misses = max(0, child.misses - _FORGIVEN_A_ROUND * child.is_awaited(round_))
        self._note_misses([child for child in absent if not child.is_ahead], round_)
        for child in children.values():
            child.is_ahead = False
        self.wait_anew()
        return total, kept

    def begin_term(self, round_: int, own: str) -> None:
        """A child whose receipt names a later round may wait for that, and so is not awaited."""
        for name, child in self.children.items():
            if child.receipt and child.receipt.round > round_:
                child.is_ahead, child.receipt.round = name != own, round_

    def wait_anew(self) -> None:
        self._half_at, self._is_overdue = math.inf, False

    def _lacking(self) -> list[str]:
        children = self.children
        return [n for n in self.present if not (children[n].held or children[n].is_ahead)]

    def _note_misses(self, absent: Iterable[Child], round_: int) -> None:
        for child in absent:
            child.evaluating_seconds = 0
            if child.is_awaited(round_):
                child.is_missing, child.misses = True, min(child.misses + 1, _MOST_DOUBLINGS)
                child.excused_until = round_ + int(2**child.misses) - 2
