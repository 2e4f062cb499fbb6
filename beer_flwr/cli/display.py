"""What a simulation shows in the terminal."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich import box
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from beer_flwr.cli.common import console
from beer_flwr.errors import BeerError
from beer_flwr.fleet.config import Fleet
from beer_flwr.report.rows import Metrics
from beer_flwr.report.run_folder import METRICS_FILE, REPORT_FILE, RunFolder, Summary
from beer_flwr.simulate.loss_watch import LossWatch
from beer_flwr.simulate.observer import Observer
from beer_flwr.text import size

_MAX_ROWS = 16
_PLAIN_LINE_SECONDS = 5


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
        self.losses = LossWatch()

    def __enter__(self) -> "LiveProgress":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def round_done(self, round_: int, last_round: int, loss: float | None, sent: float) -> None:
        if loss is not None:
            self.losses.add(round_, loss)
        state = "closing" if loss is None else f"loss {loss:<#7.4g}"
        text = f"round {round_}/{last_round}  {state}  {size(sent)} sent a node"
        self._bar.update(self._task, description=text, completed=round_, total=last_round)
        if self._bar.disable and time.monotonic() - self._printed_at >= _PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            left = self._bar.tasks[0].time_remaining
            self._console.print(text + (f"  {left:.0f} s left" if left else ""))

    def printed(self, who: str, line: str) -> None:
        self._console.print(f"[{who}] {line}", soft_wrap=True)


def show_fleet(fleet: Fleet) -> None:
    graph, training = fleet.graph, fleet.training
    nodes = "1 node" if len(fleet.names) == 1 else f"{len(fleet.names):,} nodes"
    console(stderr=True).print(
        f"{fleet.file.task.use}: {nodes}, {graph or 'edge list'} "
        f"(spectral gap {fleet.topology.spectrum.gap:.3g}), {training.algorithm}, "
        f"{training.rounds:,} rounds"
    )


def show_result(summary: Summary, folder: RunFolder) -> None:
    keys = list(summary.metrics)
    headers = [Column(header, justify="right") for header in [*keys, "sent", "received"]]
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

    sent = sum(node.bytes_sent - node.closing_bytes_sent for node in summary.nodes)
    bits = 8 * sent / len(summary.nodes) / summary.rounds / summary.parameters
    out = console()
    out.print(table)
    out.print(
        f"{summary.rounds:,} rounds and {summary.consensus_rounds:,} closing rounds "
        f"in {summary.seconds:.1f} s, with {summary.settings['compressor']}: "
        f"{bits:.2f} bits per parameter per round.",
        f"The nodes' models differ from their mean by {summary.disagreement:.1e} of its norm.",
        f"The run is in {folder.path}, and its report is {folder.path / REPORT_FILE}",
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
