"""`beer request`, `beer init`, `beer relay` and `beer client`."""

import os
import shlex
import signal
import sys
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from beer_flwr.cli.common import Insecure, Overrides, State, quiet_grpc, start_logging, track
from beer_flwr.errors import ConfigError, Terminated
from beer_flwr.text import assignments, some

if TYPE_CHECKING:
    from beer_flwr.fleet.provision import Provisioned
    from beer_flwr.protocol.identity import Role

BundlePath = Annotated[Path, typer.Argument(help="A folder that `beer init` wrote.")]


def request(
    name: Annotated[str, typer.Argument(help="This device's name in the fleet file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the key and the request go.")],
) -> None:
    """Make this device's own key, and a request for the admin."""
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
    request_files = [*(requests or []), *(more_requests or [])]
    keys = read_requests(track(request_files, "requests"), fleet.names)
    result = provision(fleet, out, new_run=new_run, requests=keys, renew=renew or [], track=track)
    (_tell_first_steps if result.first else _tell_changes)(result, out, keys)


def _tell_first_steps(result: "Provisioned", out: Path, requested: Collection[str]) -> None:
    """What to do with a new fleet's bundles."""
    from beer_flwr.net.addresses import is_loopback

    fleet, first = result.fleet, result.fleet.names[0]
    print(f"Wrote {len(result.created)} bundles to {out}, for run {result.run}.")
    print(_route(result))
    _tell_keys(requested, result)
    if local := [*filter(is_loopback, fleet.file.fleet.relays)]:
        print(
            f"Only its own machine can reach a relay at {local[0]}. For devices elsewhere, "
            "put an address that they can reach in fleet.relays, and run this again."
        )
    if not fleet.task.built_in:
        print("The bundles hold the task's Python files, but no data or other files.")
    key = f" --key {first}.key" if first in requested else ""
    print(
        "Copy each to its machine, and keep the admin bundle to yourself. Then:\n"
        f"  beer relay {_quoted(out, 'relay', 'relay-0')}\n"
        f"  beer client {_quoted(out, 'node', first)}{key}\n"
        f"  beer status {_quoted(out, 'admin', 'admin')}"
    )


def _tell_changes(result: "Provisioned", out: Path, requested: Collection[str]) -> None:
    """What has changed in a fleet's bundles, and how to pass that on."""
    from beer_flwr.fleet.ledger import NEW_BUDGET
    from beer_flwr.fleet.plan import keyless_warning

    if result.causes:
        print(f"Run {result.run} is new, because of a change in {some(result.causes)}.")
    elif result.new_run:
        print(f"Run {result.run} is new.")
    else:
        print(f"Run {result.run} goes on (--new-run starts over).")
    print(_route(result))
    if (
        result.fleet.file.privacy
        and result.plan_changed
        and result.plan.task_revision < result.plan.revision
    ):
        print(f"More rounds or runs get only what is left of the privacy budget. {NEW_BUDGET}")
    _tell_keys(requested, result)
    for label, names in (
        ("New, to copy to their machines", result.created),
        ("Changed, to copy again", result.updated),
        ("Not in this folder, so left as they are", result.elsewhere),
        ("Revoked", result.revoked),
    ):
        if names:
            print(f"{label}: {', '.join(names)}")
    if warning := keyless_warning(result.plan):
        print(warning)
    for name, address in result.moved.items():
        print(
            f"{name} moves to {address}. Apply the plan first, so that the devices learn the "
            f"address. Then start it there, from the new relays/{name}."
        )
    if result.plan_changed:
        print(f"Running relays learn of this from: beer apply {_quoted(out, 'admin', 'admin')}")
        if result.replaces:
            print(f"If run {result.replaces} is still under way, add --replace-run to stop it.")


def _quoted(out: Path, role: "Role", name: str) -> str:
    from beer_flwr.fleet.provision import bundle_path

    return shlex.quote(str(bundle_path(out, role, name)))


def _tell_keys(requested: Collection[str], result: "Provisioned") -> None:
    """Says which devices have their own keys, so that a forgotten request is noticed."""
    if requested:
        print(f"With the device's own key, to be named with --key: {some(requested)}.")
        created = (label.partition("/") for label in result.created)
        if others := [n for kind, _, n in created if kind == "nodes" and n not in requested]:
            print(f"Without a request, so with a key that was made here: {some(others)}.")


def _route(result: "Provisioned") -> str:
    """The algorithm and graph of the plan, which in a stored run may not be today's "auto"."""
    from beer_flwr.wire.codec import decode_training

    fleet, listed = result.fleet, "the listed edges"
    stored = asdict(decode_training(result.plan.training))
    planned = {"algorithm": stored["algorithm"], "topology": result.plan.topology or listed}
    fresh = asdict(fleet.training) | {"topology": fleet.graph or listed}
    kept = {key: value for key, value in (planned | stored).items() if value != fresh[key]}
    text = f"The run has {assignments(planned)}."
    if kept:
        text += f" For 'auto' it keeps what it began with: {assignments(kept)}."
        text += " --new-run would choose afresh."
    if (start := result.plan.start).runs:
        text += f" It starts from the devices' newest model of run {start.runs[0]}."
    elif start.holders:
        holders = " and ".join(start.holders)
        text += f" It starts from {start.name}, which is in the bundle of {holders}."
    return text


def relay(
    bundle: BundlePath,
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
    """Forward messages between neighbours. One relay also coordinates the fleet."""
    import asyncio

    from beer_flwr.fleet.bundle import Bundle
    from beer_flwr.fleet.schema import check_address
    from beer_flwr.net.handshakes import log_failed_handshakes
    from beer_flwr.net.ports import allow_many_connections, wait_for_port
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
        with ExitStack() as stack:
            if metrics is not None:
                from beer_flwr.net.relay.monitoring import serving_metrics

                stack.enter_context(serving_metrics(server.relay, check_address(metrics)))
            if await wait_for_port(address or server.default_address(), stop):
                await server.run(address, stop)

    asyncio.run(serve())


def client(
    bundle: BundlePath,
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
    """Train on this device, as one node of the fleet."""
    quiet_grpc()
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
