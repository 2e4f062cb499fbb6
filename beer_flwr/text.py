"""Numbers and names in words, the same in logs, tables and reports."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rich.filesize import decimal


class _PlainFormatter(logging.Formatter):
    """Escapes control characters, since a line may quote a task or another machine."""

    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


LOG_FORMAT = _PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%F %T")

Track = Callable[[Sequence[Any], str], Iterable[Any]]
"""Goes through items, and may show a progress bar with the name of the stage."""


def untracked(items: Sequence[Any], stage: str) -> Iterable[Any]:
    return items


def size(count: float) -> str:
    """A number of bytes with its unit, as in "1.5 MB"."""
    return decimal(round(count))


def some(names: Iterable[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if listed[most:] else ""
    return ", ".join(listed[:most]) + more


def counted(number: int, noun: str) -> str:
    """The number with its noun, as in "1 node" and "2,000 nodes"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def are(number: int) -> str:
    return "is" if number == 1 else "are"


def plain(text: str) -> str:
    """The text with its control characters escaped, except for line ends and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def assignments(settings: Mapping[str, object]) -> str:
    """Settings as a fleet file spells them, as in "lr = 0.1, local-steps = 2"."""
    return ", ".join(
        f"{key.replace('_', '-')} = {f'{value:.4g}' if isinstance(value, float) else value}"
        for key, value in settings.items()
    )
