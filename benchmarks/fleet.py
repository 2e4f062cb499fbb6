"""A relay and clients as real processes on loopback, for one benchmark."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from beer_flwr.fleet.config import Fleet, load_fleet
from beer_flwr.fleet.provision import bundle_path, provision
from beer_flwr.net.ports import free_address
from beer_flwr.report.run_folder import SUMMARY_FILE, Summary
from benchmarks.proxy import Proxy

ROOT = Path(__file__).parents[1]
BEER = [sys.executable, "-m", "beer_flwr"]
FASHION = f"{ROOT / 'paper' / 'fashion.py'}:make"
SYNTHETIC = f"{ROOT / 'benchmarks' / 'synthetic.py'}:Synthetic"

SEEDS = (0, 1, 2)

Settings = dict[str, Any]


def qualified(settings: Settings) -> Settings:
    """A key without a section is in [training]."""
    return {key if "." in key else f"training.{key}": value for key, value in settings.items()}


def overrides(settings: Settings) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def make_fleet(settings: Settings, file: Path | None = None) -> Fleet:
    return load_fleet(file, overrides(settings))


class Deployed:
    def __init__(
        self, cleanup: ExitStack, settings: Settings, file: Path | None, link: dict[str, float]
    ) -> None:
        self._cleanup = cleanup
        self.folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="beer-")))
        self.address = free_address()
        dialed = cleanup.enter_context(Proxy(self.address, **link)).address if link else None
        # A long grace, so that a slow machine starts no run before every node is there.
        own = {"fleet.relays": [dialed or self.address], "fleet.grace": 600}
        own |= {"fleet.deposit": False, "fleet.evaluate-every": 0}  # these time training alone
        self.fleet = make_fleet(own | settings, file)
        provision(self.fleet, self.folder, copy_task=False)

    def start(self, name: str, *command: object) -> psutil.Popen:
        with (self.folder / f"{name}.log").open("w") as log:
            process = psutil.Popen([*map(str, command)], stdout=log, stderr=subprocess.STDOUT)
        self._cleanup.enter_context(process)
        self._cleanup.callback(lambda: process.poll() is None and process.kill())
        return process

    def relay(self) -> psutil.Popen:
        bundle, state = bundle_path(self.folder, "relay", "relay-0"), self.folder / "relay"
        options = ["--state", state, "--listen", self.address]
        return self.start("relay", *BEER, "relay", bundle, *options)

    def client(self, name: str, *command: object) -> psutil.Popen:
        """`beer client`, or another command that takes a bundle, --state and --out."""
        return self.start(
            name,
            *(command or [*BEER, "client"]),
            bundle_path(self.folder, "node", name),
            *("--state", self.folder / "state" / name, "--out", self.folder / "out" / name),
        )

    def clients(self, *command: object) -> list[psutil.Popen]:
        return [self.client(name, *command) for name in self.fleet.names]

    def wait_for(self, name: str, words: str) -> None:
        """Until that process has logged these words."""
        while words not in (log := (self.folder / f"{name}.log").read_text()):
            if "error:" in log:
                sys.exit(f"{name} has failed:\n{log}")
            time.sleep(0.02)

    def running(self, clients: list[psutil.Popen]) -> bool:
        for name, client in zip(self.fleet.names, clients, strict=True):
            if client.poll():
                sys.exit(f"{name} has failed:\n{(self.folder / f'{name}.log').read_text()}")
        return any(client.poll() is None for client in clients)

    def train(self, *command: object) -> list[Summary]:
        self.relay()
        clients = self.clients(*command)
        while self.running(clients):
            time.sleep(0.1)
        paths = (self.folder / "out" / name / SUMMARY_FILE for name in self.fleet.names)
        return [Summary.model_validate_json(path.read_text()) for path in paths]


@contextmanager
def deploy(settings: Settings, file: Path | None = None, **link: float) -> Iterator[Deployed]:
    """With `link`, every client's connection goes through a Proxy with those arguments."""
    with ExitStack() as cleanup:
        yield Deployed(cleanup, settings, file, link)
