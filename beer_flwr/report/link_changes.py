"""What a node sees of the others' faults: neighbours that go, and those that take their place."""

from collections.abc import Iterable

from beer_flwr.report.rows import Fault
from beer_flwr.text import some

_NAMED = 4


class LinkChanges:
    """Follows one node's neighbours, and describes each change as a fault."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._neighbours: set[str] | None = None

    def note(self, round_: int, neighbours: Iterable[str]) -> list[Fault]:
        """A row, if the neighbours are not those of the last call."""
        old, new = self._neighbours, set(neighbours)
        self._neighbours = new
        if old is None or old == new:
            return []
        changes = [
            f"{verb} {some(sorted(names), _NAMED)}"
            for verb, names in (("lost", old - new), ("linked to", new - old))
            if names
        ]
        return [Fault(round=round_, node=self._node, what="relinked", detail="; ".join(changes))]
