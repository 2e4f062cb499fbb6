"""The peak memory of a real client of degree 2, and its growth over a long run. Needs Linux."""

import re
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.fleet import SYNTHETIC, deploy
from benchmarks.results import Result

VECTORS, BASE_MB = 5 + 3 * 2, 90
RUNS = {50_000: 20_000, 1_000_000: 100, 11_000_000: 40, 50_000_000: 10}  # parameters: rounds


def watch(size: int, rounds: int) -> tuple[float, list[float]]:
    """The highest peak among the clients, and the first one's resident memory over time, in MB."""
    settings = {"task.use": SYNTHETIC, "task.options.size": size, "training.rounds": rounds}
    peak, resident = 0.0, []
    with deploy(settings | {"fleet.nodes": 3}) as fleet:
        fleet.relay()
        clients = fleet.clients()
        while fleet.running(clients):
            for client in clients:
                with suppress(OSError, KeyError):  # it has just ended
                    status = Path(f"/proc/{client.pid}/status").read_text()
                    kb = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", status))
                    peak = max(peak, int(kb["VmHWM"]) * 1024e-6)
                    resident += [int(kb["VmRSS"]) * 1024e-6] * (client is clients[0])
            time.sleep(0.05)
    return peak, resident


def measure() -> list[Result]:
    results = []
    for size, rounds in RUNS.items():
        peak, resident = watch(size, rounds)
        allowed = 1.2 * VECTORS * 4e-6 * size + BASE_MB
        name = f"Client memory, {size:,} parameters"
        figures = f"{peak:.0f} MB", f"{allowed:.0f} MB allowed"
        results.append(Result(name, *figures, peak / allowed, 1, at_most=True))
        if rounds >= 20_000:
            early, late = (resident[int(share * len(resident))] for share in (0.2, 0.95))
            name = f"Client memory near the end of {rounds:,} rounds"
            figures = f"{late:.1f} MB", f"{early:.1f} MB after a fifth"
            results.append(Result(name, *figures, late / early, 1.02, at_most=True))
    return results
