"""The folder in which a run leaves its models, its summary and its metrics."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError

from beer_flwr.core.layout import Array
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.ledger import History
from beer_flwr.fleet.storage import (
    TensorFile,
    require_writable,
    write_atomically,
    write_json,
    writing,
)
from beer_flwr.report.health import Health
from beer_flwr.report.rows import ROW, Metrics, Row
from beer_flwr.report.verdict import Verdict

MODEL_FILE = "model.safetensors"
SUMMARY_FILE = "summary.json"
METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
COMPARISON_FILE = "comparison.json"


class NodeSummary(BaseModel):
    """One node's result in summary.json."""

    name: str
    metrics: Metrics
    bytes_sent: int
    bytes_received: int
    closing_bytes_sent: int = 0  # the part of `bytes_sent` that came after the training rounds
    deposit_bytes_sent: int = 0  # beside `bytes_sent`: for leaving the model at a relay
    control_bytes_sent: int = 0  # beside those too: its hello, heartbeats and reports
    control_bytes_received: int = 0  # plans, views and heartbeats
    aggregates: bool = False  # on the mesh: it has summed other members' deltas
    rounds_trained: int | None = None  # in which FedAvg would have sent it the model
    held_back: list[str] = []  # tensors whose updates had not got through at the end
    drift: float | None = None  # how far its model was from the final one before closing
    left_at: int | None = None  # its last round, if it did not take part to the end
    health: Health = Health()
    privacy_history: History = []  # what `health.epsilon` is computed from
    # Only a simulation has these.
    loss: float | None = None  # in training, over the last tenth of the rounds
    examples: float | None = None
    labels: dict[str, NonNegativeInt] = {}  # how many of its examples have each

    @property
    def label(self) -> str:
        left = "" if self.left_at is None else f" (left in round {self.left_at:,})"
        return self.name + " (aggregator)" * self.aggregates + left

    @property
    def all_bytes(self) -> tuple[int, int]:
        """All that it has sent, and all that it has received."""
        sent = self.bytes_sent + self.control_bytes_sent + self.deposit_bytes_sent
        return sent, self.bytes_received + self.control_bytes_received


class Summary(BaseModel):
    """The content of summary.json."""

    format: Literal[1] = 1
    run: str = ""
    rounds: int
    consensus_rounds: int
    seconds: float
    metrics: Metrics
    nodes: list[NodeSummary]
    parameters: int
    disagreement: float | None = None
    settings: dict[str, Any] = {}
    verdict: Verdict | None = None  # release 0.1.0 wrote none

    @property
    def training_bits(self) -> float:
        """What a node has sent before closing, for each parameter and each of its rounds."""
        sent = sum(node.bytes_sent - node.closing_bytes_sent for node in self.nodes)
        rounds = sum(min(node.left_at or self.rounds, self.rounds) for node in self.nodes)
        return 8 * sent / max(1, rounds * self.parameters)


class RunFolder:
    """Writes a run's files, which `History` reads back.

    As a context manager, it removes the folder at the end if nothing was written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # It is not empty, or a failure must not be hidden.
            self.path.rmdir()

    @classmethod
    def create(cls, path: Path | None) -> "RunFolder":
        """A folder that holds nothing yet: `path`, or else a new one under `runs/`."""
        path = path or _new_folder(Path("runs"))
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            used = any(path.iterdir())
        if used:
            raise ConfigError(
                f"{path} is not empty, and results are never overwritten. Use another --out."
            )
        require_writable(path)  # now, not after the work
        return cls(path)

    def summary_of(self, run: str) -> Summary | None:
        """The folder's summary, if it is readable and of this run."""
        with suppress(OSError, ValidationError):
            summary = Summary.model_validate_json((self.path / SUMMARY_FILE).read_bytes())
            return summary if summary.run == run else None
        return None

    def set_aside_other_runs(self, run: str) -> Path | None:
        """Moves results that are not of `run` into a new folder under `earlier/`, and names it."""
        results = [self.path / name for name in (MODEL_FILE, SUMMARY_FILE, REPORT_FILE)]
        if self.summary_of(run) or not any(path.exists() for path in results[:2]):
            return None
        aside = _new_folder(self.path / "earlier")
        with writing(aside):
            for path in filter(Path.exists, results):
                path.rename(aside / path.name)
        return aside

    def model_path(self, node: str | None = None) -> Path:
        return (self.path / "nodes" / node if node else self.path) / MODEL_FILE

    def write_model(
        self, tensors: Mapping[str, Array], node: str | None = None, *, sync: bool = True
    ) -> None:
        """Writes the mean model or a node's. Only its owner may read it: it can reveal data."""
        write_atomically(self.model_path(node), TensorFile(tensors), private=True, sync=sync)

    def write_summary(self, summary: Summary) -> None:
        write_json(self.path / SUMMARY_FILE, summary)

    def drop_torn_row(self) -> None:
        """Removes half a line that a power cut has left, which the next row would continue."""
        path = self.path / METRICS_FILE
        with writing(path):
            self.path.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)

    def append_metrics(self, rows: Iterable[Row]) -> None:
        path = self.path / METRICS_FILE
        with writing(path), path.open("ab") as file:
            file.writelines(_line(row) for row in rows)


def _line(row: Row) -> bytes:
    unused = {"fedavg_bytes"} if getattr(row, "fedavg_bytes", 0) is None else None
    return ROW.dump_json(row, exclude=unused) + b"\n"


def _new_folder(parent: Path) -> Path:
    """Makes a folder that is named by the time, with a number if that name is taken."""
    stamp = datetime.now().strftime("%Y-%m-%d-%H%M%S")
    path, attempts = parent / stamp, count(2)
    with writing(path):
        parent.mkdir(exist_ok=True)
        while True:
            with suppress(FileExistsError):
                path.mkdir()
                return path
            path = parent / f"{stamp}-{next(attempts)}"
