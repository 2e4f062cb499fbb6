"""A node's checkpoints in one run: the newest, and the one before it in case that is damaged.

A collapse shows in the loss only after a while, so the newest may hold its beginning. From then on
models go to a third file, and a restart takes the one before the newest.
"""

import hashlib
import json
import logging
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from safetensors import SafetensorError, safe_open

from beer_flwr.core.layout import Array, Layout, Model
from beer_flwr.errors import ConfigError, PayloadError, StorageError
from beer_flwr.fleet.collapse import CollapseDetector
from beer_flwr.fleet.storage import TensorFile, write_atomically, writing
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout, encode_layout

log = logging.getLogger(__name__)

FORMAT = 2

_PRIVATE, _SHARED = "private/", "shared/"


@dataclass
class Checkpoint:
    """A node's model of one round, and what it needs to train on from there."""

    round: int
    model: Model
    private: Mapping[str, Array]  # such as optimizer state. It never leaves the device
    shared: Mapping[str, Array] = field(default_factory=dict)  # the mesh's state beside the model
    collapsed: bool = False  # whether a later model has collapsed


class Checkpoints:
    """Saves and loads the checkpoints of a run. Tell `losses` each round's training loss."""

    def __init__(self, state: Path, run: str, layout: Layout) -> None:
        if not (run.isascii() and run.isalnum()):  # it comes from the network, and names a folder
            raise ConfigError(f"the relay named its run {run!r:.80}, which is no valid name.")
        self.folder = state / run
        self._newest = self.folder / "checkpoint.safetensors"
        self._previous = self.folder / "previous.safetensors"
        self._collapsed = self.folder / "collapsed.safetensors"
        self.losses = CollapseDetector()
        description = encode_layout(layout).SerializeToString(deterministic=True)
        self._description = description.hex()
        self._identity = {"run": run, "layout": hashlib.sha256(description).hexdigest()}
        self._newest_is_good = False
        self._frozen: Mapping[str, Array] | None = None
        self._frozen_file = ""

    def paths(self) -> list[Path]:
        """The checkpoints' files, with the one to trust most first."""
        paths = [path for path in (self._newest, self._previous) if path.exists()]
        return paths[::-1] if self._collapsed.exists() else paths

    def load(self) -> Checkpoint | None:
        """The most trusted checkpoint that is whole, and of this run and layout."""
        if self._collapsed.exists():
            log.warning("the model had collapsed, so a checkpoint from before that is used")
        for path in self.paths():
            try:
                tensors, metadata = self.read(path)
                frozen = self.read(self.folder / name)[0] if (name := metadata["frozen"]) else {}
                checkpoint = Checkpoint(
                    int(metadata["round"]),
                    Model(tensors["x"], tensors["buffers"], frozen),
                    private=_under(_PRIVATE, tensors),
                    shared=_under(_SHARED, tensors),
                    collapsed=self._collapsed.exists(),
                )
                self.losses = CollapseDetector(
                    first=float(metadata.get("first_loss", "nan")),
                    calm=float(metadata.get("calm_loss", "inf")),
                )
                self._newest_is_good = path == self._newest
                return checkpoint
            except (StorageError, KeyError, ValueError) as error:  # Format 1 checks less.
                log.warning("ignoring the checkpoint %s: %s", path, error)
        return None

    def save(self, checkpoint: Checkpoint, *, final: bool = False) -> bool:
        """Writes a checkpoint, and returns whether a restart would use it.

        It would not while the model has collapsed. A StorageError leaves the earlier ones whole.
        """
        model = checkpoint.model
        collapsed, was_collapsed = self.losses.end_interval(), self._collapsed.exists()
        if model.frozen and model.frozen is not self._frozen:  # large and constant: written once
            frozen = dict(model.frozen)
            self._frozen_file = f"frozen-{_checksum(frozen)}.safetensors"
            write_atomically(self.folder / self._frozen_file, self.encode(frozen), private=True)
            self._frozen = model.frozen
        tensors: dict[str, Array] = {"x": model.x, "buffers": model.buffers}
        tensors |= {_PRIVATE + key: value for key, value in checkpoint.private.items()}
        tensors |= {_SHARED + key: value for key, value in checkpoint.shared.items()}
        content = self.encode(
            tensors,
            round=str(checkpoint.round),
            frozen=self._frozen_file,
            first_loss=str(self.losses.first),
            calm_loss=str(self.losses.calm),
            description=self._description,  # for a later run, whose code may have others
        )
        if collapsed and not final and self.paths():
            if not was_collapsed:
                log.warning("the loss has jumped, so earlier checkpoints are kept until it falls")
            write_atomically(self._collapsed, content, private=True)
            return False
        keep = self._newest_is_good and not (was_collapsed and self._previous.exists())
        previous = self._previous if keep else None
        write_atomically(self._newest, content, private=True, keep_old_as=previous)
        self._newest_is_good = True
        with writing(self._collapsed):
            self._collapsed.unlink(missing_ok=True)
        return True

    def distrust_newest(self) -> None:
        """Has a restart take the checkpoint before the newest, as after a divergence."""
        if self._previous.exists() and not self._collapsed.exists():
            write_atomically(self._collapsed, self.encode({}), private=True)

    def encode(self, tensors: Mapping[str, Array], **metadata: str) -> TensorFile:
        """A file of these tensors, with the run, the layout and a checksum in its metadata."""
        metadata |= self._identity | {"format": str(FORMAT)}
        return TensorFile(tensors, metadata | {"crc32": _checksum(tensors, metadata)})

    def read(self, path: Path) -> tuple[dict[str, Array], dict[str, str]]:
        """A file that `encode` made. Raises StorageError if it is damaged or another's."""
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError, TypeError, ValueError) as error:
            raise StorageError(f"{path.name} is cut short or unreadable ({error})") from None
        version, stated = metadata.get("format", ""), metadata.pop("crc32", None)
        # If this format's checksum fits, another number there is damage and no newer format.
        covered = None if version == "1" else metadata | {"format": str(FORMAT)}
        if stated != _checksum(tensors, covered):
            if version.isdecimal() and int(version) > FORMAT:
                raise ConfigError(f"{path} is from a newer release. Upgrade beer-flwr.")
            raise StorageError(f"{path.name} is damaged: its checksum does not match")
        if any(metadata.get(key) != value for key, value in self._identity.items()):
            raise StorageError("it is of another run, or of a model with other tensors")
        return tensors, metadata


