"""The few files that the state machines append to, behind an interface that needs no disk."""

import logging
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Protocol

log = logging.getLogger(__name__)

_HEAD = struct.Struct("<QI")  # A record's length and CRC-32.
RECORD_HEAD_BYTES = _HEAD.size


class Files(Protocol):
    """A missing file counts as empty. What is written outlasts the process, if not a power cut."""

    def size(self, name: str) -> int: ...
    def read(self, name: str, offset: int, size: int) -> bytes: ...
    def append(self, name: str, data: bytes) -> None: ...
    def truncate(self, name: str, size: int) -> None: ...
    def replace(self, source: str, target: str) -> None: ...


class MemoryFiles:
    """Files in memory, for simulations and for the conformance runner."""

    def __init__(self) -> None:
        self.contents: defaultdict[str, bytearray] = defaultdict(bytearray)

    def size(self, name: str) -> int:
        return len(self.contents[name])

    def read(self, name: str, offset: int, size: int) -> bytes:
        return bytes(self.contents[name][offset : offset + size])

    def append(self, name: str, data: bytes) -> None:
        self.contents[name] += data

    def truncate(self, name: str, size: int) -> None:
        del self.contents[name][size:]

    def replace(self, source: str, target: str) -> None:
        self.contents[target] = self.contents.pop(source)


def read_blocks(files: Files, name: str, start: int, end: int, step: int) -> Iterator[bytes]:
    """Yields a stretch of a file in blocks of `step` bytes, so that it is never all in memory."""
    for offset in range(start, end, step):
        yield files.read(name, offset, min(step, end - offset))


def record(data: bytes) -> bytes:
    """The data with its length and checksum in front, for `read_records`."""
    return _HEAD.pack(len(data), zlib.crc32(data)) + data


def read_records(files: Files, name: str) -> Iterator[bytes]:
    """Yields a file's records up to the first that is damaged, and truncates it there."""
    offset, end = 0, files.size(name)
    while offset + _HEAD.size <= end:
        size, checksum = _HEAD.unpack(files.read(name, offset, _HEAD.size))
        if not 0 < size <= end - offset - _HEAD.size:
            break
        data = files.read(name, offset + _HEAD.size, size)
        if zlib.crc32(data) != checksum:
            break
        yield data
        offset += _HEAD.size + size
    if offset < end:
        log.warning("the file %r is damaged or cut short, and is kept up to byte %d", name, offset)
    files.truncate(name, offset)
