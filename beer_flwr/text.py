"""Numbers and names in words, the same in logs, tables and reports."""

import logging
from collections.abc import Iterable

from rich.filesize import decimal

LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T")


def size(count: float) -> str:
    """Of bytes."""
    return decimal(round(count))


def some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if listed[most:] else ""
    return ", ".join(listed[:most]) + more
