"""Round time when the gradient and the way from node to node take 100 ms each."""

from benchmarks.fleet import SYNTHETIC, deploy
from benchmarks.results import Result

SECONDS, ROUNDS = 0.1, 100


def measure() -> list[Result]:
    settings = {
        "task.use": SYNTHETIC,
        "task.options.size": 50_000,
        "task.options.seconds": SECONDS,
        "fleet.nodes": 4,
        "fleet.topology": "ring",
        "training.rounds": ROUNDS,
        "training.consensus-rounds": 0,
    }
    with deploy(settings, delay=SECONDS / 2) as fleet:  # up to the relay, and down again
        each = max(summary.seconds for summary in fleet.train()) / ROUNDS
    name = "Round time on a ring, gradient and network 100 ms each"
    return [Result(name, f"{each * 1e3:.0f} ms", "100 ms", each / SECONDS, 1.2, at_most=True)]
