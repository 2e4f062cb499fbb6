"""The `beer` command. Each command imports what it needs when it runs, so `--help` is quick."""

import sys
from typing import Annotated

import typer

from beer_flwr.cli import admin, compare, conformance, deploy, report, simulate
from beer_flwr.errors import BeerError
from beer_flwr.text import plain

typer.core.HAS_RICH = False  # or typer 0.20 escapes the brackets in plain help, as in `\[required]`

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    simulate.simulate,
    report.report,
    compare.compare,
    deploy.request,
    deploy.init,
    deploy.relay,
    deploy.client,
    admin.status,
    admin.pull,
    admin.apply,
    admin.stop,
    admin.promote,
    conformance.conformance,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from beer_flwr.core import kernels

        slower = "not compiled, so NumPy does their work. Install again with a C compiler"
        print(f"beer-flwr {version('beer-flwr')}")
        print(f"kernels: {'compiled' if kernels.library else slower}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_show_version,
            help="Show the version, and whether the kernels are compiled.",
        ),
    ] = False,
) -> None:
    """Compressed decentralized learning with BEER. Start with `beer simulate`."""


def main() -> None:
    try:
        app(prog_name="beer")
    except BeerError as error:
        print(plain(f"error: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
