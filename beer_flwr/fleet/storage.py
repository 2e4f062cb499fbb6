"""Files: errors that name them, and writes that a crash or a full disk cannot leave half done."""

import json
import math
import os
import re
import select
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from filelock import BaseFileLock, FileLock, Timeout
from google.protobuf.json_format import ParseError
from pydantic import BaseModel
from safetensors import SafetensorError

from beer_flwr.core.layout import Array
from beer_flwr.errors import ConfigError, PayloadError, StorageError

_MOST_PIPED_BYTES = 4_000_000
_PIPE_SECONDS = 5
_UNPARSABLE = (
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    RecursionError,
    ParseError,
    PayloadError,
)


def read_bytes(path: Path, most: int | None = None) -> bytes:
    """Reads a file of up to `most` bytes. A pipe or a device always has a limit and a timeout."""
    try:
        if not path.is_file():
            most = most or _MOST_PIPED_BYTES
            content = _read_stream(path, most + 1)
        else:
            with path.open("rb") as file:
                content = file.read(most and most + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    if most and len(content) > most:
        raise ConfigError(f"{path} is over the limit of {most:,} bytes. Is it the right file?")
    return content


def _read_stream(path: Path, size: int) -> bytes:
    content, deadline = bytearray(), time.monotonic() + _PIPE_SECONDS
    at_once = getattr(os, "O_NONBLOCK", 0)  # or opening a pipe would wait for its writer
    with open(path, "rb", 0, opener=lambda name, flags: os.open(name, flags | at_once)) as file:
        while len(content) < size:
            left = deadline - time.monotonic()
            if left <= 0 or not select.select([file], [], [], left)[0]:
                raise ConfigError(f"{path} has not ended after {_PIPE_SECONDS} s. Name a file.")
            if (piece := file.read(size - len(content))) == b"":
                break
            content += piece or b""
    return bytes(content)


def read_text(path: Path, most: int | None = None) -> str:
    """Reads UTF-8, with or without a BOM."""
    try:
        return read_bytes(path, most).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


@contextmanager
def stored_json(
    path: Path,
    newest: int,
    *,
    checked_from: float = math.inf,
    unversioned: int | None = None,
    advice: str = "Restore it from a copy.",
) -> Iterator[dict[str, Any]]:
    """Yields a file's JSON object. If the block cannot parse that, the file is called damaged.

    Args:
        newest: the highest `format` that this release knows.
        checked_from: the first format that `checked_json` wrote, and so must have a checksum.
        unversioned: the format of a file that states none. By default that is damage.
        advice: what the user should do about a damaged file.
    """
    try:
        document = json.loads(read_bytes(path))
        stated, version = document.pop("checksum", None), document.get("format", unversioned)
        needs_checksum = stated is not None or checked_from <= version <= newest
        if needs_checksum and stated != _checksum(document):
            raise ValueError
        if version > newest:
            raise ConfigError(
                f"{path} has format {version}, from a newer release. Upgrade beer-flwr."
            )
        yield document
    except _UNPARSABLE:
        raise ConfigError(f"{path} is damaged. {advice}") from None


def checked_json(document: Mapping[str, Any], indent: int | None = 2) -> bytes:
    """The document with a checksum of its values, which other line ends or indents leave valid."""
    return f"{json.dumps({**document, 'checksum': _checksum(document)}, indent=indent)}\n".encode()


def _checksum(document: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(document, sort_keys=True).encode()):08x}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write at `path` into a StorageError."""
    try:
        yield
    except OSError as error:
        blocked = isinstance(error, FileExistsError) and not path.is_dir()
        cause = f"{error.filename} is in the way" if blocked else error.strerror
        raise StorageError(f"cannot write {path}: {cause}.") from None


@dataclass(frozen=True)
class TensorFile:
    """A safetensors file that is written straight from its arrays, without copies in memory."""

    tensors: Mapping[str, Array]
    metadata: dict[str, str] | None = None


def write_atomically(
    path: Path,
    content: bytes | TensorFile,
    *,
    private: bool = False,
    keep_old_as: Path | None = None,
    sync: bool = True,
) -> None:
    """Replaces a file so that a reader finds either the old content or all of the new.

    A `private` file is for its owner alone. Without `sync`, which is slow for thousands of files,
    a power cut may yet undo the write.
    """
    partial = path.with_name(f".{path.name}.partial")
    mode = 0o600 if private else 0o666
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content if isinstance(content, bytes) else b"")
            if isinstance(content, TensorFile):
                _save(content, partial)
            if sync:
                _sync(partial, os.O_RDWR)
            if keep_old_as and path.exists():
                path.replace(keep_old_as)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if sync and os.name == "posix":  # the rename is durable only once the folder is
            _sync(path.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _save(content: TensorFile, path: Path) -> None:
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(_contiguous(content.tensors), path, content.metadata)
    except SafetensorError as error:
        code = re.search(r"(?:os error|code:) (\d+)", str(error))
        raise OSError(0, os.strerror(int(code[1])) if code else str(error)) from None
    path.chmod(mode)  # the library may have put a new file in its place


def write_json(path: Path, record: BaseModel) -> None:
    """Writes a record atomically, as JSON for people to read."""
    write_atomically(path, f"{record.model_dump_json(indent=2)}\n".encode())


def tensor_bytes(tensors: Mapping[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    """The tensors as the bytes of a safetensors file."""
    return safetensors.numpy.save(_contiguous(tensors), metadata)


def _contiguous(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays in C order. The library would scramble any other."""
    return {name: np.asarray(array, order="C") for name, array in tensors.items()}


def lock_folder(folder: Path, kind: Literal["state", "out"] = "state") -> BaseFileLock:
    """Takes the folder of the option `--kind`, until the lock is released or the process ends."""
    # One folder may be of both kinds, and that of the results may have the user's own files.
    lock = FileLock(folder / ("lock" if kind == "state" else ".beer-lock"), thread_local=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise ConfigError(
                f"another process is using the {kind} folder {folder}. "
                f"If it runs the same bundle, stop it first. If not, give each its own --{kind}."
            ) from None
    return lock


def require_writable(folder: Path) -> None:
    """Creates the folder, and raises StorageError unless a file can be written there."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
