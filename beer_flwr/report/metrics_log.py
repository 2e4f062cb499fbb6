"""Writing metrics.jsonl, which stays small however many nodes and rounds a run has.

    with MetricsLog(folder, Start(...)) as log:
        for round_ in ...:
            log.step(round_, loss, sent, received)
            if round_ in evaluation_rounds(rounds, last_round):
                log.add(Evaluation.of(round_, mean, nodes), ErrorTerms(round=round_, ...))

The way in which the block is left becomes the last row: a DivergedError marks the run as diverged.
"""

import math
import time
from typing import Self

import numpy as np

from beer_flwr.errors import DivergedError, Terminated
from beer_flwr.report.node_losses import NodeLosses
from beer_flwr.report.rows import End, Outcome, Row, Schedule, Start, Step
from beer_flwr.report.run_folder import RunFolder

_STEP_ROWS = 1000
_WRITE_SECONDS = 1.0


def evaluation_rounds(rounds: int, last_round: int, count: int = 40) -> list[int]:
    """About `count` rounds to evaluate, denser early on, with the last of training and closing."""
    spaced = np.ceil(rounds * np.linspace(0, 1, count)[1:] ** 1.5)
    return sorted({*map(int, spaced), rounds, last_round})


class MetricsLog:
    """Appends a run's rows to its folder. In a long run, many rounds share one `round` row."""

    def __init__(self, folder: RunFolder, start: Start) -> None:
        self.folder, self.start = folder, start
        self._plan(start.rounds)
        self.node_losses = NodeLosses(start.nodes, start.rounds)  # for a simulation to add to
        self.round = start.round  # the last one that was recorded
        self._step: Step | None = None  # the last round, until it is in a row
        self._losses: list[float] = []  # since the last row
        self.losses: list[float] = []  # of single rounds: the first, and others evenly spread
        self._rows: list[Row] = []
        self._written_at = 0.0
        self.add(start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.end(error)

    def step(
        self,
        round_: int,
        loss: float | None,
        sent: float,
        received: float,
        fedavg: float | None = None,
    ) -> None:
        """Records a round, with means over the nodes. The bytes and `fedavg` are running totals."""
        self.round = round_
        self._step = Step(
            round=round_, loss=None, bytes_sent=sent, bytes_received=received, fedavg_bytes=fedavg
        )
        if loss is not None:
            self._losses.append(loss)
            if round_ % self._stride == 0 or not self.losses:
                self.losses.append(loss)
        # The early rounds are kept more densely: a run that diverges may have no others.
        stride = min(self._stride, 1 << max(0, round_.bit_length() - 6))
        if round_ % stride == 0 or round_ in self._ends:
            self._close_step()
            if time.monotonic() - self._written_at >= _WRITE_SECONDS:
                self.add()

    def reschedule(self, row: Schedule) -> None:
        self._plan(row.rounds)
        self.add(row)

    def add(self, *rows: Row) -> None:
        """Writes these rows now, after any that were waiting."""
        pending, self._rows = [*self._rows, *rows], []
        self.folder.append_metrics(pending)
        self._written_at = time.monotonic()

    def end(self, error: BaseException | None = None) -> None:
        """Writes the last row. `error` is what ended the run early."""
        outcome: Outcome = "failed" if error else "finished"
        if isinstance(error, DivergedError):
            outcome = "diverged"
        elif isinstance(error, KeyboardInterrupt | Terminated):
            outcome = "interrupted"
        self._close_step()
        detail = str(error) if isinstance(error, Exception) else ""
        self.add(End(round=self.round, outcome=outcome, detail=detail))

    def _plan(self, rounds: int) -> None:
        self._ends = rounds, rounds + self.start.consensus_rounds  # of training and of closing
        self._stride = math.ceil(self._ends[1] / _STEP_ROWS)
        self._range_rounds = evaluation_rounds(rounds, rounds)

    def _close_step(self) -> None:
        if row := self._step:
            row.loss = sum(self._losses) / len(self._losses) if self._losses else None
            if self._range_rounds and self._range_rounds[0] <= row.round:
                self._range_rounds = [r for r in self._range_rounds if r > row.round]
                row.loss_range = self.node_losses.take_range()
            self._rows.append(row)
        self._step, self._losses = None, []
