"""The relay engine's child processes: starting them, calling them, and leaving none behind."""

import io
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, cast

from beer_flwr.errors import BeerError
from beer_flwr.simulate.relay.worker import Message, kill_descendants, read_messages

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_DRAIN_SECONDS = 5

Show = Callable[[str, str], None]


class Worker:
    """One process of worker.py. Its events go to `events`, and the lines it prints to `show`."""

    def __init__(
        self, factory: str, threads: int, events: SimpleQueue[Message], show: Show
    ) -> None:
        settings = dict.fromkeys(_THREAD_SETTINGS, str(threads))
        self.names: list[str] = []
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "beer_flwr.simulate.relay.worker", factory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**settings, "PYTHONUNBUFFERED": "1", **os.environ},
            start_new_session=True,  # Ctrl-C is for the parent, which then ends them all.
        )
        self._calls = cast(IO[bytes], self.process.stdin)
        self.reader = threading.Thread(target=self._read_events, args=[events], daemon=True)
        self.printer = threading.Thread(target=self._read_prints, args=[show], daemon=True)
        self.reader.start()
        self.printer.start()

    @property
    def label(self) -> str:
        first, *others = self.names or ["a worker"]
        return f"{first} and {len(others)} more" if others else first

    def host(self, name: str, *arguments: object) -> None:
        """Has the factory make a relay or a node."""
        self.names.append(name)
        self.send(name, *arguments)

    def send(self, *message: object) -> None:
        with suppress(BrokenPipeError):  # An event will say what became of it.
            pickle.dump(message, self._calls)
            self._calls.flush()

    def close(self) -> None:
        """Tells the process to send the events that it still holds, and to exit."""
        with suppress(OSError):
            self._calls.close()

    def _read_events(self, events: SimpleQueue[Message]) -> None:
        for event in read_messages(cast(IO[bytes], self.process.stdout)):
            events.put(event)
        status = self.process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = " Did the machine run out of memory?" if status == -9 else ""
        events.put(("error", BeerError(f"the process of {self.label} {how}.{hint}")))

    def _read_prints(self, show: Show) -> None:
        with io.TextIOWrapper(cast(Any, self.process.stderr), errors="replace") as lines:
            for line in lines:
                show(self.label, line.rstrip("\n"))


class Workers:
    """All workers of a run."""

    def __init__(self, threads_each: int, show: Show) -> None:
        self.nodes: dict[str, Worker] = {}  # the worker of each node, in the fleet's order
        self._threads, self._show = threads_each, show
        self._workers: list[Worker] = []
        self._events: SimpleQueue[Message] = SimpleQueue()

    def close(self) -> None:
        """Kills them, with all that they have started."""
        for worker in self._workers:
            if worker.process.poll() is None:
                kill_descendants(worker.process.pid)
                worker.process.kill()
        for worker in self._workers:
            worker.process.wait()
            worker.close()
            worker.printer.join(0.2)

    def start(self, factory: str) -> Worker:
        self._workers.append(Worker(factory, self._threads, self._events, self._show))
        return self._workers[-1]

    def call(self, method: str, *arguments: object) -> dict[str, Any]:
        """Calls a method of every HostedNode, and returns the results by the nodes' names."""
        self.send(method, *arguments)
        return self.results()

    def send(self, method: str, *arguments: object) -> None:
        """Begins a `call`, whose `results` are collected later."""
        for name, worker in self.nodes.items():
            worker.send(name, method, *arguments)

    def results(self, listen: Callable[[Message], None] = lambda _: None) -> dict[str, Any]:
        """Waits for every node's result. `listen` gets the other events meanwhile."""
        results: dict[str, Any] = {}
        while len(results) < len(self.nodes):
            if (event := self.next_event())[0] == "result":
                results[event[1]] = event[2]
            else:
                listen(event)
        return {name: results[name] for name in self.nodes}

    def next_event(self) -> Message:
        """Waits for an event, and raises it if it is a worker's failure."""
        if (event := self._events.get())[0] == "error":
            raise event[1]
        return event

    def drain(self) -> list[Message]:
        """After a failure: ends the nodes' workers, and returns the events that they still held."""
        for worker in self.nodes.values():
            worker.close()
        for worker in set(self.nodes.values()):
            worker.reader.join(_DRAIN_SECONDS)
        return [self._events.get() for _ in range(self._events.qsize())]
