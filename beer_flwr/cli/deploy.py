"""`beer request`, `beer init`, `beer relay` and `beer client`."""

import asyncio
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from beer_flwr.cli.common import Insecure, Overrides, State, start_logging, track
from beer_flwr.errors import ConfigError, Terminated


def request(
    name: str,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the key and the request go.")],
) -> None:
    """Make this device's own key, and a request for the admin.

    NAME is the device's name in the fleet file.
    """
    from beer_flwr.fleet.requests import write_request

    key, csr = (shlex.quote(str(path)) for path in write_request(name, out))
    print(f"Keep {key} on this device. Send {csr} to the admin, who runs:")
    print(f"  beer init FLEET.toml --out bundles --request {name}.csr")
    print(f"With the bundle that you get back, run:\n  beer client BUNDLE --key {key}")


def init(
    fleet_file: Annotated[Path, typer.Argument(metavar="FLEET.toml")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the bundles go.")],
    overrides: Overrides = None,
    new_run: Annotated[
        bool,
        typer.Option("--new-run", help="Start over, even if the task and training are the same."),
    ] = False,
    requests: Annotated[
        list[Path] | None,
        typer.Option(
            "--request",
            metavar="FILE...",
            help="The .csr files of devices that made their own keys.",
        ),
    ] = None,
    renew: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Revoke a relay's or device's key, and issue a new one."),
    ] = None,
    # An option takes one value, so the further files of `--request *.csr` arrive here.
    more_requests: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", hidden=True)
    ] = None,
) -> None:
    """Write a bundle for each device and relay.

    Run it again after changing the fleet file: it keeps the keys that it issued before.
    """
    from beer_flwr.cli.init_messages import changes, first_steps
    from beer_flwr.fleet.config import load_fleet
    from beer_flwr.fleet.provision import provision
    from beer_flwr.fleet.requests import read_requests

    if more_requests and not requests:
        raise ConfigError(
            f"`beer init` takes one fleet file. Put --request before {more_requests[0]}."
        )
    if fleet_file.suffix.lower() == ".csr":
        raise ConfigError(
            f"{fleet_file} is a request. Name the fleet file first, and the requests after "
            "--request: beer init FLEET.toml --out DIR --request FILE..."
        )
    fleet = load_fleet(fleet_file, overrides or [])
    keys = read_requests(
        track([*(requests or []), *(more_requests or [])], "requests"), fleet.names
    )
    result = provision(fleet, out, new_run=new_run, requests=keys, renew=renew or [], track=track)
    lines = (first_steps if result.first else changes)(result, out, keys)
    print(*filter(None, lines), sep="\n")


def relay(
    bundle: Path,
    listen: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="HOST:PORT. Default: the fleet file's port."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve /metrics for Prometheus, over plain HTTP."),
    ] = None,
    state: State = None,
    insecure: Insecure = False,
) -> None:
    """Forward the nodes' messages, and store the log. One relay also coordinates.

    BUNDLE is the folder relays/NAME that `beer init` wrote.
    """
    from beer_flwr.fleet.bundle import Bundle
    from beer_flwr.fleet.schema import check_address
    from beer_flwr.net.handshakes import log_failed_handshakes
    from beer_flwr.net.ports import allow_many_connections
    from beer_flwr.net.relay.server import RelayServer

    allow_many_connections()
    log_failed_handshakes()
    start_logging()
    loaded = Bundle.load(bundle, "relay")
    address = check_address(listen) if listen else None
    server = RelayServer(loaded, state or loaded.default_state(), insecure=insecure)

    async def serve() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stop.set))
        if metrics is not None:
            from beer_flwr.net.relay.monitoring import MetricsServer

            await MetricsServer(server.relay).start(check_address(metrics))
        await server.run(address, stop)

    asyncio.run(serve())


def client(
    bundle: Path,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The key that `beer request` wrote.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="task.options.KEY=VALUE", help="An option for this device."),
    ] = None,
    state: State = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the model. Default: the state folder.")
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="After the end, serve `beer pull` and join the next run.")
    ] = False,
    insecure: Insecure = False,
) -> None:
    """Train on this device, as one node of the fleet.

    BUNDLE is the folder nodes/NAME that `beer init` wrote.
    """
    from beer_flwr.net.client.device import run_client
    from beer_flwr.net.client.host import RunReplacedError

    start_logging()
    folder = Path.cwd()
    try:
        run_client(
            bundle,
            key=key,
            overrides=overrides or [],
            state=state,
            out=out,
            stay=stay,
            insecure=insecure,
        )
    except Terminated:
        pass  # it has checkpointed and left, as it was asked to
    except RunReplacedError as error:
        if not stay:
            raise
        # As a new process, since the new run may have other code, and Python cannot unload any.
        print(f"{error} Starting again.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os.chdir(folder)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
