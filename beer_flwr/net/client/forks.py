"""Makes a fork wait for a node's background work. A DataLoader forks its workers at any time.

OpenBLAS stops its threads for a fork, which hangs if another thread is in a matrix product.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition(threading.Lock())
_busy: set[int] = set()


@contextmanager
def no_fork() -> Iterator[None]:
    """Makes other threads' forks wait for the block's end. Many threads may be in one at once."""
    with _changed:
        _busy.add(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _busy.remove(threading.get_ident())
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: _busy <= {threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_changed.release, after_in_child=_changed.release
    )
