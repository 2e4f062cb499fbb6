"""The admin's commands: `status`, `pull`, `apply`, `stop` and `promote`."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from beer_flwr.cli.common import Insecure, start_logging

if TYPE_CHECKING:
    from beer_flwr.net.admin.admin import Admin
    from beer_flwr.net.admin.steering import Steering

AdminPath = Annotated[Path, typer.Argument(metavar="ADMIN_BUNDLE")]


def status(
    admin: AdminPath,
    as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")
    ] = False,
    insecure: Insecure = False,
) -> None:
    """Show each node's progress, and who holds the fleet up."""
    from beer_flwr.cli.status import show_status

    asyncio.run(show_status(_connect(admin, insecure), as_json=as_json, watch=watch))


def pull(
    admin: AdminPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this node. May be repeated.")
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="The model that did best on held-out data.")
    ] = False,
    base: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The starting model, if it was too large to leave."),
    ] = None,
    insecure: Insecure = False,
) -> None:
    """Fetch the fleet's model, in mid-run or after the end."""
    from beer_flwr.net.admin.pull import pull_models
    from beer_flwr.report.run_folder import RunFolder

    start_logging()
    connection = _connect(admin, insecure)
    with RunFolder.create(out) as folder:
        asyncio.run(pull_models(connection, folder, node or [], print, best=best, base=base))


def apply(
    admin: AdminPath,
    replace_run: Annotated[
        bool, typer.Option("--replace-run", help="Stop a run that is under way, for a new one.")
    ] = False,
    replace_plan: Annotated[
        bool,
        typer.Option("--replace-plan", help="Undo what another copy of this bundle has changed."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
    insecure: Insecure = False,
) -> None:
    """Give the running fleet what `beer init` changed.

    That may be its devices, relays, graph, rounds, lr or schedule, or a new run.
    """
    steering = _steering(admin, insecure)
    asyncio.run(steering.apply(replace_run=replace_run, replace_plan=replace_plan, dry_run=dry_run))


def stop(admin: AdminPath, insecure: Insecure = False) -> None:
    """End the run now, with one model on every device."""
    asyncio.run(_steering(admin, insecure).stop())


def promote(admin: AdminPath, relay: str, insecure: Insecure = False) -> None:
    """Make another relay the coordinator.

    RELAY is its name, such as relay-1.
    """
    asyncio.run(_steering(admin, insecure).promote(relay))


def _steering(path: Path, insecure: bool) -> "Steering":
    from beer_flwr.net.admin.steering import Steering

    return Steering(_connect(path, insecure), lambda line: print(line, flush=True))


def _connect(path: Path, insecure: bool) -> "Admin":
    from beer_flwr.fleet.bundle import Bundle
    from beer_flwr.net.admin.admin import Admin

    return Admin(Bundle.load(path, "admin"), insecure=insecure)
