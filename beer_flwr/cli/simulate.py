"""`beer simulate`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from beer_flwr.cli.common import FleetFile, Overrides


def simulate(
    fleet_file: FleetFile = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/."),
    ] = None,
) -> None:
    """Train a whole fleet on this machine."""
    from beer_flwr.cli.display import LiveProgress, show_fleet, show_result
    from beer_flwr.fleet.config import load_fleet
    from beer_flwr.report.run_folder import RunFolder
    from beer_flwr.simulate.relay_engine import run_with_relays

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    fleet = load_fleet(fleet_file, overrides or [])
    folder = RunFolder.create(out)
    show_fleet(fleet)
    try:
        with LiveProgress() as progress:
            summary = run_with_relays(fleet, folder, progress)
    finally:
        folder.discard_if_empty()
    show_result(summary, folder)
