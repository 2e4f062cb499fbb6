"""A relay's copy of the log: a run of entries, and the newest snapshot. It can read neither."""

import logging
import zlib
from itertools import accumulate
from typing import NamedTuple

from beer_flwr.errors import ConfigError, PayloadError
from beer_flwr.protocol.files import RECORD_HEAD_BYTES, Files, read_blocks, read_records, record
from beer_flwr.protocol.log.entries import LogEntry
from beer_flwr.protocol.log.snapshots import LENGTH_BYTES, head_size, parse_manifest
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

FORMAT = 1
ENTRIES, SNAPSHOT, INCOMING = "entries", "snapshot", "snapshot.partial"
_REWRITTEN = "entries.partial"
_COPY_BYTES = 1 << 22
_CHECKSUM_BYTES = 4
_SNAPSHOT_VECTORS, _LEAST_LOG_BYTES = 4, 4 << 20


def outweighs_a_snapshot(entry_bytes: int, model_bytes: int) -> bool:
    """Whether entries of so many bytes in all are worth replacing by a snapshot."""
    return entry_bytes > max(_SNAPSHOT_VECTORS * model_bytes, _LEAST_LOG_BYTES)


class _Stored(NamedTuple):
    """A position of the log, and where its entry lies."""

    position: pb.Position
    end: int  # The record that leads to the position ends at this offset in the file.


