"""Making a node's log visible in a script, so that it never waits without saying why."""

import logging
import sys

from beer_flwr.text import LOG_FORMAT

_log = logging.getLogger("beer_flwr")


class _Fallback(logging.Handler):
    """Writes to standard error for as long as the script has no handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if _log.handlers == [self] and not logging.root.handlers:
            sys.stderr.write(self.format(record) + "\n")


_fallback = _Fallback()
_fallback.setFormatter(LOG_FORMAT)


def show_log() -> None:
    """Shows the "beer_flwr" logger from INFO up, unless the script has set its level."""
    if _log.level == logging.NOTSET and _log.getEffectiveLevel() > logging.INFO:
        _log.setLevel(logging.INFO)
    _log.addHandler(_fallback)  # a second call adds nothing
