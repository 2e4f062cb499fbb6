"""The thread that keeps the fleet going while the training thread is busy with a late gradient."""

import threading
import time
from collections.abc import Callable

from beer_flwr.net.client.forks import no_fork
from beer_flwr.protocol.node.node import Node

_LOOK_SECONDS = 0.1


class Watchdog:
    """Calls the node's `watch` at its deadlines. Its thread starts once the fleet has a pace.

    Call its methods with `lock` held.
    """

    def __init__(
        self, lock: threading.Lock, flush: Callable[[], None], fail: Callable[[Exception], None]
    ) -> None:
        self._due = threading.Condition(lock)
        self._flush, self._fail = flush, fail
        self._started = self._stopped = False

    def wake(self, node: Node) -> None:
        """Call this after each change to the node, since its deadline may have moved."""
        if not self._started and node.pace.typical:
            self._started = True
            threading.Thread(
                target=self._run, args=[node], name="beer-watchdog", daemon=True
            ).start()
        if node.deadline() <= time.monotonic():
            self._due.notify()

    def stop(self) -> None:
        self._stopped = True
        self._due.notify()

    def _run(self, node: Node) -> None:
        with self._due:
            while not self._stopped:
                try:
                    with no_fork():
                        node.watch(now := time.monotonic())
                except Exception as error:
                    self._fail(error)
                    return
                self._flush()
                left = node.deadline() - now
                self._due.wait(min(left, _LOOK_SECONDS) if left > 0 else _LOOK_SECONDS)