class LogStore:
    """The log's files. The entries begin with a record of the format, the run and the base."""

    def __init__(self, files: Files, run: str) -> None:
        self.files, self.run = files, run
        self.manifest: pb.Manifest | None = None
        self._places: list[_Stored] = []
        self._index: dict[bytes, int] = {}
        self._load()

    def __contains__(self, position: pb.Position) -> bool:
        return position.hash in self._index

    @property
    def head(self) -> pb.Position:
        """The position after the last entry. Its term is 0 while the log is empty."""
        return self._places[-1].position if self._places else pb.Position()

    @property
    def size(self) -> int:
        return self.files.size(ENTRIES) + self.files.size(SNAPSHOT)

    @property
    def ticket(self) -> int:
        """The number of the snapshot, or 0 without one."""
        return self.manifest.ticket if self.manifest else 0

    @property
    def has_model(self) -> bool:
        """Whether it has a snapshot that is not partial."""
        return bool(self.manifest and not self.manifest.partial)

    def tip(self) -> pb.Tip:
        if not self._places:
            return pb.Tip()
        base, snapshot = self._places[0].position, self.manifest.position if self.manifest else None
        return pb.Tip(head=self.head, base=base, snapshot=snapshot, ticket=self.ticket)

    def bytes_after(self, position: pb.Position | None) -> int:
        """The size of the entries after that position, or of all without one."""
        first = self._index[position.hash] if position else 0
        return self._places[-1].end - self._places[first].end if self._places else 0

    def next_after(self, position: pb.Position) -> tuple[pb.Position, bytes] | None:
        """The entry that follows a position of this log, and where it leads."""
        index = self._index[position.hash]
        if index + 1 == len(self._places):
            return None
        start = self._places[index].end + RECORD_HEAD_BYTES
        leads_to, end = self._places[index + 1]
        return leads_to, self.files.read(ENTRIES, start, end - start)

    def append(self, entry: LogEntry) -> bool:
        """Adds the entry if it follows the head, and returns whether it does."""
        if not (position := entry.after(self.head)):
            return False
        self.files.append(ENTRIES, record(entry.data))
        self._note(position, len(entry.data))
        return True

    def go_on_from(self, position: pb.Position) -> None:
        """Drops all that follows a position, or, if the log does not have that, everything."""
        if position not in self:
            self._rewrite(position, [])
        else:
            kept = self._places[: self._index[position.hash] + 1]
            self.files.truncate(ENTRIES, kept[-1].end)
            self._set(kept)
        self._drop_stray_snapshot()

    def clear(self, run: str) -> None:
        self.run = run
        self.files.truncate(ENTRIES, 0)
        self._set([])
        self._drop_stray_snapshot()

    def adopt_snapshot(self) -> None:
        """Takes the one in INCOMING, and drops the entries before the one that it replaces.

        Followers that are a little behind can then still go on by the entries.
        """
        size = self.files.size(INCOMING)
        manifest, old = self._read_manifest(INCOMING, size), self.manifest
        if manifest.position not in self:
            return
        self.files.append(INCOMING, self._checksum(INCOMING, size))
        self.files.replace(INCOMING, SNAPSHOT)
        self.manifest = manifest
        first = min(self._index[each.position.hash] for each in (old, manifest)) if old else 0
        if first:
            self._rewrite(self._places[first].position, self._places[first:])

    def snapshot_ranges(self, fetch: pb.Fetch) -> list[tuple[int, int]]:
        """The offsets and sizes in SNAPSHOT of what is asked for."""
        assert self.manifest
        size = self.files.size(SNAPSHOT) - _CHECKSUM_BYTES
        if fetch.all:
            return [(0, size)]
        sizes = [part.size for part in self.manifest.parts]
        starts = [*accumulate(sizes, initial=size - sum(sizes))]
        wanted = [number for number in sorted(set(fetch.parts)) if number < len(sizes)]
        return [(starts[number], sizes[number]) for number in wanted] or [(0, starts[0])]

    def _load(self) -> None:
        records = read_records(self.files, ENTRIES)
        first = next(records, b"")
        if first and first[0] > FORMAT:
            raise ConfigError("the relay's log is from a newer release. Upgrade beer-flwr.")
        start = pb.Tip.FromString(first[1:])
        if start.run != self.run:
            self.clear(self.run)
            return
        self._note(start.base, len(first))
        for data in records:
            position = LogEntry.parse(data).after(self.head)
            assert position  # The record's checksum has matched.
            self._note(position, len(data))
        size = max(0, self.files.size(SNAPSHOT) - _CHECKSUM_BYTES)
        if self.files.read(SNAPSHOT, size, _CHECKSUM_BYTES) == self._checksum(SNAPSHOT, size):
            self.manifest = self._read_manifest(SNAPSHOT, size)
        elif size:
            log.warning("the log's snapshot is damaged, and is dropped")
        self._drop_stray_snapshot()

    def _checksum(self, name: str, size: int) -> bytes:
        """The CRC-32 of a file's first bytes. It follows a stored snapshot."""
        crc = 0
        for block in read_blocks(self.files, name, 0, size, _COPY_BYTES):
            crc = zlib.crc32(block, crc)
        return crc.to_bytes(_CHECKSUM_BYTES)

    def _read_manifest(self, name: str, size: int) -> pb.Manifest:
        head = head_size(self.files.read(name, 0, LENGTH_BYTES))
        manifest = parse_manifest(self.files.read(name, 0, min(head, size)))
        if head + sum(part.size for part in manifest.parts) != size:
            raise PayloadError("a snapshot of another length than its manifest says")
        return manifest

    def _drop_stray_snapshot(self) -> None:
        if not self.manifest or self.manifest.position not in self:
            self.manifest = None
            self.files.truncate(SNAPSHOT, 0)

    def _rewrite(self, base: pb.Position, kept: list[_Stored]) -> None:
        """Writes the file anew with the `kept` places, which begin at `base` or are none."""
        first = record(bytes([FORMAT]) + pb.Tip(run=self.run, base=base).SerializeToString())
        start, end = (kept[0].end, kept[-1].end) if kept else (0, 0)
        self.files.truncate(_REWRITTEN, 0)
        self.files.append(_REWRITTEN, first)
        for block in read_blocks(self.files, ENTRIES, start, end, _COPY_BYTES):
            self.files.append(_REWRITTEN, block)
        self.files.replace(_REWRITTEN, ENTRIES)
        moved = [_Stored(each.position, each.end - start + len(first)) for each in kept]
        self._set(moved or [_Stored(base, len(first))])

    def _set(self, places: list[_Stored]) -> None:
        self._places = places
        self._index = {place.position.hash: index for index, place in enumerate(places)}

    def _note(self, position: pb.Position, size: int) -> None:
        start = self._places[-1].end if self._places else 0
        self._index[position.hash] = len(self._places)
        self._places.append(_Stored(position, start + RECORD_HEAD_BYTES + size))
