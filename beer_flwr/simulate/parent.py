"""A worker's end of its two pipes to the relay engine: JSON lines of orders in, of events out."""

import json
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from beer_flwr.errors import BeerError, DivergedError

_BATCH_SECONDS = 0.1


class Parent:
    def __init__(self) -> None:
        # The two pipes become ours alone: a task's prints go with its errors, and it reads nothing.
        self._events = os.fdopen(os.dup(1), "w", buffering=1)
        self._orders = os.fdopen(os.dup(0))
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._lock = threading.Lock()
        self._steps: list[tuple[object, ...]] = []
        self._stepped_at = 0.0

    def tell(self, event: str, **fields: object) -> None:
        with self._lock:
            self._send_steps()
            self._send(event, time=time.time(), **fields)

    def tell_step(self, *step: object) -> None:
        """Steps go in batches: a wake-up of the parent for each would slow the fleet."""
        with self._lock:
            self._steps.append(step)
            self._stepped_at = time.time()

    def guard(self, job: Callable[[], object]) -> None:
        try:
            job()
        except BeerError as error:
            diverged = isinstance(error, DivergedError)
            self.tell("error", message=str(error), exit_code=error.exit_code, diverged=diverged)
        except BaseException:
            self.tell("error", message=traceback.format_exc(), exit_code=1)

    def listen(self, obey: Callable[[dict[str, Any]], None]) -> None:
        """On threads of its own. When the orders end, the parent has gone, and so do we."""
        threading.Thread(target=self._listen, args=[obey], daemon=True).start()
        threading.Thread(target=self._send_batches, daemon=True).start()

    def _listen(self, obey: Callable[[dict[str, Any]], None]) -> NoReturn:
        with suppress(json.JSONDecodeError, BrokenPipeError):  # it may die in mid-line
            for line in self._orders:
                obey(json.loads(line))
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        os._exit(1)

    def _send_batches(self) -> None:
        while True:
            time.sleep(_BATCH_SECONDS)
            with self._lock:
                self._send_steps()

    def _send_steps(self) -> None:
        if self._steps:
            self._send("steps", time=self._stepped_at, steps=self._steps)
            self._steps = []

    def _send(self, event: str, **fields: object) -> None:
        self._events.write(json.dumps({"event": event, **fields}) + "\n")
