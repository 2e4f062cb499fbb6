"""A child process of the relay engine, which hosts one relay or some nodes.

    python -m beer_flwr.simulate.relay.worker MODULE:FACTORY

The parent sends pickled messages on standard input, each with the name of a relay or node. The
first for a name has the arguments of the factory, which makes the object. Each later one calls a
method of that object. Results, errors and other events go back on standard output.
"""

import gc
import logging
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import IO, Any, NoReturn

import psutil

from beer_flwr.errors import BeerError, DivergedError
from beer_flwr.net.ports import allow_many_connections

_FLUSH_SECONDS = 0.1

Message = tuple[Any, ...]


def read_messages(pipe: IO[bytes]) -> Iterator[Message]:
    """The messages in a pipe, until its writer has gone, which may be in mid-message."""
    with pipe, suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


def kill_descendants(pid: int) -> None:
    """Kills all that a process has started, such as a task's data loaders."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


class ParentPipes:
    """The worker's end of the two pipes."""

    def __init__(self) -> None:
        # The pipes become ours alone: a task's prints go with its errors, and it reads nothing.
        self.calls, self._events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        threading.Thread(target=self._keep_flushing, daemon=True).start()

    def tell(self, *event: object, urgent: bool = True) -> None:
        """Sends an event. Those that are not urgent go in batches, to wake the parent less."""
        self._events.write(pickle.dumps(event))
        if urgent:
            self.flush()

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            self._events.flush()

    def _keep_flushing(self) -> NoReturn:
        while True:
            time.sleep(_FLUSH_SECONDS)
            self.flush()


def _serve(
    parent: ParentPipes, factory: Callable[..., object], inbox: SimpleQueue[Message]
) -> None:
    """Makes one relay or node, and answers its calls until one fails."""
    try:
        hosted = factory(parent, *inbox.get())
        while True:
            name, method, *arguments = inbox.get()
            parent.tell("result", name, getattr(hosted, method)(*arguments))
    except BeerError as error:
        # A subclass may be the task's own, which the parent could not unpickle.
        portable = (DivergedError if isinstance(error, DivergedError) else BeerError)(str(error))
        portable.exit_code = error.exit_code
        parent.tell("error", portable)
    except BaseException:
        parent.tell("error", BeerError(traceback.format_exc()))


def _dispatch(
    parent: ParentPipes, first: SimpleQueue[Message], serve: Callable[[SimpleQueue[Message]], None]
) -> NoReturn:
    """Gives each name a thread and passes its messages on. It ends the process with the pipe."""
    inboxes: dict[str, SimpleQueue[Message]] = {}
    for message in read_messages(parent.calls):
        if inboxes and message[0] not in inboxes:
            inboxes[message[0]] = SimpleQueue()
            threading.Thread(target=serve, args=[inboxes[message[0]]], daemon=True).start()
        inboxes.setdefault(message[0], first).put(message)
    parent.flush()
    kill_descendants(os.getpid())
    os._exit(1)


def main(factory: str) -> None:
    parent = ParentPipes()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("beer_flwr").setLevel(logging.ERROR)  # The parent reports what goes wrong.
    allow_many_connections()
    gc.disable()  # Imports make many objects and no garbage.
    serve = partial(_serve, parent, resolve_name(factory))
    gc.freeze()
    gc.enable()
    first: SimpleQueue[Message] = SimpleQueue()
    threading.Thread(target=_dispatch, args=[parent, first, serve]).start()
    serve(first)  # The first node gets the main thread, as it would on a device.
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
