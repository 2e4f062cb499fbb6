"""SIGTERM as an exception on the main thread, but never in the middle of a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from beer_flwr.errors import Terminated


class Termination:
    """Raises Terminated for a SIGTERM: at once, or at the end of a `deferred` block."""

    is_ignored = _is_deferred = _is_pending = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Handles SIGTERM within the block, unless the program has a handler of its own."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if ours := on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_signal)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        self._raise_if_due()

    def _on_signal(self, *_: object) -> None:
        # The signal may have gone to the whole process group. A child that ends is then no
        # failure, and the error that a DataLoader raises for it would cut the checkpoint short.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, lambda *_: None)
        self._is_pending = True
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._is_pending and not (self._is_deferred or self.is_ignored):
            raise Terminated
