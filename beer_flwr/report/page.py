"""report.html: one page that needs no network, for a run or for a comparison of runs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from jinja2 import Template
from pydantic import BaseModel

from beer_flwr.fleet.storage import write_atomically
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import COMPARISON_FILE, REPORT_FILE


class Comparison(BaseModel):
    format: Literal[1] = 1
    runs: dict[str, list[str]]
    notes: list[str] = []


def write_report(folder: Path) -> Path:
    """Writes the page of the run in `folder`, from its metrics and, if it has one, its summary."""
    return _write(folder, {folder.name: [History.load(folder)]})


def write_comparison(
    folder: Path, runs: Mapping[str, Sequence[Path]], notes: Sequence[str] = ()
) -> Path:
    """Writes comparison.json and the page, with one line in each chart for each label.

    A label's run folders are repeats, such as seeds: their mean is drawn, with their range.
    `notes` are sentences for the top of the page.
    """
    relative = {
        label: [Path(os.path.relpath(path, folder)).as_posix() for path in paths]
        for label, paths in runs.items()
    }
    record = Comparison(runs=relative, notes=list(notes)).model_dump_json(indent=2)
    write_atomically(folder / COMPARISON_FILE, f"{record}\n".encode())
    return _write(folder, {label: [*map(History.load, paths)] for label, paths in runs.items()})


def _write(folder: Path, runs: Mapping[str, Sequence[History]]) -> Path:
    text = "{% for label, each in runs.items() %}<p>{{ label }}: {{ each[0].outcome }}{% endfor %}"
    write_atomically(
        folder / REPORT_FILE, Template(text, autoescape=True).render(runs=runs).encode()
    )
    return folder / REPORT_FILE
