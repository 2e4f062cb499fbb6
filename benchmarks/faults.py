"""What faults cost: the wait for a dead client, and the accuracy lost to restarts.

python -m benchmarks.faults
"""

import asyncio
import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.admin.admin import Admin
from benchmarks.fleet import BEER, ROOT, SYNTHETIC, deploy

GRACE, ROUNDS = 10, 2000


def wait_for_the_dead() -> float:
    """From `kill -9` until every other client has written a later checkpoint."""
    settings = {"task.use": SYNTHETIC, "task.options.size": 50_000, "task.options.seconds": 0.02}
    settings |= {"fleet.nodes": 4, "fleet.grace": GRACE, "fleet.checkpoint-rounds": 1}
    with deploy(settings | {"fleet.topology": "ring", "training.rounds": 100_000}) as fleet:
        fleet.relay()
        clients = fleet.clients()
        admin = Admin(Bundle.load(fleet.folder / "admin", "admin"))

        def slowest(first: int) -> int:
            nodes = asyncio.run(admin.status()).nodes[first:]
            return min(node.report.checkpoint for node in nodes)

        time.sleep(GRACE)
        assert slowest(0), "the fleet has not started"
        clients[0].kill()
        killed = time.monotonic()
        time.sleep(1)
        stuck_at = slowest(1)
        while slowest(1) < stuck_at + 3:
            time.sleep(0.05)
        return time.monotonic() - killed


def worst_node(restarts: range) -> float:
    faults = [f"--restart=node-3@{round_}" for round_ in restarts]
    with TemporaryDirectory() as out:
        fleet = [ROOT / "paper" / "fashion.toml", f"--set=training.rounds={ROUNDS}"]
        closing = "--set=training.consensus-rounds=auto"
        command = [*BEER, "simulate", *fleet, closing, "--out", out, *faults]
        subprocess.run(command, check=True, capture_output=True)
        nodes = json.loads(Path(out, "summary.json").read_text())["nodes"]
    return min(node["metrics"]["accuracy"] for node in nodes)


if __name__ == "__main__":
    print(f"With a grace of {GRACE} s, the rest went on after {wait_for_the_dead():.1f} s.")
    print(f"Undisturbed, the worst node has {worst_node(range(0)):.2%}.")
    print(f"With restarts it has {worst_node(range(100, ROUNDS * 4 // 5 + 1, 100)):.2%}.")
