"""A run folder read back, whether its run has finished or not."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter, ValidationError

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.storage import read_text
from beer_flwr.report.rows import (
    ROW,
    End,
    ErrorTerms,
    Evaluation,
    Fault,
    Row,
    Schedule,
    Start,
    Step,
)
from beer_flwr.report.run_folder import METRICS_FILE, SUMMARY_FILE, Summary
from beer_flwr.report.verdict import fedavg_bytes

Axis = Literal["round", "bytes_sent", "bytes_received"]
Stored = TypeVar("Stored")


@dataclass(frozen=True)
class History:
    """The rows of a metrics.jsonl by their kind, with the run's summary if it has one."""

    path: Path
    start: Start  # with the rounds, lr and schedule that the run had last
    steps: list[Step]
    evaluations: list[Evaluation]
    errors: list[ErrorTerms]
    faults: list[Fault]
    schedules: list[Schedule]  # the first, and each change
    end: End | None
    summary: Summary | None

    @classmethod
    def load(cls, path: Path) -> "History":
        start, rows = _latest_run(*_read_rows(path / METRICS_FILE))
        summary = read_json(Summary, path / SUMMARY_FILE)

        def of(kind: type[Stored]) -> list[Stored]:
            """The rows of a kind, by round. Of a round that was taken twice, the later holds."""
            latest = {row.round: row for row in rows if isinstance(row, kind)}
            return [latest[round_] for round_ in sorted(latest)]

        schedules = [Schedule.of(start.round, start.rounds, start.settings)]
        for row in rows:
            if isinstance(row, Schedule) and row.settings != schedules[-1].settings:
                schedules.append(row)
                start = start.model_copy(
                    update={"rounds": row.rounds, "settings": start.settings | row.settings}
                )
        return cls(
            path,
            start=start,
            schedules=schedules,
            steps=of(Step),
            evaluations=of(Evaluation),
            errors=of(ErrorTerms),
            faults=[row for row in rows if isinstance(row, Fault)],
            end=rows[-1] if rows and isinstance(rows[-1], End) else None,
            summary=summary if summary and summary.run == start.run else None,
        )

    @property
    def outcome(self) -> str:
        return self.end.outcome if self.end else "unfinished"

    @property
    def round(self) -> int:
        """The last round that was recorded."""
        return self.steps[-1].round if self.steps else 0

    @cached_property
    def nodes_differ(self) -> bool:
        """Whether any node's own model ever had other metrics than the mean model."""
        return any(row.nodes_differ for row in self.evaluations)

    @cached_property
    def scalars(self) -> dict[str, dict[int, float]]:
        """Every recorded curve by its tag, such as "training/loss", and then by round."""
        curves: dict[str, dict[int, float]] = defaultdict(dict)

        def add(round_: int, group: str, values: Mapping[str, float | None]) -> None:
            for name, value in values.items():
                if value is not None:
                    curves[f"{group}/{name}"][round_] = value

        for step in self.steps:
            low, high = step.loss_range or (None, None)
            losses = {"loss": step.loss, "lowest_node_loss": low, "highest_node_loss": high}
            add(step.round, "training", losses)
            moved = {"sent": step.bytes_sent, "received": step.bytes_received}
            add(step.round, "bytes", moved | {"fedavg": self.fedavg_bytes(step)})
        for row in self.evaluations:
            add(row.round, "evaluation", row.mean)
            add(row.round, "lowest_node", row.lowest)
            add(row.round, "highest_node", row.highest)
        for terms in self.errors:
            if terms.round <= self.start.rounds:  # Closing would add ten powers of ten.
                add(terms.round, "errors", terms.model_dump(exclude={"kind", "round"}))
        return dict(curves)

    def fedavg_bytes(self, step: Step) -> float:
        """The mean that a node would have sent under FedAvg by this step, and received."""
        if step.fedavg_bytes is not None:
            return step.fedavg_bytes
        start, trained = self.start, min(step.round, self.start.rounds)  # FedAvg has no closing.
        missed = sum(max(0, trained - left) for left in self.departures) / max(1, start.nodes)
        return fedavg_bytes(
            start.parameters + start.buffers, max(0, trained - start.round - missed)
        )

    @property
    def before_closing(self) -> Evaluation | None:
        """The last evaluation in which the nodes had models of their own."""
        trained = [row for row in self.evaluations if row.round == self.start.rounds]
        return next(reversed(trained or self.evaluations), None)

    @cached_property
    def departures(self) -> list[int]:
        """The last round of each node that left a simulation for good."""
        return [fault.round for fault in self.faults if fault.what == "stopped"]

    @property
    def traffic(self) -> tuple[float, float]:
        """The nodes' mean bytes sent and received. The verdict's go beyond the last round."""
        last, verdict = self.steps[-1], self.summary and self.summary.verdict
        if verdict and self.outcome == "finished" and not self.faults:  # else it counts fewer
            return verdict.mean_bytes or (verdict.bytes_sent, verdict.bytes_received)
        return last.bytes_sent, last.bytes_received

    def along(self, axis: Axis, rounds: ArrayLike) -> NDArray[np.float64]:
        """These rounds as positions on an axis: themselves, or a node's mean bytes by then."""
        if axis == "round":
            return np.asarray(rounds, np.float64)
        known = [self.start.round, *(step.round for step in self.steps)]
        counts = [0, *(getattr(step, axis) for step in self.steps)]
        return np.asarray(np.interp(np.asarray(rounds, np.float64), known, counts))


