"""Progress bars in the log, so that a device with a large model is not silent for minutes."""

import logging

from beer_flwr.text import size

log = logging.getLogger(__name__)

_LONG_BYTES = 16 << 20  # They take seconds on a home's link.
_STEPS = 10


def log_bar(doing: str, before: int, after: int, total: int) -> None:
    """Logs a bar when the work begins, and after each tenth of it."""
    steps = _STEPS * after // total
    if steps > _STEPS * before // total or before == 0 < after:
        log.info("[%s] %s", ("#" * steps).ljust(_STEPS), doing)


def log_transfer(doing: str, before: int, after: int, total: int) -> None:
    """Logs a progress bar for a transfer, if it has many bytes."""
    if total >= _LONG_BYTES:
        log_bar(f"{doing}, {size(total)}", before, after, total)
