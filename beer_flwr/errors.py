"""Errors that a user can act on. Each message names the cause and, where there is one, the fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class BeerError(Exception):
    """The command line prints these without a traceback."""

    exit_code = 1


class ConfigError(BeerError):
    """A fleet file, bundle or option is wrong. Trying again will not help."""

    exit_code = 2


class MissingExtraError(ConfigError, ModuleNotFoundError):
    """An optional library is not installed."""


class TaskError(BeerError):
    """The user's task raised an exception or returned something unusable."""


class DivergedError(BeerError):
    """Training produced a non-finite or exploding value."""


class BadDataError(DivergedError):
    """One node's batches keep giving a loss or gradient that is not finite."""


class PayloadError(BeerError):
    """Received bytes are not a valid encoding. The sender is at fault."""

    index: int = 0  # among several payloads, the position of the invalid one


@contextmanager
def payload_number(index: int) -> Iterator[None]:
    """Marks a PayloadError from the block as that of the payload with this index."""
    try:
        yield
    except PayloadError as error:
        error.index = index
        raise


class StorageError(BeerError):
    """A file could not be written or read back."""


class UnreachableError(BeerError):
    """A relay or a node did not answer."""


class RefusedError(BeerError):
    """A relay turned this process away."""

    exit_code = 3


class RunOverError(BeerError):
    """The run ended, or gave way to another, before this node finished it."""

    exit_code = 4


class Terminated(SystemExit):
    """SIGTERM arrived. It unwinds the stack, so that a node checkpoints and says goodbye."""

    def __init__(self) -> None:
        super().__init__(143)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them all."""
    choices = list(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
