"""What a simulation or a comparison shows in the terminal."""

import re
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rich import box
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from beer_flwr.cli.common import console
from beer_flwr.core.step.settings import MESH
from beer_flwr.errors import BeerError
from beer_flwr.report.rows import Metrics, Start
from beer_flwr.report.run_folder import METRICS_FILE, REPORT_FILE, RunFolder, Summary
from beer_flwr.simulate.observer import Observer
from beer_flwr.text import assignments, counted, plain, size

if TYPE_CHECKING:
    from beer_flwr.simulate.compare import StudyResult

_MAX_ROWS = 16
_PLAIN_LINE_SECONDS = 5
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")  # Flower's log has them, even in a pipe


class LiveProgress(Observer):
    """A bar on a terminal, and a line every few seconds anywhere else."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._printed_at = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def round_done(self, round_: int, last_round: int, loss: float | None, sent: float) -> None:
        known = "" if loss is None else f"loss {loss:<#7.4g}  "
        text = f"round {round_}/{last_round}  {known}{size(sent)} sent a node"
        self._bar.update(self._task, description=text, completed=round_, total=last_round)
        if self._bar.disable and time.monotonic() - self._printed_at >= _PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            left = self._bar.tasks[0].time_remaining
            self._console.print(text + (f"  {left:.0f} s left" if left else ""))

    def printed(self, who: str, line: str) -> None:
        self._console.print(plain(f"[{who}] {_COLOURS.sub('', line)}"), soft_wrap=True)


class SimulationProgress(LiveProgress):
    """Progress that begins with the fleet, and the value that each `automatic` key became."""

    def __init__(self, automatic: Sequence[str]) -> None:
        super().__init__()
        self._automatic = [key for key in automatic if key != "consensus_rounds"]

    def started(self, start: Start) -> None:
        settings, where = start.settings, "with a server"
        if settings["algorithm"] == MESH:
            where = "on the mesh"
        elif start.graph:
            name = settings["topology"] if isinstance(settings["topology"], str) else "edge list"
            where = f"{name} (spectral gap {start.graph.spectral_gap:.3g})"
        facts = counted(start.nodes, "node"), where, settings["algorithm"]
        line = f"{settings['task']}: {', '.join(facts)}, {counted(start.rounds, 'round')}"
        self._console.print(plain(line), soft_wrap=True)
        if became := {key: settings[key] for key in self._automatic if key in settings}:
            self._console.print(f"auto: {assignments(became)}", soft_wrap=True)


def show_summary(summary: Summary, folder: RunFolder) -> None:
    """Prints each node's result, and the verdict."""
    keys = [*summary.metrics]
    table = _table("node", [*keys, "sent", "received"])
    for node in summary.nodes[:_MAX_ROWS]:
        traffic = size(node.bytes_sent), size(node.bytes_received)
        table.add_row(node.label, *_cells(keys, node.metrics), *traffic)
    if summary.nodes[_MAX_ROWS:]:
        table.add_row(f"and {len(summary.nodes) - _MAX_ROWS:,} more")
    if keys:
        table.add_row("mean model", *_cells(keys, summary.metrics), style="bold")
    compressor = summary.settings["compressor"]
    how = "Uncompressed" if compressor == "none" else f"With {compressor}"
    _show(
        table,
        f"{counted(summary.rounds, 'round')}{' and closing' * bool(summary.consensus_rounds)} "
        f"took {summary.seconds:.1f} s. {how}, training sent "
        f"{summary.training_bits:.3g} bits per parameter per round.",
        f"The run is in {folder.path}, and its report is {folder.path / REPORT_FILE}",
        *(summary.verdict.lines if summary.verdict else []),
    )


def show_study(study: "StudyResult", folder: RunFolder) -> None:
    """Prints the best trial of each line, and the notes."""
    tuned = dict.fromkeys(key for line in study.results for key in line.best.tuned)
    keys = [*dict.fromkeys(key for line in study.results for key in line.best.metrics)]
    table = _table("run", [*tuned, *(keys or ["training loss"]), "sent a node", "received"])
    for line in study.results:
        best = line.best
        if best.bytes_sent is None or best.bytes_received is None:
            cells = [f"diverged in round {best.diverged_in_round:,}"]
        else:
            loss = "" if best.training_loss is None else f"{best.training_loss:#.4g}"
            scores = _cells(keys, best.metrics, best.spread) or [loss]
            cells = [*scores, size(best.bytes_sent), size(best.bytes_received)]
        table.add_row(line.label, *map(best.tuned.get, tuned), *cells)
    _show(table, *map(plain, study.notes), f"The report is {folder.path / REPORT_FILE}")


def _table(first: str, headers: Iterable[str]) -> Table:
    numbers = (Column(plain(header), justify="right", overflow="fold") for header in headers)
    return Table(Column(first, overflow="fold"), *numbers, box=box.SIMPLE_HEAD)


def _cells(keys: list[str], metrics: Metrics, spread: Metrics | None = None) -> list[str]:
    texts = {k: f"{metrics[k]:#.4g}" + (f" ± {spread[k]:.2g}" if spread else "") for k in metrics}
    return [texts.get(key, "") for key in keys]


def _show(table: Table, *lines: str) -> None:
    console().print(table)
    console().print(*lines, sep="\n", soft_wrap=True)


@contextmanager
def reporting(folder: RunFolder) -> Iterator[None]:
    """Writes report.html after the block, even if the run fails. An empty folder is removed."""
    say = partial(console(stderr=True).print, soft_wrap=True)
    try:
        with folder:
            yield
    except BaseException as error:
        has_begun = (folder.path / METRICS_FILE).exists()
        if has_begun and isinstance(error, Exception):
            with suppress(BeerError):  # The run's own error is the one to tell.
                say(f"The report so far is {_write_report(folder)}")
        elif has_begun:  # Whoever pressed Ctrl-C does not want to wait.
            say(f"Stopped. To see the rounds so far: beer report {shlex.quote(str(folder.path))}")
        raise
    _write_report(folder)


def _write_report(folder: RunFolder) -> Path:
    from beer_flwr.report.page import write_report  # Matplotlib would delay the run's start.

    return write_report(folder.path)
