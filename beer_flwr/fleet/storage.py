"""Files: errors that name them, and writes that a crash or a full disk cannot leave half done."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel

from beer_flwr.core.layout import Array
from beer_flwr.errors import ConfigError, StorageError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    """With or without a BOM."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose `format` this release knows."""
    try:
        document: dict[str, Any] = json.loads(read_bytes(path))
        too_new = document["format"] > newest
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{path} is damaged. Restore it from a copy.") from None
    if too_new:
        raise ConfigError(
            f"{path} has format {document['format']}, from a newer release. Upgrade beer-flwr."
        )
    return document


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write at `path` into a StorageError."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}.") from None


def write_atomically(
    path: Path, content: bytes, *, private: bool = False, keep_old_as: Path | None = None
) -> None:
    partial = path.with_name(f".{path.name}.partial")
    mode = 0o600 if private else 0o666
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if keep_old_as:
                with suppress(FileNotFoundError):
                    path.replace(keep_old_as)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if os.name == "posix":  # the rename is durable only once the folder is
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def write_json(path: Path, record: BaseModel) -> None:
    write_atomically(path, f"{record.model_dump_json(indent=2)}\n".encode())


def tensor_bytes(tensors: Mapping[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    """The safetensors encoding. The library would scramble an array that is not contiguous."""
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(arrays, metadata)


def lock_folder(folder: Path) -> BaseFileLock:
    """Takes a state folder for this process, until the lock is released or the process ends."""
    lock = FileLock(folder / "lock", thread_local=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise ConfigError(
                f"another process is using the state folder {folder}. "
                "Stop it first: each bundle runs once."
            ) from None
    return lock


def require_writable(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
