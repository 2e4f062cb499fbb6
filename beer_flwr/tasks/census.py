"""What a simulated node's task says of its data. It is for the report, and no device sends it."""

from collections import Counter
from typing import Any

from beer_flwr.errors import TaskError
from beer_flwr.tasks.objective import Objective
from beer_flwr.tasks.users_code import users_code

MAX_LABELS = 100
MAX_COUNTED_NODES = 1000


def census(objective: Objective, index: int, nodes: int) -> dict[str, Any]:
    """A node's `examples` and `labels`. In a large fleet, only some nodes count labels."""
    if objective.ledger:  # exact counts would get round its noise
        return {}
    counted = index % -(-nodes // MAX_COUNTED_NODES) == 0
    examples = None if objective.preferences.rests else objective.examples  # unknown while it rests
    return {"examples": examples, "labels": _labels(objective) if counted else {}}


def _labels(objective: Objective) -> dict[str, int]:
    with users_code(objective.name):
        given = getattr(objective.task, "label_counts", None)
    if given is None:
        return {}
    try:
        pairs = given.items() if hasattr(given, "items") else enumerate(given)
        counts = Counter({str(label): int(count) for label, count in pairs})
        if min(counts.values(), default=0) < 0:
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise TaskError(
            f"{objective.name}: label_counts must be a dict from labels to counts, or a list of "
            f"counts, not {given!r:.60}."
        ) from None
    return dict((+counts).most_common(MAX_LABELS))
