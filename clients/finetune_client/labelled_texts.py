"""Reading a node's examples."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from beer_flwr.errors import ConfigError, suggestion


def read_examples(path: Path, labels: list[str]) -> list[tuple[str, int]]:
    """From a CSV file with the columns `text` and `label`. A doubtful row is an error."""
    numbers = {label.lower(): number for number, label in enumerate(labels)}
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    start, delimiter, columns = _header(path, lines)
    examples = []
    for line, cells in _rows(path, lines, start, delimiter):
        row = dict(zip(columns, cells, strict=False))
        text, label = row.get("text", ""), row.get("label", "").lower()
        fault = None
        if any(cells[len(columns) :]):
            fault = f"it has more cells than the header. Put a text with a {delimiter!r} in quotes."
        elif any(_is_row(part, delimiter, numbers) for part in text.split("\n") if "\n" in text):
            fault = "its text runs on over other rows. Close its quote."
        elif not text:
            fault = "it has no text."
        elif label not in numbers:
            fault = f"{label!r} is not in task.options.labels. {suggestion(label, labels)}"
        if fault:
            raise ConfigError(f"{path}, line {line}: {fault}")
        examples.append((text, numbers[label]))
    if not examples:
        raise ConfigError(f"{path} has no examples.")
    return examples


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of its line, which may follow a title, its delimiter and its names."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            names = [name.strip().strip('"').lower() for name in line.split(delimiter)]
            if names.count("text") == names.count("label") == 1:
                while not names[-1]:
                    names.pop()
                return number, delimiter, names
    raise ConfigError(f"{path} must begin with the line 'text,label'.")


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Those after the line `start` that are not empty, each with the line on which it begins."""
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True, skipinitialspace=True)
    line = start + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line}: it is not valid CSV ({error}). Close each quote, and write one "
            "that is part of a text twice."
        ) from None


def _is_row(part: str, delimiter: str, labels: dict[str, int]) -> bool:
    cells = [cell.strip().lower() for cell in part.split(delimiter)]
    return len(cells) > 1 and any(cell in labels for cell in cells)
