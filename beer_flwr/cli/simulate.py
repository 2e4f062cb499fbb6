"""`beer simulate`."""

import signal
from enum import StrEnum
from functools import partial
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
    """Train a whole fleet on this machine."""
    from beer_flwr.cli.display import LiveProgress, reporting, show_fleet, show_result
    from beer_flwr.core.step.settings import BASELINES
    from beer_flwr.fleet.config import Fleet, load_fleet
    from beer_flwr.report.run_folder import RunFolder, Summary
    from beer_flwr.simulate.flower_app import rehearse, runs_on_a_grid

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note_unread_fleet_file(fleet_file)
    fleet = load_fleet(fleet_file, overrides or [])
    needs_nodes = restart or stop or slow or processes
    if (engine or not needs_nodes) and runs_on_a_grid(fleet, engine):
        engine = Engine.GRID
    elif engine is None:
        engine = Engine.VECTOR if fleet.training.algorithm in BASELINES else Engine.RELAY
    if needs_nodes and engine is not Engine.RELAY:
        raise ConfigError(
            "--restart, --stop, --slow and --processes need the relay engine's nodes."
        )
    if engine is Engine.GRID:
        from beer_flwr.simulate.grid.engine import run_on_a_grid
    elif engine is Engine.VECTOR:
        from beer_flwr.simulate.vector.engine import run_with_vectors as run
    else:
        fleet.training.require_real_nodes()
        from beer_flwr.simulate.faults import parse_faults, parse_slow
        from beer_flwr.simulate.relay_engine import run_with_relays

        faults = parse_faults(fleet, restart or [], stop or [])
        factors = parse_slow(fleet, slow or [])
        run = partial(run_with_relays, faults=faults, slow=factors, processes=processes)

    def show_and_run(fleet: Fleet) -> Summary:
        show_fleet(fleet)
        return run(fleet, folder, progress)

    folder = RunFolder.create(out)
    with reporting(folder), LiveProgress(fleet.automatic) as progress:
        if engine is Engine.GRID:
            summary = run_on_a_grid(fleet, folder, progress)
        else:
            summary = rehearse(fleet, folder, show_and_run)
    show_result(summary, folder)
