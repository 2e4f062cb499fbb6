"""`beer report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out folder of simulate, compare or client.")
    ],
) -> None:
    """Write a folder's report.html again, however its run ended."""
    from beer_flwr.report.page import rebuild

    print(f"The report is {rebuild(folder)}")
