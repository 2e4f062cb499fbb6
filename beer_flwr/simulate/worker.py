"""A child process of the relay engine: one relay, or some nodes, as a deployment runs them.

    python -m beer_flwr.simulate.worker relay|nodes SCRATCH RUN_FOLDER BUNDLE...

Events go to the parent as JSON lines. The parent's one line of input says that the mean model
is ready to be evaluated. When that input closes, the parent has gone, and so does the worker.
"""

import asyncio
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil
from safetensors.numpy import load_file, save_file

from beer_flwr.core.layout import Model
from beer_flwr.errors import BeerError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.client import Progress
from beer_flwr.net.training import TaskNode
from beer_flwr.report.run_folder import RunFolder

MEAN = "mean of all"  # no node can have this name


def vectors_path(scratch: Path, name: str) -> Path:
    return scratch / f"{name}.safetensors"


class Parent:
    def __init__(self) -> None:
        # The two pipes become ours alone: a task's prints go with its errors, and it reads nothing.
        self._events = os.fdopen(os.dup(1), "w", buffering=1)
        self._orders = os.dup(0)
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._lock = threading.Lock()
        self.mean_is_ready = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, event: str, **fields: object) -> None:
        with self._lock:
            self._events.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")

    def guard(self, job: Callable[[], object]) -> None:
        try:
            job()
        except BeerError as error:
            self.tell("error", message=str(error), exit_code=error.exit_code)
        except BaseException:
            self.tell("error", message=traceback.format_exc(), exit_code=1)

    def _listen(self) -> NoReturn:
        while os.read(self._orders, 1):
            self.mean_is_ready.set()
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        os._exit(1)


class SimulatedNode(TaskNode):
    def __init__(self, parent: Parent, scratch: Path, folder: RunFolder, bundle: Bundle) -> None:
        super().__init__(bundle, state=None)
        self._tell = partial(parent.tell, node=bundle.name)
        self._parent, self._scratch, self._folder = parent, scratch, folder

    def started(self) -> None:
        recipe = self.client.node.recipe
        assert recipe
        self._tell(
            "started",
            run=self.client.node.view.run,
            recipe=asdict(recipe)
            | {
                "lr": recipe.base_lr(self.objective.lr),
                "momentum": recipe.node_momentum(self.objective.momentum),
            },
            parameters=self.objective.layout.size(),
        )

    def stepped(self, progress: Progress, model: Model) -> None:
        self._tell("round", **asdict(progress))

    def run(self) -> None:
        with self.client:
            self.train()
        name, model = self.client.name, self.client.node.model
        self._folder.write_model(self.objective.export(model), name)
        save_file({"x": model.x, "buffers": model.buffers}, vectors_path(self._scratch, name))
        metrics = self.objective.evaluate(model)
        self._tell("finished", metrics=metrics, **asdict(self.client.progress()))

        self._parent.mean_is_ready.wait()
        mean = load_file(vectors_path(self._scratch, MEAN))
        metrics = self.objective.evaluate(Model(mean["x"], mean["buffers"], model.frozen))
        self._tell("judged", metrics=metrics, weight=self.client.node.weight)


def _serve_relay(scratch: Path, path: str) -> None:
    from beer_flwr.net.relay_server import RelayServer

    bundle = Bundle.load(path, "relay")
    server = RelayServer(bundle, scratch / "state" / bundle.name)
    asyncio.run(server.run(None, asyncio.Event()))


def _run_nodes(parent: Parent, scratch: Path, folder: RunFolder, paths: list[str]) -> None:
    first, *others = (SimulatedNode(parent, scratch, folder, Bundle.load(p, "node")) for p in paths)
    for node in others:
        threading.Thread(target=parent.guard, args=[node.run], daemon=True).start()
    first.run()


def main(role: str, scratch: str, folder: str, *bundles: str) -> None:
    parent = Parent()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("beer_flwr").setLevel(logging.ERROR)  # the parent reports what goes wrong
    if role == "relay":
        parent.guard(lambda: _serve_relay(Path(scratch), *bundles))
    else:
        parent.guard(lambda: _run_nodes(parent, Path(scratch), RunFolder(Path(folder)), [*bundles]))
    threading.Event().wait()  # the parent ends it


if __name__ == "__main__":
    main(*sys.argv[1:])
