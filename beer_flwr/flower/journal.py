"""How a simulation's nodes get the script, and leave their replies for the ServerApp.

It lies in a temporary folder that only this user can open.
"""

import os
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import RecordDict

from beer_flwr.fleet.storage import writing
from beer_flwr.flower.arrays import Arrays
from beer_flwr.flower.script import Script

OPTION = "simulation-journal"  # of the task


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self, script: Script, *, keeps_models: bool) -> None:
        self._write("script", script)
        if keeps_models:
            (self._folder / "models").mkdir()

    def script(self) -> Script:
        return _script(self._folder / "script")

    def add_reply(self, kind: str, round_: int, node: int, records: RecordDict) -> None:
        self._write(f"replies-{node}", (kind, round_, node, records))

    def replies(self) -> dict[tuple[str, int], dict[int, RecordDict]]:
        """By kind and round, and then by node."""
        found: defaultdict[tuple[str, int], dict[int, RecordDict]] = defaultdict(dict)
        for path in self._folder.glob("replies-*"):
            for kind, round_, node, records in _read(path):
                found[kind, round_][node] = records
        return found

    def add_model(self, round_: int, node: int, arrays: Arrays, *, first: bool) -> None:
        """The `first` node's is kept, or else any other's."""
        path = self._folder / "models" / str(round_)
        if path.parent.exists() and (first or not path.exists()):
            self._write(f"draft-{node}", arrays)
            with writing(path), suppress(FileExistsError):
                (os.replace if first else os.link)(self._folder / f"draft-{node}", path)
            (self._folder / f"draft-{node}").unlink(missing_ok=True)

    def model(self, round_: int) -> Arrays:
        """Empty if it was not kept."""
        path = self._folder / "models" / str(round_)
        return next(_read(path)) if path.exists() else {}

    def _write(self, name: str, value: object) -> None:
        with writing(path := self._folder / name), path.open("ab") as file:
            pickle.dump(value, file)


@lru_cache(1)
def _script(path: Path) -> Script:
    """One for all the nodes of a process."""
    script: Script = next(_read(path))
    return script


def _read(path: Path) -> Iterator[Any]:
    with path.open("rb") as file, suppress(EOFError):
        while True:
            yield pickle.load(file)
