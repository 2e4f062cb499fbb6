"""Two real clients with 30 and 300 million values: the start, a late join, a restart and a pull.

The task fine-tunes layers of 3 million values, and its gradient costs one pass. It needs 17 GB.
"""

import subprocess
import time

import numpy as np
from safetensors.numpy import save_file

from benchmarks.commands import Cost, cost, growths
from benchmarks.fleet import BEER, deploy
from benchmarks.memory import memory_of
from benchmarks.results import Result

SMALL, LARGE, LAYER = 30_000_000, 300_000_000, (1000, 3000)


def starting_model(size: int) -> dict[str, np.ndarray]:
    layer = np.random.default_rng(0).standard_normal(LAYER, np.float32)
    return {str(number): layer for number in range(size // layer.size)}


class Layers:
    is_app = True  # Its gradient stands for a whole local training.
    num_examples = 1

    def __init__(self, node):
        self._size, self._target = node.options["size"], np.float32(node.index + 1)

    def initial_parameters(self):
        return starting_model(self._size)

    def gradient(self, parameters):
        return 1.0, {name: layer - self._target for name, layer in parameters.items()}


def costs(size: int) -> dict[str, Cost]:
    """A client's time is that until it trains, and its memory the peak of its first rounds."""
    settings = {"task.use": f"{__spec__.name}:Layers", "task.options.size": size}
    settings |= {"training.lr": 0.001, "training.rounds": 1000}
    settings |= {"fleet.nodes": 2, "fleet.min-nodes": 1, "fleet.grace": 3}
    with deploy(settings | {"fleet.aggregators": ["node-0"]}) as fleet:
        clients, admin = {}, fleet.folder / "admin"

        def enter(name: str) -> Cost:
            began, clients[name] = time.monotonic(), fleet.client(name)
            fleet.wait_for(name, "trains on")
            seconds = time.monotonic() - began
            fleet.wait_for(name, "is at round")
            return seconds, memory_of(clients[name].pid)["VmHWM"]

        relay = fleet.relay()
        figures = {"The start": enter("node-0"), "A late join": enter("node-1")}
        clients["node-1"].terminate()
        clients["node-1"].wait()
        figures["A restart"] = enter("node-1")
        figures["The relay"] = sum(relay.cpu_times()[:2]), memory_of(relay.pid)["VmHWM"]
        subprocess.run([*BEER, "stop", admin], check=True, capture_output=True)
        while fleet.running([*clients.values()]):
            time.sleep(0.1)
        save_file(starting_model(size), base := fleet.folder / "base.safetensors")
        figures["`beer pull`"] = cost("pull", admin, "--base", base, "--out", fleet.folder / "pull")
    return figures


def measure() -> list[Result]:
    return growths(costs(SMALL), costs(LARGE), "300 million values")
