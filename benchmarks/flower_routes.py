"""Running a Flower app in this process: on its own strategy, and on BEER by either route.

Each run gives a node's mean upload and download. Inside Flower, those are the bytes of each
message's content as protobuf. Over relays, they are those of the frames, by the vector engine.
"""

import json
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from beer_flwr.fleet.config import load_fleet
from beer_flwr.flower import wrap
from beer_flwr.flower.internals import encoded_size
from beer_flwr.flower.project import Project
from beer_flwr.flower.script import quiet
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.flower_app import with_its_server_app
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.vector.engine import run_with_vectors
from tests.flower.grid import LocalGrid


def inside_flower(app: Path, nodes: int, run_config: dict[str, Any]) -> tuple[float, float]:
    project, up, down = Project(app, {"run-config": run_config}), [], []

    def meter(call, deliver):
        reply = deliver(call)
        if reply.has_error():
            raise RuntimeError(reply.error.reason)
        up.append(encoded_size(reply.content))
        down.append(encoded_size(call.message.content))
        grid.calls.clear()
        return reply

    grid = LocalGrid(wrap(project.load("clientapp", ClientApp)), nodes, project.run_config, meter)
    with quiet():
        context = Context(1, 1, {}, RecordDict(), project.run_config)
        project.load("serverapp", ServerApp)(grid, context)
    return sum(up) / nodes, sum(down) / nodes


def over_relays(
    app: Path, nodes: int, run_config: dict[str, Any], **training: Any
) -> tuple[float, float]:
    values = {"task.use": f"flower:{app}", "fleet.nodes": nodes}
    values |= {f"task.options.run-config.{key}": value for key, value in run_config.items()}
    values |= {f"training.{key}": value for key, value in training.items()}
    fleet = load_fleet(None, [f"{key}={json.dumps(value)}" for key, value in values.items()])
    with TemporaryDirectory() as out:
        folder = RunFolder.create(Path(out))
        run = partial(run_with_vectors, folder=folder, observer=Observer())
        summary = with_its_server_app(fleet, folder, Observer(), run)
    sent, received = zip(*((n.bytes_sent, n.bytes_received) for n in summary.nodes), strict=True)
    return fmean(sent), fmean(received)
