"""Numbers and names in words, the same in logs, tables and reports."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rich.filesize import decimal


class _PlainFormatter(logging.Formatter):
    """A line may hold words of a task, or of another machine."""

    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


LOG_FORMAT = _PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%F %T")

Track = Callable[[Sequence[Any], str], Iterable[Any]]
"""Goes through items, and may show a progress bar with the name of the stage."""


def untracked(items: Sequence[Any], stage: str) -> Iterable[Any]:
    return items


def size(count: float) -> str:
    """Of bytes."""
    return decimal(round(count))


def some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if listed[most:] else ""
    return ", ".join(listed[:most]) + more


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def are(number: int) -> str:
    return "is" if number == 1 else "are"


def plain(text: str) -> str:
    """With control characters spelled out, so that a terminal obeys none. Lines and tabs stay."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def assignments(settings: Mapping[str, object]) -> str:
    """By the keys of a fleet file."""
    return ", ".join(
        f"{key.replace('_', '-')} = {f'{value:.4g}' if isinstance(value, float) else value}"
        for key, value in settings.items()
    )
