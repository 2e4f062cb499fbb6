"""Running the real `beer` command."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from safetensors.numpy import load_file

from beer_flwr.cli.status import describe_fleet
from beer_flwr.errors import UnreachableError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.provision import provision
from beer_flwr.net.admin.admin import Admin
from beer_flwr.net.admin.steering import Steering
from beer_flwr.net.ports import free_address
from tests.support import zygote

ROOT = Path(__file__).parents[2]
BEER = [sys.executable, "-m", "beer_flwr"]
QUADRATIC = f"{Path(__file__).with_name('quadratic.py')}:Quadratic"
PATIENCE = 240  # seconds. Only a failing test waits this long


def beer(*arguments, cwd=None, status=0, timeout=280):
    """Runs a command to its end, and checks its exit status."""
    command = [*BEER, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = zygote.Forked(command, cwd=cwd, stdin=subprocess.DEVNULL, text=True, **pipes)
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, out + err
    return subprocess.CompletedProcess(command, status, out, err)


def settings(values):
    """`--set` arguments from a dict, such as {"fleet.nodes": 3}."""
    return [word for key, value in values.items() for word in ("--set", _override(key, value))]


def _override(key, value):
    return f"{key}={json.dumps(value)}"


def simulate(out, values, *arguments):
    """The summary of a `beer simulate` into the folder `out`."""
    beer("simulate", *arguments, "--out", out, *settings(values))
    return summary(out)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def eventually(condition, what="the condition"):
    """Asks ever more rarely, since a status costs about as much as a round."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"timed out waiting for {what}"
        time.sleep(min(0.2, max(0.05, waited / 10)))
    return result


class Process:
    """A Popen whose output goes to a log. Python is forked, unless it is given special options."""

    def __init__(self, command, log_path, *, modules=None, seed=0, **options):
        self.log_path, words, start = log_path, [*map(str, command)], subprocess.Popen
        if words[0] == sys.executable and words[1] != "-c" and options.keys() <= {"cwd"}:
            start = partial(zygote.Forked, stdin=subprocess.DEVNULL, modules=modules, seed=seed)
        with log_path.open("w") as log:
            self._process = start(words, stdout=log, stderr=log, **options)

    def __getattr__(self, name):
        return getattr(self._process, name)

    @property
    def log(self):
        return self.log_path.read_text()

    def says(self, text):
        eventually(lambda: self.poll() is not None or text in self.log, repr(text))
        assert text in self.log

    def ends(self, status=0):
        assert self.wait(PATIENCE) == status, self.log
        return self.log

    def crash(self):
        self.kill()
        self.wait()


class Deployment:
    """Bundles, state folders and processes under one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.bundles = folder / "bundles"
        self.values = {"task.use": QUADRATIC, "fleet.relays": [free_address()]}
        self.values["fleet.pace"] = "slowest"  # or a busy machine would change the results
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.crash()
            print(f"---- {process.log_path.name} ----\n{process.log[-4000:]}")

    def init(self, values, **options):
        """Writes the bundles. Called again, it changes only the given keys."""
        self.values |= values
        self.fleet = load_fleet(None, [_override(*item) for item in self.values.items()])
        return provision(self.fleet, self.bundles, **options)

    def start(self, label, command, **options):
        log_path = self.folder / f"{len(self.processes):02}-{label}.log"
        self.processes.append(Process(command, log_path, seed=len(self.processes), **options))
        return self.processes[-1]

    def relay(self, index=0, *arguments, prefix=()):
        name = f"relay-{index}"
        own = [self.bundles / "relays" / name, "--state", self.state(name), *arguments]
        process = self.start(name, [*prefix, *BEER, "relay", *own])
        process.says("listens on")
        return process

    def client(self, index, *arguments, prefix=()):
        name = f"node-{index}"
        own = [self.node_bundle(index), "--state", self.state(name), "--out", self.out(index)]
        return self.start(name, [*prefix, *BEER, "client", *own, *arguments])

    def clients(self, *arguments):
        return [self.client(index, *arguments) for index in range(len(self.fleet.names))]

    def node_bundle(self, index):
        return self.bundles / "nodes" / f"node-{index}"

    def state(self, name):
        return self.folder / "state" / name

    def out(self, index):
        return self.folder / "out" / f"node-{index}"

    def model(self, index):
        return load_file(self.out(index) / "model.safetensors")

    def summary(self, index):
        return summary(self.out(index))

    def status(self):
        """As `beer status --json` prints it, or None while the coordinator is down."""
        try:
            return asyncio.run(describe_fleet(self._admin()))
        except UnreachableError:
            return None

    def apply(self):
        return asyncio.run(Steering(self._admin(), print).apply())

    def _admin(self):
        return Admin(Bundle.load(self.bundles / "admin", "admin"))

    def pull(self, *arguments):
        """The model that `beer pull` fetches, and what it prints."""
        out = Path(tempfile.mkdtemp(dir=self.folder))
        printed = beer("pull", self.bundles / "admin", "--out", out, *arguments).stdout
        return load_file(out / "model.safetensors"), printed

    def gate(self, at):
        """Options that hold a client in its gradient number `at`, until `open_gate`."""
        return settings(
            {"task.options.gate": str(self.folder / "gate"), "task.options.gate-at": at}
        )

    def open_gate(self):
        (self.folder / "gate").touch()

    def reach(self, round_):
        """Waits until every member that has a round has reported this one."""
        eventually(lambda: ((self.status() or {}).get("round") or 0) >= round_, f"round {round_}")