def _read_rows(file: Path) -> tuple[Start, list[Row]]:
    """The first row, and the others."""
    *lines, last = read_text(file).split("\n")
    with suppress(ValueError):  # A run that was killed may have written half of its last line.
        json.loads(last)
        lines.append(last)
    rows = [
        _parse(ROW, text, f"line {n} of {file}") for n, text in enumerate(lines, 1) if text.strip()
    ]
    if not rows or not isinstance(rows[0], Start):
        raise ConfigError(f"{file} does not begin with the start of a run.")
    return rows[0], rows[1:]


def _latest_run(start: Start, rows: list[Row]) -> tuple[Start, list[Row]]:
    """The first start of the last run in a device's file, and that run's other rows.

    A device adds a start for each new run and for each restart. A restart becomes a fault here,
    and the bytes after it, which the device counted from 0, continue the earlier totals.
    """
    joined: list[Row] = []
    before = last = 0.0, 0.0
    for row in rows:
        if not isinstance(row, Start):
            if isinstance(row, Step):
                last = before[0] + row.bytes_sent, before[1] + row.bytes_received
                row.bytes_sent, row.bytes_received = last
            joined.append(row)
        elif row.run != start.run:
            start, joined, before, last = row, [], (0.0, 0.0), (0.0, 0.0)
        else:
            before, node = last, str(row.settings.get("node"))
            if joined and isinstance(end := joined[-1], End) and end.outcome != "finished":
                joined.append(Fault(round=end.round, node=node, what=end.outcome))
            joined.append(Fault(round=row.round, node=node, what="restarted"))
            joined.append(Schedule.of(row.round, row.rounds, row.settings))
    return start, joined


def read_json(kind: type[Stored], file: Path) -> Stored | None:
    """The file's content, or None if there is no such file."""
    return _parse(TypeAdapter(kind), read_text(file), str(file)) if file.exists() else None


def _parse(adapter: TypeAdapter[Stored], text: str, where: str) -> Stored:
    """Validates JSON. The error names `where`, and tells a newer format from damage."""
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["loc"][-1:] != ("format",))
    if problem["loc"][-1:] == ("format",):
        raise ConfigError(
            f"{where} has format {problem['input']!r:.20}, which this version cannot read. "
            "Upgrade beer-flwr."
        )
    key = ".".join(map(str, problem["loc"]))
    raise ConfigError(f"{where} is damaged: {f'{key}: ' if key else ''}{problem['msg']:.200}.")
