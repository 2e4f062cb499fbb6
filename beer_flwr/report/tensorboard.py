"""The curves of a run folder or a comparison as TensorBoard's event files."""

import re
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from time import sleep, time, time_ns

from beer_flwr.errors import MissingExtraError
from beer_flwr.fleet.storage import require_writable, writing
from beer_flwr.report.folders import run_folders
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import COMPARISON_FILE, METRICS_FILE
from beer_flwr.text import Track, untracked

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter
except ModuleNotFoundError:
    raise MissingExtraError(
        "--tensorboard needs TensorBoard. Install it with: pip install 'beer-flwr[tensorboard]'",
        name="tensorboard",
    ) from None

_FILE = "events.out.tfevents.{}.beer"  # The suffix tells our files from any others in the folder.
_POLL_SECONDS = 2

# A round, a tag and a value. The value is text, because NaN is not equal to itself.
_Points = set[tuple[int, str, str]]


def export(folder: Path, logs: Path, track: Track = untracked) -> None:
    """Writes the curves that `folder` holds now to `logs`, in place of an earlier export."""
    paths = run_folders(folder)
    require_writable(logs)
    for path in track(paths, "writing events"):
        _update(logs, History.load(path), {})


def follow(folder: Path, logs: Path, say: Callable[[str], object]) -> None:
    """Keeps exporting until the run or the comparison has ended. It need not have begun."""
    if folder.is_file() or (not _begun(folder) and any(folder.glob(f"*/{METRICS_FILE}"))):
        run_folders(folder)  # It raises with a hint, unless this is a comparison.
    say(f"Following {folder}, until its run ends." + " It has not begun." * (not _begun(folder)))
    written: dict[Path, _Points] = {}
    ended: set[Path] = set()
    while True:
        compared = (folder / COMPARISON_FILE).exists()
        for path in set(run_folders(folder) if compared else _begun(folder)) - ended:
            _update(logs, history := History.load(path), written)
            if history.end:
                ended.add(path)
        if compared or folder in ended:
            return
        sleep(_POLL_SECONDS)


def _begun(folder: Path) -> list[Path]:
    """The runs in this folder that have written their first row."""
    files = [*folder.glob(METRICS_FILE), *folder.glob(f"runs/*/{METRICS_FILE}")]
    return [file.parent for file in files if _has_row(file)]


def _has_row(file: Path) -> bool:
    with writing(file), file.open("rb") as rows:
        return rows.readline().endswith(b"\n")


def _update(logs: Path, history: History, written: dict[Path, _Points]) -> None:
    """Appends a run's new points to its event file. `written` remembers what each folder has.

    A device that restarts from a checkpoint takes some rounds again. Then the file begins anew.
    """
    folder, points = logs / _name(history), _points(history)
    known, events = written.get(folder, set()), []
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        files = [*folder.glob(_FILE.format("*"))]
        if not (files and known and known <= points):
            for earlier in files:
                earlier.unlink()
            files, known = [folder / _FILE.format(time_ns())], set()
            events.append(Event(wall_time=time(), file_version="brain.Event:2"))
        for round_, new in groupby(sorted(points - known), lambda point: point[0]):
            values = [Summary.Value(tag=tag, simple_value=float(value)) for _, tag, value in new]
            events.append(Event(wall_time=time(), step=round_, summary=Summary(value=values)))
        with files[0].open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
    written[folder] = set() if history.end else points  # An ended run is not looked at again.


def _points(history: History) -> _Points:
    return {
        (round_, tag, str(value))
        for tag, curve in history.scalars.items()
        if history.nodes_differ or not tag.startswith(("lowest_node/", "highest_node/"))
        for round_, value in curve.items()
    }


def _name(history: History) -> str:
    """The run's name in TensorBoard, which is safe as the name of a folder."""
    start = history.start
    parts = [history.path.resolve().name, str(start.settings.get("node", "")), start.run]
    return "-".join(re.sub(r"[^\w.=,+-]", "_", part)[:50] for part in dict.fromkeys(parts) if part)
