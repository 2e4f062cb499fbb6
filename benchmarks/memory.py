"""The peak memory of a real client, and its growth with the run and the fleet. Needs Linux."""

import re
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.fleet import SYNTHETIC, deploy
from benchmarks.results import Result

VECTORS, BASE_MB = 5 + 3 * 2, 90
RUNS = {50_000: 20_000, 1_000_000: 100, 11_000_000: 40, 50_000_000: 10}  # parameters: rounds
MESH_SIZE, MESH_ROUNDS, MESH_NODES = 1_000_000, 20, (3, 32)


def memory_of(process: int | str) -> dict[str, float]:
    """In MB. Unlike getrusage's, this peak does not begin at the parent's."""
    status = Path(f"/proc/{process}/status").read_text()
    return {key: int(kb) * 1024e-6 for key, kb in re.findall(r"(Vm\w+):\s+(\d+) kB", status)}


def watch(size: int, rounds: int, topology: str, nodes: int = 3) -> tuple[float, list[float]]:
    """The highest peak among the clients, and the first one's resident memory over time, in MB."""
    settings = {"task.use": SYNTHETIC, "task.options.size": size, "training.rounds": rounds}
    peak, resident = 0.0, []
    with deploy(settings | {"fleet.nodes": nodes, "fleet.topology": topology}) as fleet:
        fleet.relay()
        clients = fleet.clients()
        while fleet.running(clients):
            for client in clients:
                with suppress(OSError, KeyError):  # it has just ended
                    memory = memory_of(client.pid)
                    peak = max(peak, memory["VmHWM"])
                    resident += [memory["VmRSS"]] * (client is clients[0])
            time.sleep(0.05)
    return peak, resident


def on_a_ring() -> list[Result]:
    results = []
    for size, rounds in RUNS.items():
        peak, resident = watch(size, rounds, "ring")
        allowed = 1.2 * VECTORS * 4e-6 * size + BASE_MB
        name = f"Client memory on a ring, {size:,} parameters"
        results.append(Result.within(name, peak, allowed, "{:.0f} MB".format))
        if rounds >= 20_000:
            early, late = (resident[int(share * len(resident))] for share in (0.2, 0.95))
            name = f"Client memory near the end of {rounds:,} rounds"
            figures = f"{late:.1f} MB", f"{early:.1f} MB after a fifth"
            results.append(Result(name, *figures, late / early, 1.02, at_most=True))
    return results


def on_the_mesh() -> Result:
    few, many = (watch(MESH_SIZE, MESH_ROUNDS, "complete", nodes)[0] for nodes in MESH_NODES)
    name = f"Client memory on a mesh of {MESH_NODES[1]}, {MESH_SIZE:,} parameters"
    figures = f"{many:.0f} MB", f"{few:.0f} MB on a mesh of {MESH_NODES[0]}"
    return Result(name, *figures, many / few, 1.05, at_most=True)


def measure() -> list[Result]:
    return [*on_a_ring(), on_the_mesh()]
