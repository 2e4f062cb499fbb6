"""Models that nodes leave on scratch disk, so that they can be evaluated after training."""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from safetensors.numpy import load_file

from beer_flwr.core.layout import Array, Model
from beer_flwr.fleet.storage import tensor_bytes, writing
from beer_flwr.report.averages import mean_model
from beer_flwr.report.metrics_log import evaluation_rounds

FINAL = sys.maxsize  # stands for each node's last round, whichever that is
MEAN = "mean of all"  # no node can have this name

MAX_BYTES = 256_000_000
_MAX_ROUNDS = 40
_FILE_BYTES = 4096


class Snapshots:
    """A file for each round and node, and for the round's mean. They hold no frozen tensors."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def affordable_rounds(self, rounds: int, nodes: int, floats: int) -> list[int]:
        """The training rounds to keep, the most telling first, so that any prefix is a curve."""
        room = min(MAX_BYTES, shutil.disk_usage(self._scratch).free // 4)
        count = min(_MAX_ROUNDS, room // ((nodes + 1) * (4 * floats + _FILE_BYTES)))
        kept = evaluation_rounds(rounds, rounds, count + 1)[::-1] if count else []
        # Sorting the positions by their reversed bits halves the gaps between them again and again.
        return [kept[i] for i in sorted(range(len(kept)), key=lambda i: f"{i:08b}"[::-1])]

    def path(self, round_: int, name: str) -> Path:
        return self._scratch / f"{round_} {name}.safetensors"

    def save(self, round_: int, name: str, model: Model) -> None:
        with writing(path := self.path(round_, name)):
            path.write_bytes(tensor_bytes({"x": model.x, "buffers": model.buffers}))

    def load(self, round_: int, name: str, frozen: Mapping[str, Array]) -> Model | None:
        path = self.path(round_, name)
        return Model(**load_file(path), frozen=frozen) if path.exists() else None

    def average(self, round_: int, weights: Mapping[str, float]) -> float | None:
        """Saves the mean of those who took this round, and returns their disagreement."""
        paths = {p: w for name, w in weights.items() if (p := self.path(round_, name)).exists()}
        if not paths:
            return None
        mean, disagreement = mean_model(map(load_file, paths), [*paths.values()])
        self.save(round_, MEAN, Model(mean["x"], mean["buffers"], {}))
        return disagreement