def newest_tensors(state: Path, run: str, layout: Layout) -> tuple[int, dict[str, Array]] | None:
    """The round and the tensors of an earlier run's checkpoint, whose layout may be another.

    A checkpoint of release 0.1.0 does not describe its layout, and is tried with `layout`.
    """
    layouts = []  # One file's description may be damaged.
    for path in Checkpoints(state, run, layout).paths():
        with (
            suppress(SafetensorError, OSError, KeyError, ValueError, DecodeError, PayloadError),
            safe_open(path, "numpy") as file,
        ):
            description = bytes.fromhex((file.metadata() or {})["description"])
            layouts.append(decode_layout(pb.Layout.FromString(description)))
    for each in layouts or [layout]:
        if saved := Checkpoints(state, run, each).load():
            return saved.round, saved.model.named(each)
    return None


def _under(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


def _checksum(tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> str:
    """The CRC-32 of the values, and with `metadata` also of that and of the tensors' headers."""
    header = [metadata, {key: (array.dtype.name, array.shape) for key, array in tensors.items()}]
    crc = zlib.crc32(json.dumps(header, sort_keys=True).encode()) if metadata else 0
    for key in sorted(tensors):
        crc = zlib.crc32(np.asarray(tensors[key], order="C").ravel().data, crc)
    return f"{crc:08x}"
