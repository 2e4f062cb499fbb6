"""The CPU time and peak memory of `beer report` and `beer status`, as their input grows tenfold.

    python -m benchmarks.reading

The commands are real. The run folders and the nodes' reports are made up, by the product's writers.
"""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from beer_flwr.core.layout import Layout
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.provision import bundle_path, provision
from beer_flwr.fleet.storage import write_json
from beer_flwr.net.relay_server import RelayServer
from beer_flwr.protocol.attendance import Attendance
from beer_flwr.report.folders import Comparison
from beer_flwr.report.metrics_log import MetricsLog, evaluation_rounds
from beer_flwr.report.prometheus import FleetMetrics
from beer_flwr.report.rows import Evaluation, Graph, Start
from beer_flwr.report.run_folder import COMPARISON_FILE, NodeSummary, RunFolder, Summary
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout
from benchmarks.results import markdown
from tests.support.processes import free_address

# A child's peak memory begins at its parent's, so a small process starts the command.
_TIMER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{used.ru_utime + used.ru_stime:.2f} s,{used.ru_maxrss / 1e3:.0f} MB")
"""


def cost(*arguments: object) -> list[str]:
    command = [
        sys.executable,
        "-c",
        _TIMER,
        sys.executable,
        "-m",
        "beer_flwr",
        *map(str, arguments),
    ]
    return subprocess.check_output(command, text=True).strip().split(",")


def write_run(path: Path, nodes: int, rounds: int) -> Path:
    fleet = load_fleet(None, [f"fleet.nodes={nodes}", "fleet.topology=regular:4"])
    folder, rng = RunFolder.create(path), np.random.default_rng(0)
    sizes = {"rounds": rounds, "consensus_rounds": 0, "parameters": 2410}
    settings = {"topology": "regular:4"}
    start = Start(engine="vector", nodes=nodes, graph=Graph.of(fleet), settings=settings, **sizes)
    due = set(evaluation_rounds(rounds, rounds))
    with MetricsLog(folder, start) as log:
        for round_, noise in enumerate(rng.uniform(1, 2, rounds).tolist(), 1):
            log.step(round_, noise / round_**0.5, 600 * round_, 2400 * round_)
            if round_ in due:
                own = [{"accuracy": 1 - k / round_**0.5, "loss": k / round_} for k in (0.5, 1)]
                log.add(Evaluation.of(round_, own[0], own))
    data = {"examples": 500, "labels": dict.fromkeys("0123456789", 50), "metrics": own[0]}
    each = [
        NodeSummary(name=n, bytes_sent=1, bytes_received=1, loss=1, **data) for n in fleet.names
    ]
    folder.write_summary(Summary(seconds=1, metrics=own[0], nodes=each, **sizes))
    return path


def reports(scratch: Path) -> Iterator[list[str]]:
    for nodes, rounds in ((10, 600), (100, 6000), (300, 6000), (1000, 60_000), (10_000, 60_000)):
        path = write_run(scratch / f"run-{nodes}", nodes, rounds)
        yield ["report", f"{nodes:,} nodes, {rounds:,} rounds", *cost("report", path)]
    for count in (20, 200):
        runs = {f"line {i}": ["../run-100"] * (count // 10) for i in range(10)}
        write_json(scratch / "compared" / COMPARISON_FILE, Comparison(runs=runs))
        what = f"{count} runs of 100 nodes and 6,000 rounds"
        yield ["report", what, *cost("report", scratch / "compared")]


async def statuses(scratch: Path, nodes: int) -> list[list[str]]:
    fleet = load_fleet(None, [f"fleet.nodes={nodes}", f"fleet.relays=['{free_address()}']"])
    provision(fleet, scratch, copy_task=False)
    bundle = Bundle.load(bundle_path(scratch, "relay", "relay-0"), "relay")
    server, stop = RelayServer(bundle, scratch / "state"), asyncio.Event()
    relay, names = server.relay, fleet.names
    relay.tick = lambda now: None  # or it would evict the nodes, which are not there
    membership = relay.state.membership
    membership.recipe.rounds = 60_000
    membership.layout.CopyFrom(encode_layout(Layout.flat(2410)))
    for a, b in fleet.topology.edges:
        membership.links.add(a=names[a], b=names[b])
    for index, name in enumerate(names):
        membership.members.add(name=name)
        report = pb.Report(has_round=True, round=30_000, loss=0.5, bytes_sent=10**7)
        report.waiting_for[:] = [names[index - 1]] * (index % 2)
        relay.coordinator.attendance[name] = Attendance(1, 0, 0, relays={"relay-0"}, report=report)
    serving = asyncio.create_task(server.run(None, stop))
    rows, what = [], f"{nodes:,} nodes"
    for options in ([], ["--json"]):
        figures = await asyncio.to_thread(cost, "status", bundle_path(scratch, "admin"), *options)
        rows.append([" ".join(["status", *options]), what, *figures])
    began = time.thread_time()
    FleetMetrics().read(relay.standing(0))
    rows.append(["a relay's reading for /metrics", what, f"{time.thread_time() - began:.3f} s", ""])
    stop.set()
    await serving
    return rows


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with TemporaryDirectory() as folder:
        table = [["Command", "Input", "CPU time", "Peak memory"], *reports(Path(folder))]
        for size in (100, 1000, 10_000):  # writing the last fleet's bundles takes a while
            table += asyncio.run(statuses(Path(folder) / f"fleet-{size}", size))
    print(markdown(table))
