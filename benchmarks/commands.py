"""The time and peak memory of the commands, as their input grows tenfold.

The commands are real. The run folders and the reports that `beer status` shows are made up, by the
product's writers.
"""

import asyncio
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from beer_flwr.core.layout import Layout
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.provision import bundle_path, provision
from beer_flwr.net.ports import free_address
from beer_flwr.net.relay.server import RelayServer
from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.report.metrics_log import MetricsLog, evaluation_rounds
from beer_flwr.report.rows import Evaluation, Graph, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout
from benchmarks.fleet import BEER, SYNTHETIC, deploy
from benchmarks.results import Result

# A child's peak memory begins at its parent's, so a small process starts the command.
_TIMER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1e3)
"""


Cost = tuple[float, float]  # seconds and MB


def cost(*arguments: object) -> Cost:
    """With its CPU time."""
    command = [sys.executable, "-c", _TIMER, *BEER, *map(str, arguments)]
    seconds, megabytes = map(float, subprocess.check_output(command, text=True).split())
    return seconds, megabytes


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


async def status(scratch: Path, nodes: int) -> Cost:
    settings = [f"fleet.nodes={nodes}", f"fleet.relays=['{free_address()}']"]
    fleet = load_fleet(None, [*settings, "fleet.topology=regular:4"])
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
    figures = await asyncio.to_thread(cost, "status", bundle_path(scratch, "admin"))
    stop.set()
    await serving
    return figures


def with_a_live_fleet(size: int, scratch: Path) -> dict[str, Cost]:
    """A client's time is that on the clock, from its start until it has the fleet's round."""
    settings = {"task.use": SYNTHETIC, "task.options.size": size, "task.options.seconds": 0.5}
    with deploy(settings | {"fleet.nodes": 3, "fleet.min-nodes": 2, "fleet.grace": 3}) as fleet:

        def enter(name: str) -> Cost:
            began, clients[name] = time.monotonic(), fleet.client(name)
            while "trains on" not in (fleet.folder / f"{name}.log").read_text():
                time.sleep(0.02)
            return time.monotonic() - began, clients[name].memory_info().rss / 1e6

        fleet.relay()
        clients = {"node-0": fleet.client("node-0")}
        enter("node-1")
        time.sleep(3)
        costs = {"A late join": enter("node-2")}
        time.sleep(3)
        clients["node-1"].terminate()
        clients["node-1"].wait()
        costs["A restart"] = enter("node-1")
        costs["`beer pull`"] = cost("pull", fleet.folder / "admin", "--out", scratch / "pulled")
    return costs


def costs(scale: int, scratch: Path) -> dict[str, Cost]:
    (file := scratch / "fleet.toml").write_text("")
    nodes, rounds = f"--set=fleet.nodes={100 * scale}", f"--set=training.rounds={100 * scale}"
    lines = ["--algorithms", "beer,fedavg", "--out", scratch / "compared"]
    live = with_a_live_fleet(1_000_000 * scale, scratch)
    return {
        "`beer init`, 100 nodes": cost("init", file, nodes, "--out", scratch / "bundles"),
        "`beer status`, 100 nodes": asyncio.run(status(scratch / "fleet", 100 * scale)),
        "`beer report`, 100 nodes and 6,000 rounds": cost(
            "report", write_run(scratch / "run", 100 * scale, 6000 * scale)
        ),
        "`beer compare`, 100 rounds": cost("compare", file, rounds, *lines),
    } | {f"{name}, 1 million parameters": each for name, each in live.items()}


def growths(usual: dict[str, Cost], tenfold: dict[str, Cost], label: str) -> list[Result]:
    """Whether each cost grows no faster than its input. `label` follows each name."""
    results = []
    for name, small in usual.items():
        figures = (f"{seconds:.1f} s, {mb:,.0f} MB" for seconds, mb in (tenfold[name], small))
        growth = max(large / each for large, each in zip(tenfold[name], small, strict=True))
        results.append(Result(f"{name}, {label}", *figures, growth, 10, at_most=True))
    return results


def measure() -> list[Result]:
    with TemporaryDirectory() as one, TemporaryDirectory() as other:
        return growths(costs(1, Path(one)), costs(10, Path(other)), "times ten")
