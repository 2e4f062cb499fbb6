"""The relay engine's child processes: starting them, hearing them, and leaving none behind."""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from beer_flwr.errors import BeerError, DivergedError

Event = dict[str, Any]

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_DRAIN_SECONDS = 5


class Worker:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.names: list[str] = []

    @property
    def label(self) -> str:
        first, *others = self.names or ["a worker"]
        return f"{first} and {len(others)} more" if others else first

    def host(self, name: str, **fields: object) -> None:
        self.names.append(name)
        self.order("host", name=name, **fields)

    def order(self, order: str, **fields: object) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `next_event` will say what became of it
            print(json.dumps({"order": order, **fields}), file=self.process.stdin, flush=True)

    def memory(self) -> int:
        with suppress(psutil.Error):
            return int(psutil.Process(self.process.pid).memory_info().rss)
        return 0


class Workers:
    """A context manager. `show` gets each line that a worker prints, with the worker's label."""

    def __init__(self, threads_each: int, show: Callable[[str, str], None]) -> None:
        self._environment = dict.fromkeys(_THREAD_SETTINGS, str(threads_each))
        self._environment |= {"PYTHONUNBUFFERED": "1", **os.environ}
        self._show = show
        self._processes: list[subprocess.Popen[str]] = []
        self._printers: list[threading.Thread] = []
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        doomed = []
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                worker = psutil.Process(process.pid)
                doomed += [worker, *worker.children(recursive=True)]
        for each in doomed:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        for process in self._processes:
            process.wait()
            with suppress(OSError):
                assert process.stdin
                process.stdin.close()
        for printer in self._printers:
            printer.join(0.2)

    def start(self, arguments: Sequence[str | Path]) -> Worker:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "beer_flwr.simulate.worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self._environment,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the parent, which then ends them all
        )
        self._processes.append(process)
        worker = Worker(process)
        self._printers.append(threading.Thread(target=self._print, args=[worker], daemon=True))
        self._printers[-1].start()
        threading.Thread(target=self._hear, args=[worker], daemon=True).start()
        return worker

    def next_event(self) -> Event:
        """Raises the first failure of any worker."""
        event = self._events.get()
        if event["event"] == "error":
            error = (DivergedError if event.get("diverged") else BeerError)(event["message"])
            error.exit_code = event["exit_code"]
            raise error
        return event

    def drain(self, workers: Sequence[Worker]) -> Iterator[Event]:
        """After a failure: the events that these workers still hold."""
        for worker in workers:
            worker.order("flush")
        with suppress(queue.Empty):
            for _ in workers:
                while (event := self._events.get(timeout=_DRAIN_SECONDS))["event"] != "flushed":
                    yield event

    def _hear(self, worker: Worker) -> None:
        process = worker.process
        assert process.stdout
        with process.stdout, suppress(json.JSONDecodeError):  # it may die in mid-line
            for line in process.stdout:
                self._events.put(json.loads(line))
        status = process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = " Did the machine run out of memory?" if status == -9 else ""
        message = f"the process of {worker.label} {how}.{hint}"
        self._events.put({"event": "error", "message": message, "exit_code": 1})

    def _print(self, worker: Worker) -> None:
        process = worker.process
        assert process.stderr
        with process.stderr:
            for line in process.stderr:
                self._show(worker.label, line.rstrip("\n"))
