"""The files of a relay's log or of a node's journal, in a folder that only its owner can read."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from beer_flwr.fleet.storage import writing


class FolderFiles:
    """Implements `protocol.files.Files`. Each access runs within `guard`, which names a failure."""

    def __init__(
        self, folder: Path, guard: Callable[[Path], AbstractContextManager[None]] = writing
    ) -> None:
        self._folder, self._guard = folder, guard

    def size(self, name: str) -> int:
        path = self._folder / name
        return path.stat().st_size if path.is_file() else 0

    def read(self, name: str, offset: int, size: int) -> bytes:
        if not self.size(name):
            return b""
        with self._guard(path := self._folder / name), path.open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def append(self, name: str, data: bytes) -> None:
        with self._guard(path := self._folder / name), self._open_to_append(path) as file:
            file.write(data)

    def truncate(self, name: str, size: int) -> None:
        if self.size(name) > size:
            with self._guard(path := self._folder / name):
                os.truncate(path, size) if size else path.unlink()

    def replace(self, source: str, target: str) -> None:
        with self._guard(path := self._folder / target):
            with self._open_to_append(self._folder / source) as file:
                os.fsync(file.fileno())  # Or a power cut could leave neither the old nor the new.
            (self._folder / source).replace(path)

    def _open_to_append(self, path: Path) -> BinaryIO:
        if not self._folder.is_dir():
            self._folder.mkdir(parents=True)
        return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))
