"""Running a Flower app in Flower's simulation runtime, from a process under scripts/offline."""

import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from beer_flwr.flower.project import Project


def simulate(
    app: Path,
    settings: dict[str, Any],
    nodes: int,
    main: Callable[[Grid, Context], None],
    *,
    cores: int,
) -> None:
    """`main` stands for the app's ServerApp, and starts once every node is there."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this through scripts/offline, which keeps Ray off the network")
    project = Project(app, {"run-config": settings})
    project.load("clientapp", ClientApp)  # so that `main` can import the app's modules
    run_config = project.run_config

    # run_simulation takes no run config, so both sides are handed theirs here.
    def configured(message, context, call_next):
        own = Project(app, {}).load("clientapp", ClientApp)
        return own(message, replace(context, run_config=run_config))

    client, server = ClientApp(mods=[configured]), ServerApp()
    for register in (client.train(), client.evaluate(), client.query("beer")):
        register(lambda message, context: message)

    @server.main()
    def when_all_are_there(grid, context):
        while len(list(grid.get_node_ids())) < nodes:  # else FedAvg may start with two
            time.sleep(0.1)
        main(grid, replace(context, run_config=run_config))

    workers = {"init_args": {"num_cpus": cores}, "client_resources": {"num_cpus": 1}}
    run_simulation(server, client, nodes, backend_config=workers)
