"""`beer simulate`."""

import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from beer_flwr.cli.common import FleetPath, Overrides, note_unread_fleet_file
from beer_flwr.errors import ConfigError


class Engine(StrEnum):
    RELAY = "relay"
    VECTOR = "vector"
    GRID = "grid"


def simulate(
    fleet_file: FleetPath = None,
    overrides: Overrides = None,
    engine: Annotated[
        Engine | None,
        typer.Option(
            case_sensitive=False,
            help="relay: real processes and gRPC. vector: arrays in one process. "
            "grid: a Flower app's ServerApp in one process. Default: grid for a Flower app, vector "
            "for a baseline, and otherwise relay.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/."),
    ] = None,
    restart: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME@ROUND", help="Restart a node after a round, as in node-3@100."),
    ] = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME@ROUND", help="Stop a node for good after a round."),
    ] = None,
    slow: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:FACTOR", help="Slow a node's computing down, as in node-3:8."),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many processes host the nodes. Default: auto."),
    ] = None,
) -> None:
    """Train a whole fleet on this machine.

    Without FLEET.toml, every key has its default.
    """
    from beer_flwr.cli.display import SimulationProgress, reporting, show_summary
    from beer_flwr.fleet.config import load_fleet
    from beer_flwr.report.run_folder import RunFolder
    from beer_flwr.simulate.engines import choose_engine, run_engine
    from beer_flwr.simulate.flower_app import why_off_the_grid
    from beer_flwr.simulate.relay.faults import parse_faults, parse_slow

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note_unread_fleet_file(fleet_file)
    fleet = load_fleet(fleet_file, overrides or [])
    needs_nodes = restart or stop or slow or processes
    chosen = choose_engine(fleet, engine or (Engine.RELAY if needs_nodes else None))
    if not (engine or needs_nodes) and (why := why_off_the_grid(fleet)):
        print(f"note: the app's ServerApp does not run the rounds, since {why}.", file=sys.stderr)
    options = {}
    if chosen == Engine.RELAY:
        fleet.training.require_real_nodes()
        options = {
            "faults": parse_faults(fleet, restart or [], stop or []),
            "slow": parse_slow(fleet, slow or []),
            "processes": processes,
        }
    elif needs_nodes:
        raise ConfigError(
            "--restart, --stop, --slow and --processes need the relay engine's nodes."
        )
    folder = RunFolder.create(out)
    with reporting(folder), SimulationProgress(fleet.automatic) as progress:
        summary = run_engine(chosen, fleet, folder, progress, **options)
    show_summary(summary, folder)
