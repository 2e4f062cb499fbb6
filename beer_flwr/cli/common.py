"""Options and output that several commands share."""

import logging
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from beer_flwr.text import LOG_FORMAT

if TYPE_CHECKING:
    from rich.console import Console

Item = TypeVar("Item")
_MANY = 200

FleetPath = Annotated[
    Path | None,
    typer.Argument(metavar="[FLEET.toml]", help="Without one, every key has its default."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in training.lr=0.1."),
]
State = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where state is kept. Default: the user's state folder."),
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Plaintext, and names taken on trust. For debugging.")
]


def console(*, stderr: bool = False) -> "Console":
    """A console that shows names and messages as they are, and never reads them as markup."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def note_unread_fleet_file(named: Path | None) -> None:
    """Says that fleet.toml is not read, since a run of the defaults could pass for one's own."""
    if named is None and Path("fleet.toml").is_file():
        print("note: fleet.toml is not read unless you name it in the command.", file=sys.stderr)


def start_logging() -> None:
    """Has the package log to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(LOG_FORMAT)
    log = logging.getLogger("beer_flwr")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def track(items: Sequence[Item], stage: str, many: int = _MANY) -> Iterable[Item]:
    """Goes through the items, with a progress bar if they are many and a terminal can show it."""
    if len(items) < many or not sys.stderr.isatty():
        return items
    from rich import progress

    return progress.track(items, stage, console=console(stderr=True), transient=True)
