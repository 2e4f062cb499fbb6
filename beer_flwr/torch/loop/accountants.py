"""Keeping the accountant of a user's own Opacus on disk, ahead of what the node sends.

A checkpoint would not do: after a crash it lacks steps whose gradients the others have seen.
"""

import inspect
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from beer_flwr.fleet.ledger import History
from beer_flwr.fleet.storage import checked_json, damaged, read_versioned, write_atomically
from beer_flwr.torch.shared.optimizers import Optimizers

FORMAT = 2
_HISTORIES = TypeAdapter(dict[str, History])


class Accountants:
    """The accountants that the optimizers or the loop have, and their histories on disk."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._path: Path | None = None
        self._saved: dict[str, History] = {}
        self._accountants: dict[str, Any] = {}
        for number, wrapper in enumerate(optimizers.wrappers):
            # Opacus's optimizer knows its accountant only through this hook.
            if inspect.isfunction(hook := getattr(wrapper, "step_hook", None)):
                for thing in inspect.getclosurevars(hook).nonlocals.values():
                    self.follow(f"of optimizer {number}", thing)

    def open(self, path: Path) -> None:
        self._path = path
        if path.exists():
            try:
                document = read_versioned(path, FORMAT, checked_from=2)
                self._saved = _HISTORIES.validate_python(document.get("histories"))
            except ValidationError:
                raise damaged(path) from None
            self._catch_up()

    def follow(self, name: str, thing: object) -> None:
        """Keeps `thing` if it is an accountant, and undoes any setback by a checkpoint."""
        if hasattr(thing, "history") and hasattr(thing, "get_epsilon"):
            self._accountants[name] = thing
            self._catch_up()

    def write(self) -> None:
        """It is on disk when this returns."""
        if self._path and self._accountants:
            histories = {name: each.history for name, each in self._accountants.items()}
            self._saved |= _HISTORIES.validate_python(histories)
            write_atomically(self._path, checked_json({"format": FORMAT, "histories": self._saved}))

    def _catch_up(self) -> None:
        for name, accountant in self._accountants.items():
            saved = self._saved.get(name, [])
            if _steps(saved) > _steps(accountant.history):
                accountant.history = list(saved)


def _steps(history: History) -> int:
    return sum(steps for *_, steps in history)
