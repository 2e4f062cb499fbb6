"""What compression costs under differential privacy, on Fashion-MNIST with ten nodes at epsilon 3.

No seed fixes the noise, so the figures change a little from one measurement to the next.
"""

import warnings
from statistics import fmean

from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import ROOT, SEEDS, Settings, make_fleet, qualified
from benchmarks.results import Result, size

FLEET = ROOT / "clients" / "pytorch_client" / "fleet.toml"
EPSILON, DELTA, MOST_POINTS = 3.0, 1e-5, 2
COMMON = {"privacy.epsilon": EPSILON, "task.options.batch-size": 128, "task.options.lr": 1.5}
DEFAULTS, UNCOMPRESSED = "defaults", "uncompressed"
LINES: dict[str, Settings] = {UNCOMPRESSED: {"compressor": "none"}, DEFAULTS: {}}
LOW = {"`lowrank:30%`": {"compressor": "lowrank:30%"}}
WORKS: dict[str, tuple[Settings, dict[str, Settings]]] = {
    "SGD, one class a node": (
        {"rounds": 300},
        LINES | LOW | {"`beer`, `regular:4`": {"fleet.topology": "regular:4"}},
    ),
    "Adam, batches of 1,024": (
        {"rounds": 60, "task.options.optimizer": "adam", "task.options.lr": 0.01}
        | {"task.options.batch-size": 1024},
        LINES | LOW,
    ),
    "10 local steps, Dirichlet 0.3": (
        {"rounds": 30, "local-steps": 10, "task.options.partition": "dirichlet:0.3"},
        LINES | LOW,
    ),
}


def run(settings: Settings) -> tuple[float, float, float]:
    """The accuracy in percent, a node's upload, and how far any epsilon is from Opacus's."""
    fleet = Simulation(make_fleet(qualified(COMMON | settings), FLEET))
    for _ in range(fleet.recipe.last_round):
        fleet.step()
    gaps = []
    for index in range(len(fleet.fleet.names)):
        spent = fleet.result(index)["health"].epsilon
        assert spent and 0.99 * EPSILON < spent <= EPSILON
        gaps.append(abs(spent - by_opacus(fleet.result(index)["privacy_history"])))
    accuracy = fleet.objectives.evaluate(0, fleet.mean_model())["accuracy"]
    return 100 * accuracy, fleet.traffic.sent.mean(), max(gaps)


def by_opacus(history: list[tuple[float, float, int]]) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = history
    with warnings.catch_warnings(action="ignore"):
        return accountant.get_epsilon(DELTA)


def measure() -> list[Result]:
    results, gaps = [], []
    for name, (work, lines) in WORKS.items():
        table, means = [["", "Accuracy, by run", "Mean", "Upload"]], {}
        for label, line in lines.items():
            accuracies, sent, own = zip(
                *(run(work | line | {"seed": s}) for s in SEEDS), strict=True
            )
            means[label], gaps = fmean(accuracies), [*gaps, *own]
            each = ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)
            table.append([label, each, f"{means[label]:.1f}%", size(fmean(sent))])
        lost, text = means[UNCOMPRESSED] - means[DEFAULTS], "{:.1f} points".format
        title = f"Accuracy lost to compression at epsilon 3: {name}"
        results.append(Result.within(title, lost, MOST_POINTS, text, table))
    title = "Reported epsilon less that of Opacus's accountant"
    return [*results, Result.within(title, max(gaps), 1e-9, "{:.1g}".format)]
