"""What a simulation shows in the terminal."""

import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rich import box
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from beer_flwr.cli.common import console
from beer_flwr.core.step.settings import ALGORITHMS, MESH
from beer_flwr.errors import BeerError
from beer_flwr.fleet.config import Fleet
from beer_flwr.report.rows import Metrics, Start
from beer_flwr.report.run_folder import METRICS_FILE, REPORT_FILE, RunFolder, Summary
from beer_flwr.simulate.observer import Observer
from beer_flwr.text import assignments, counted, plain, size

_MAX_ROWS = 16
_PLAIN_LINE_SECONDS = 5
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")  # Flower's log has them, even in a pipe


class LiveProgress(Observer):
    """A bar on a terminal, and a line every few seconds anywhere else."""

    def __init__(self, automatic: Sequence[str] = ()) -> None:
        """`automatic` are the keys whose values it shows when the run starts."""
        self._automatic = automatic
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

    def __enter__(self) -> "LiveProgress":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def started(self, start: Start) -> None:
        became = {key: start.settings[key] for key in self._automatic if key in start.settings}
        became.pop("consensus_rounds", None)  # it only turns closing off
        if became:
            self._console.print(f"auto: {assignments(became)}", soft_wrap=True)

    def round_done(self, round_: int, last_round: int, loss: float | None, sent: float) -> None:
        state = "closing" if loss is None else f"loss {loss:<#7.4g}"
        text = f"round {round_}/{last_round}  {state}  {size(sent)} sent a node"
        self._bar.update(self._task, description=text, completed=round_, total=last_round)
        if self._bar.disable and time.monotonic() - self._printed_at >= _PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            left = self._bar.tasks[0].time_remaining
            self._console.print(text + (f"  {left:.0f} s left" if left else ""))

    def printed(self, who: str, line: str) -> None:
        self._console.print(plain(f"[{who}] {_COLOURS.sub('', line)}"), soft_wrap=True)


def show_fleet(fleet: Fleet) -> None:
    algorithm = fleet.training.algorithm or ""
    where = f"{fleet.graph or 'edge list'} (spectral gap {fleet.topology.spectrum.gap:.3g})"
    if algorithm == MESH or ALGORITHMS[algorithm].server:
        where = "on the mesh" if algorithm == MESH else "with a server"
    nodes, rounds = counted(len(fleet.names), "node"), counted(fleet.training.rounds, "round")
    console(stderr=True).print(
        plain(f"{fleet.file.task.use}: {nodes}, {where}, {algorithm}, {rounds}")
    )


def show_result(summary: Summary, folder: RunFolder) -> None:
    keys = list(summary.metrics)
    headers = [
        Column(header, justify="right") for header in [*map(plain, keys), "sent", "received"]
    ]
    table = Table("node", *headers, box=box.SIMPLE_HEAD)

    def cells(metrics: Metrics) -> list[str]:
        return [f"{metrics[key]:#.4g}" if key in metrics else "" for key in keys]

    for node in summary.nodes[:_MAX_ROWS]:
        left = "" if node.left_at is None else f" (left in round {node.left_at:,})"
        table.add_row(
            node.name + left, *cells(node.metrics), size(node.bytes_sent), size(node.bytes_received)
        )
    if summary.nodes[_MAX_ROWS:]:
        table.add_row(f"and {len(summary.nodes) - _MAX_ROWS:,} more")
    if keys:
        table.add_row("mean model", *cells(summary.metrics), style="bold")

    out = console()
    out.print(table)
    out.print(
        f"{counted(summary.rounds, 'round')}{' and closing' * bool(summary.consensus_rounds)} "
        f"took {summary.seconds:.1f} s. With {summary.settings['compressor']}, training sent "
        f"{summary.training_bits:.3g} bits per parameter per round.",
        f"The run is in {folder.path}, and its report is {folder.path / REPORT_FILE}",
        *(summary.verdict.lines if summary.verdict else []),
        sep="\n",
        soft_wrap=True,
    )


@contextmanager
def reporting(folder: RunFolder) -> Iterator[None]:
    """Writes report.html after the block, even if the run fails. An empty folder is removed."""

    def write() -> Path:
        from beer_flwr.report.page import write_report

        return write_report(folder.path)

    try:
        yield
    except BaseException as error:
        if not (folder.path / METRICS_FILE).exists():
            folder.discard_if_empty()
        elif isinstance(error, Exception):
            with suppress(BeerError):  # the run's own error is the one to tell
                console(stderr=True).print(f"The report so far is {write()}", soft_wrap=True)
        else:  # whoever pressed Ctrl-C does not want to wait
            command = shlex.join(["beer", "report", str(folder.path)])
            console(stderr=True).print(
                f"Stopped. To see the rounds so far: {command}", soft_wrap=True
            )
        raise
    write()
