"""One relay of the relay engine, inside a worker."""

import asyncio
from pathlib import Path

from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.provision import bundle_path
from beer_flwr.net.relay.server import RelayServer
from beer_flwr.simulate.relay.worker import ParentPipes


def run_relay(parent: ParentPipes, name: str, scratch: Path) -> None:
    """Serves until the process is killed."""
    bundle = Bundle.load(bundle_path(scratch, "relay", name), "relay")
    asyncio.run(RelayServer(bundle, scratch / "relay-state" / name).run(None, asyncio.Event()))
