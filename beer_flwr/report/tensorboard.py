"""The curves of a run folder or a comparison as TensorBoard's event files."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from time import sleep, time

from beer_flwr.errors import MissingExtraError
from beer_flwr.fleet.storage import require_writable, writing
from beer_flwr.report.folders import Track, run_folders, untracked
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import COMPARISON_FILE, METRICS_FILE
from beer_flwr.report.traffic import fedavg_curve

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter
except ModuleNotFoundError:
    raise MissingExtraError(
        "--tensorboard needs TensorBoard. Install it with: pip install 'beer-flwr[tensorboard]'",
        name="tensorboard",
    ) from None

_SUFFIX = ".beer"  # it tells our files from any others in the folder
_POLL_SECONDS = 2

Points = list[tuple[int, float]]


def export(folder: Path, logs: Path, track: Track = untracked) -> None:
    """Writes what `folder` holds now."""
    paths = run_folders(folder)
    require_writable(logs)
    for path in track(paths, "writing events"):
        with closing(_Events(logs)) as events:
            events.update(History.load(path))


def follow(folder: Path, logs: Path, say: Callable[[str], object]) -> None:
    """Keeps writing until the run or the comparison has ended. It need not have begun."""
    if folder.is_file() or (not _begun(folder) and any(folder.glob(f"*/{METRICS_FILE}"))):
        run_folders(folder)  # it says what was meant, unless this is a comparison
    say(f"Following {folder}, until its run ends." + " It has not begun." * (not _begun(folder)))
    runs: dict[Path, _Events] = {}
    ended: set[Path] = set()
    with ExitStack() as stack:
        while True:
            compared = (folder / COMPARISON_FILE).exists()
            paths = run_folders(folder) if compared else _begun(folder)
            for path in set(paths) - ended:
                if path not in runs:
                    runs[path] = stack.enter_context(closing(_Events(logs)))
                runs[path].update(history := History.load(path))
                if history.end:
                    runs[path].close()
                    ended.add(path)
            if compared or folder in ended:
                return
            sleep(_POLL_SECONDS)


def _begun(folder: Path) -> list[Path]:
    files = [*folder.glob(METRICS_FILE), *folder.glob(f"runs/*/{METRICS_FILE}")]
    return [file.parent for file in files if _has_row(file)]


def _has_row(file: Path) -> bool:
    with writing(file), file.open("rb") as rows:
        return rows.readline().endswith(b"\n")


def scalars(history: History) -> dict[str, Points]:
    curves: dict[str, Points] = defaultdict(list)

    def add(round_: int, group: str, values: dict[str, float] | dict[str, float | None]) -> None:
        for name, value in values.items():
            if value is not None:
                curves[f"{group}/{name}"].append((round_, value))

    fedavg = fedavg_curve(history)
    for step in history.steps:
        low, high = step.loss_range or (None, None)
        losses = {"loss": step.loss, "lowest_node_loss": low, "highest_node_loss": high}
        add(step.round, "training", losses)
        moved = {"sent": step.bytes_sent, "received": step.bytes_received}
        add(step.round, "bytes", moved | {"fedavg": fedavg[step.round]})
    apart = any(row.nodes_differ for row in history.evaluations)
    for row in history.evaluations:
        add(row.round, "evaluation", row.mean)
        if apart:
            add(row.round, "lowest_node", row.lowest)
            add(row.round, "highest_node", row.highest)
    for terms in history.errors:
        add(terms.round, "errors", terms.model_dump(exclude={"kind", "round"}))
    return curves


class _Events:
    """One run's event file."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._writer: EventFileWriter | None = None
        self._name = ""
        self._written: dict[str, Points] = {}

    def update(self, history: History) -> None:
        curves, name = scalars(history), _name(history)
        with writing(self._logs / name):
            # A device that restarts from a checkpoint takes some rounds again.
            if name != self._name or not self._goes_on(curves):
                self._begin(name)
            assert self._writer
            rounds: dict[int, list[Summary.Value]] = defaultdict(list)
            for tag, points in curves.items():
                for round_, value in points[len(self._written.get(tag, [])) :]:
                    rounds[round_].append(Summary.Value(tag=tag, simple_value=value))
            for round_, values in sorted(rounds.items()):
                event = Event(wall_time=time(), step=round_, summary=Summary(value=values))
                self._writer.add_event(event)
            self._writer.flush()
        self._written = curves

    def close(self) -> None:
        writer, self._writer, self._written = self._writer, None, {}
        if writer:
            with writing(self._logs / self._name):
                writer.close()

    def _goes_on(self, curves: dict[str, Points]) -> bool:
        """By their text, since NaN is not equal to itself."""
        written = self._written.items()
        return all(str(curves.get(tag, [])[: len(old)]) == str(old) for tag, old in written)

    def _begin(self, name: str) -> None:
        self.close()
        for earlier in (self._logs / name).glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        self._name = name
        self._writer = EventFileWriter(str(self._logs.resolve() / name), 1000, 120, _SUFFIX)


def _name(history: History) -> str:
    start = history.start
    parts = [history.path.resolve().name, str(start.settings.get("node", "")), start.run]
    return "-".join(re.sub(r"[^\w.=,+-]", "_", part)[:50] for part in dict.fromkeys(parts) if part)
