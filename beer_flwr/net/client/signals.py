"""SIGTERM as an exception on the main thread, but never in the middle of a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from beer_flwr.errors import Terminated


class Termination:
    def __init__(self) -> None:
        self._deferring = self._pending = self._ignoring = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Unless the program has a handler of its own."""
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
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        self._raise_if_due()

    def ignore(self) -> None:
        self._ignoring = True

    def _on_signal(self, *_: object) -> None:
        # The signal may have gone to the whole process group. A child that ends is then no
        # failure, and the error that a DataLoader raises for it would cut the checkpoint short.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, lambda *_: None)
        self._pending = True
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._pending and not (self._deferring or self._ignoring):
            raise Terminated
