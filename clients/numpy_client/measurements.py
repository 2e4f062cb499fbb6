"""Reading a node's measurements."""

import csv
import math
from pathlib import Path

import numpy as np

from beer_flwr.errors import ConfigError


def read_table(path: Path) -> np.ndarray:
    """The numbers of a CSV file. A title, a header, empty rows and comments are passed over."""
    rows = _rows(path)
    header = None
    while rows and len(rows[0][1]) == 1 and _is_name(rows[0][1][0]):  # a title
        del rows[0]
    if rows and all(map(_is_name, rows[0][1])):
        header, *rows = rows
    if not rows:
        raise ConfigError(f"{path} has no rows of numbers.")
    first, names = header or rows[0]
    if header and "" in names:
        raise ConfigError(f"{path}, line {first}: a column has no name. Name it, or remove it.")
    if header and "target" in [name.lower() for name in names[:-1]]:
        raise ConfigError(f"{path}, line {first}: the target must be the last column. Move it.")
    table = []
    for line, cells in rows:
        if len(cells) != len(names):
            raise ConfigError(
                f"{path}, line {line}: it has {len(cells)} cells, and line {first} has "
                f"{len(names)}. Each needs the features and then the target."
            )
        table.append([_number(cell) for cell in cells])
        if None in table[-1]:
            raise ConfigError(
                f"{path}, line {line}: {cells[table[-1].index(None)]!r} is not a number such as "
                "-1234.5. Correct it, or remove the row."
            )
    if len(names) < 2:
        raise ConfigError(f"{path} has one column. It needs the features and then the target.")
    return np.array(table)


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each with its line's number."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    # A comment has a space after its mark, which a spreadsheet's #N/A or #DIV/0! has not.
    lines = ["" if line.startswith("# ") else line for line in lines]
    last = next((line for line in reversed(lines) if line.strip()), "")
    delimiter = next((each for each in ";\t" if each in last.strip()), ",")
    reader, rows = csv.reader(lines, delimiter=delimiter, strict=True), []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        line = rows[-1][0] + 1 if rows else 1
        raise ConfigError(f"{path}, line {line}: it is not valid CSV ({error}).") from None
    return rows


def _is_name(cell: str) -> bool:
    return _number(cell) is None and not cell.startswith("#")


def _number(cell: str) -> float | None:
    try:
        return number if math.isfinite(number := float(cell)) else None
    except ValueError:
        return None
