"""A child process of the relay engine: one relay, or some nodes, as a deployment runs them.

    python -m beer_flwr.simulate.worker relay|nodes SCRATCH RUN_FOLDER

It imports what it needs while the parent writes the bundles, and then waits for orders:
`host` a relay or a node, and for all nodes `train`, `judge` and `settle`.
`flush` is answered at once.
"""

import asyncio
import gc
import logging
import queue
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from beer_flwr.net.ports import allow_many_connections
from beer_flwr.simulate.parent import Parent

Order = dict[str, Any]
Orders = queue.SimpleQueue[Order]
Job = Callable[[Order, Orders], None]


def _relay_job(parent: Parent, scratch: Path, folder: Path) -> Job:
    from beer_flwr.fleet.bundle import Bundle
    from beer_flwr.fleet.provision import bundle_path
    from beer_flwr.net.relay_server import RelayServer

    def job(order: Order, _: Orders) -> None:
        bundle = Bundle.load(bundle_path(scratch, "relay", order["name"]), "relay")
        server = RelayServer(bundle, scratch / "relay-state" / bundle.name)
        asyncio.run(server.run(None, asyncio.Event()))

    return job


def _node_job(parent: Parent, scratch: Path, folder: Path) -> Job:
    from beer_flwr.report.run_folder import RunFolder
    from beer_flwr.simulate.faults import Injection
    from beer_flwr.simulate.hosted_node import HostedNode

    def job(order: Order, orders: Orders) -> None:
        faults = [Injection(**fault) for fault in order["faults"]]
        name, slowness = order["name"], order["slowness"]
        HostedNode(parent, scratch, RunFolder(folder), name, faults, slowness, orders).serve()

    return job


def main(role: str, scratch: str, folder: str) -> None:
    parent = Parent()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("beer_flwr").setLevel(logging.ERROR)  # the parent reports what goes wrong
    allow_many_connections()
    gc.disable()  # imports make many objects and no garbage
    job = (_relay_job if role == "relay" else _node_job)(parent, Path(scratch), Path(folder))
    gc.freeze()
    gc.enable()
    inboxes: list[Orders] = []
    first: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def obey(order: Order) -> None:
        if order["order"] == "flush":
            parent.tell("flushed")
        elif order["order"] == "host":
            inboxes.append(queue.SimpleQueue())
            guarded = partial(parent.guard, partial(job, order, inboxes[-1]))
            if len(inboxes) == 1:
                first.put(guarded)  # the main thread is where a device would run it
            else:
                threading.Thread(target=guarded, daemon=True).start()
        else:
            for inbox in inboxes:
                inbox.put(order)

    parent.listen(obey)
    first.get()()
    threading.Event().wait()  # the parent ends it


if __name__ == "__main__":
    main(*sys.argv[1:])
