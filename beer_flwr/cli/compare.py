"""`beer compare`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from beer_flwr.cli.common import FleetPath, note_unread_fleet_file
from beer_flwr.cli.simulate import Engine
from beer_flwr.errors import ConfigError


def _repeated(flag: str, values: str, text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(flag, metavar=f"[ALG:]KEY={values}", help=text)
    return option


def compare(
    fleet_file: FleetPath = None,
    algorithms: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="Or 'all'. Default: the fleet file's algorithm, and a Flower app's own strategy.",
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        _repeated("--set", "VALUE", "Override a key, as in training.lr=0.1 or dsgd:training.lr=1."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        _repeated("--vary", "A,B,...", "A line for each value, as in fleet.topology=ring,star."),
    ] = None,
    tune: Annotated[
        list[str] | None,
        _repeated("--tune", "A,B,...", "Keep each line's best value, as in training.lr=0.1,0.3,1."),
    ] = None,
    best: Annotated[
        str | None,
        typer.Option(
            metavar="min|max:METRIC",
            help="What --tune seeks. Default: the highest accuracy, else the lowest loss.",
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, metavar="N", help="Repeat each run with N seeds in a row.")
    ] = 1,
    engine: Annotated[
        Engine | None,
        typer.Option(
            case_sensitive=False,
            help="vector, or grid. Default: grid for a Flower app, and otherwise vector.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the results go. Default: a new folder in runs/."),
    ] = None,
) -> None:
    """Compare algorithms or settings on one task.

    Without FLEET.toml, every key has its default.
    """
    from beer_flwr.cli.display import LiveProgress, show_study
    from beer_flwr.report.run_folder import RunFolder
    from beer_flwr.simulate.compare import Goal, run_study
    from beer_flwr.simulate.study import Study

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note_unread_fleet_file(fleet_file)
    if engine is Engine.RELAY:
        raise ConfigError("a comparison runs in one process. Use --engine vector, or leave it out.")
    goal = Goal.parse(best) if best else None
    study = Study(
        fleet_file,
        algorithms,
        overrides=overrides or [],
        vary=vary or [],
        tune=tune or [],
        repeats=seeds,
        engine=engine,
    )
    with RunFolder.create(out) as folder, LiveProgress() as progress:
        result = run_study(study, folder, progress, goal=goal)
    show_study(result, folder)
