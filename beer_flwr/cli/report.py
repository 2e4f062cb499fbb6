"""`beer report`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from beer_flwr.cli.common import track
from beer_flwr.errors import ConfigError

_track_runs = partial(track, many=20)


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    logs: Annotated[
        Path | None,
        typer.Option(
            "--tensorboard", metavar="LOGS", help="Also write its curves for TensorBoard."
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="With --tensorboard: keep writing until the run ends.")
    ] = False,
) -> None:
    """Write a folder's report.html again, however its run ended.

    DIR is the --out folder of simulate, compare or client.
    """
    if follow and not logs:
        raise ConfigError("--follow keeps TensorBoard's files up to date. Add --tensorboard LOGS.")
    if logs:
        from beer_flwr.report import tensorboard

        print(f"To see the curves: tensorboard --logdir {shlex.quote(str(logs))}")
        if follow:
            tensorboard.follow(folder, logs, partial(print, flush=True))
        else:
            tensorboard.export(folder, logs, _track_runs)
    from beer_flwr.report.page import rebuild

    print(f"The report is {rebuild(folder, _track_runs)}")
