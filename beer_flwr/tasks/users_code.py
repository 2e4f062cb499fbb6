"""Showing the user their own exceptions."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from beer_flwr.errors import BeerError, TaskError, Terminated

_PLUMBING = (
    str(Path(__file__).parent.parent),
    "<frozen importlib",
    contextmanager.__code__.co_filename,
)


@contextmanager
def users_code(node: str) -> Iterator[None]:
    """Turns an exception into a TaskError with the node's name and the user's frames alone."""
    try:
        yield
    except (BeerError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        own = [frame for frame in trace.stack if not frame.filename.startswith(_PLUMBING)]
        trace.stack = traceback.StackSummary.from_list(own)
        raise TaskError(
            f"the task failed on {node}:\n{''.join(trace.format()).rstrip()}"
        ) from error
