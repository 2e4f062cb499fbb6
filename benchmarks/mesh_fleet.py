"""The mesh on real processes: what a killed leader costs, and a member's load at 10 and 500 nodes.

    python -m benchmarks mesh_fleet

In the large fleet, one ordinary member is a `beer client` of its own, which is the one measured.
The others are threads of two processes, each with its own TLS stream. Needs Linux.
"""

import asyncio
import signal
import sys
import threading
import time
from pathlib import Path
from statistics import median

from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.admin.admin import Admin
from beer_flwr.net.client.training import TaskNode
from beer_flwr.net.ports import allow_many_connections
from beer_flwr.report.run_folder import SUMMARY_FILE, Summary
from beer_flwr.wire import beer_pb2 as pb
from benchmarks.fleet import BEER, SYNTHETIC, deploy
from benchmarks.memory import memory_of
from benchmarks.results import Result, size

KILLS, ALLOWED_SECONDS = 3, 5
SMALL, LARGE, HOSTS, ALLOWED_GROWTH = 10, 500, 2, 1.5
DIGITS = {"task.options.partition": "iid", "task.options.hidden": 256}
DIGITS |= {"training.rounds": 20, "training.local-steps": 10, "fleet.pace": "slowest"}


def lost_leaders(how: signal.Signals) -> list[float]:
    """The seconds from each signal to the leader until the log has grown by two more rounds."""
    settings = {"task.use": SYNTHETIC, "task.options.size": 50_000, "task.options.seconds": 0.05}
    settings |= {"fleet.nodes": 2 * KILLS + 1, "fleet.grace": 30, "training.rounds": 100_000}
    with deploy(settings) as fleet:
        fleet.relay()
        clients = dict(zip(fleet.fleet.names, fleet.clients(), strict=True))
        admin = Admin(Bundle.load(fleet.folder / "admin", "admin"))
        fleet.wait_for("relay", "leads from round")

        def reach(round_: int) -> pb.StatusResponse:
            while (status := asyncio.run(admin.status())).log.head.round < round_:
                time.sleep(0.1)
            return status

        seconds = []
        for _ in range(KILLS):
            leader = reach(reach(0).log.head.round + 30).leader
            clients[leader].send_signal(how)
            began = time.monotonic()
            reach(reach(0).log.head.round + 2)  # One entry may have been on its way.
            seconds.append(time.monotonic() - began)
        return seconds


def member_among(nodes: int) -> dict[str, float]:
    """An ordinary member's figures. Its CPU time counts from its first round, without imports."""
    with deploy(DIGITS | {"fleet.nodes": nodes, "fleet.min-nodes": nodes}) as fleet:
        *others, last = sorted(fleet.fleet.names)  # The first by name are the aggregators.
        fleet.relay()
        for index in range(HOSTS):
            bundles = [fleet.folder / "nodes" / name for name in others[index::HOSTS]]
            fleet.start(f"host-{index}", sys.executable, "-m", __spec__.name, *bundles)
        client = fleet.client(last, *BEER, "client", "--stay")
        fleet.wait_for(last, "trains on")
        before = sum(client.cpu_times()[:2])
        fleet.wait_for(last, "stays")
        summary = Summary.model_validate_json(
            (fleet.folder / "out" / last / SUMMARY_FILE).read_text()
        )
        assert summary.verdict and not summary.nodes[0].aggregates
        return {
            "download": summary.verdict.bytes_received,
            "upload": summary.verdict.bytes_sent,
            "CPU time": sum(client.cpu_times()[:2]) - before,
            "memory": memory_of(client.pid)["VmHWM"] * 1e6,
            "accuracy": summary.metrics["accuracy"],
            "run's time": summary.seconds,
        }


def recovery() -> list[Result]:
    results = []
    for how in (signal.SIGKILL, signal.SIGSTOP):
        seconds = lost_leaders(how)
        name = f"The pause after {how.name} to the leader (at most {max(seconds):.1f} s)"
        results.append(Result.within(name, median(seconds), ALLOWED_SECONDS, "{:.1f} s".format))
    return results


def growth() -> list[Result]:
    small, large = member_among(SMALL), member_among(LARGE)
    texts = dict.fromkeys(("CPU time", "run's time"), "{:.2f} s".format)
    texts |= dict.fromkeys(("download", "upload", "memory"), size) | {"accuracy": "{:.1%}".format}
    table = [["", f"{SMALL} nodes", f"{LARGE} nodes"]]
    table += [[key, texts[key](small[key]), texts[key](large[key])] for key in small]
    return [
        Result(
            f"An ordinary member's {key} among {LARGE}",
            texts[key](large[key]),
            f"{texts[key](small[key])} among {SMALL}",
            large[key] / small[key],
            ALLOWED_GROWTH,
            at_most=True,
            table=table if key == "download" else [],
        )
        for key in ("download", "CPU time", "memory")
    ]


def measure() -> list[Result]:
    return [*recovery(), *growth()]


def _host(bundle: str) -> None:
    node = TaskNode(Bundle.load(Path(bundle), "node"), state=None)
    with node.client:
        node.train()


if __name__ == "__main__":
    allow_many_connections()
    for path in sys.argv[1:]:
        threading.Thread(target=_host, args=[path], daemon=True).start()
    signal.pause()  # Once the main thread has ended, asyncio can start no thread.
