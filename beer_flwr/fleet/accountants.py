"""Keeping the accountant of a user's own Opacus on disk, ahead of what the node sends.

A checkpoint would not do: after a crash it lacks steps whose gradients the others have seen.
"""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from beer_flwr.fleet.ledger import History
from beer_flwr.fleet.storage import checked_json, stored_json, write_atomically

FORMAT = 2
_HISTORIES = TypeAdapter(dict[str, History])


class Accountants:
    """The accountants of the wrapping optimizers and of the loop, whose histories `path` stores."""

    def __init__(self, path: Path, wrappers: Sequence[object] = ()) -> None:
        self._path = path
        self._accountants: dict[str, Any] = {}
        self._saved: dict[str, History] = {}
        if path.exists():
            with stored_json(path, FORMAT, checked_from=2) as document:
                self._saved = _HISTORIES.validate_python(document["histories"])
        for number, wrapper in enumerate(wrappers):
            # Opacus's optimizer knows its accountant only through this hook.
            if inspect.isfunction(hook := getattr(wrapper, "step_hook", None)):
                for thing in inspect.getclosurevars(hook).nonlocals.values():
                    self.follow(f"of optimizer {number}", thing)

    def follow(self, name: str, thing: Any) -> None:
        """Adds `thing` if it is an accountant, and restores each history that has lost steps."""
        if hasattr(thing, "history") and hasattr(thing, "get_epsilon"):
            self._accountants[name] = thing
        for key, accountant in self._accountants.items():
            if _steps(saved := self._saved.get(key, [])) > _steps(accountant.history):
                accountant.history = list(saved)

    def write(self) -> None:
        """Stores the present histories, and returns once they are on disk."""
        if histories := {name: each.history for name, each in self._accountants.items()}:
            self._saved |= _HISTORIES.validate_python(histories)
            write_atomically(self._path, checked_json({"format": FORMAT, "histories": self._saved}))


def _steps(history: History) -> int:
    return sum(steps for *_, steps in history)
