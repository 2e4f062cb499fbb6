"""What each tuned default, and topsign, does for a CNN and for a language model. Needs torch.

python -m benchmarks.defaults
"""

import os
from itertools import product

from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import ROOT, Settings, make_fleet
from benchmarks.results import markdown
from benchmarks.upload import HALF, workers

FLEET = {"fleet.nodes": 6, "fleet.topology": "regular:3"}
CNN = {"task.use": f"{ROOT / 'clients/pytorch_client/task.py'}:make", "task.options.model": "cnn"}
TRANSFORMER = {"task.use": f"{ROOT / 'benchmarks/language_model.py'}:make"}

TOPSIGN = {HALF: {"training.compressor": HALF}}

SHORT = {"training.rounds": 400}
SHORT_TASKS = {
    "CNN, one class a node": CNN | SHORT | {"training.lr": 0.15},
    "Transformer": TRANSFORMER | SHORT | {"training.lr": 2},
}
SHORT_VARIANTS = {"the defaults": {}, "damping 0": {"training.damping": 0}} | TOPSIGN

LONG = {"training.rounds": 24, "training.local-steps": 50}
MILD_SKEW = {"task.options.partition": "dirichlet:0.3"}
LONG_TASKS = {
    "CNN, Dirichlet 0.3, long rounds": CNN | LONG | MILD_SKEW | {"training.lr": 0.05},
    "Transformer, long rounds": TRANSFORMER | LONG | {"training.lr": 0.3},
}
LONG_VARIANTS = {
    "the defaults": {},
    "tracker-interval 1": {"training.tracker-interval": 1},
    "outer-lr 1": {"training.outer-lr": 1},
} | TOPSIGN


def figures(settings: Settings) -> list[str]:
    run = Simulation(make_fleet(FLEET | settings))
    for _ in range(run.recipe.rounds):
        run.step()
    metrics = run.objectives.evaluate(0, run.mean_model())
    upload = f"{run.traffic.sent.mean() / 1e6:.2f} MB"
    return [upload, f"{metrics['loss']:.3f}", f"{metrics['accuracy']:.1%}"]


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    runs = {
        (name, label): task | variant
        for tasks, variants in ((SHORT_TASKS, SHORT_VARIANTS), (LONG_TASKS, LONG_VARIANTS))
        for (name, task), (label, variant) in product(tasks.items(), variants.items())
    }
    with workers() as pool:
        results = zip(runs, pool.map(figures, runs.values()), strict=True)
        rows = [[*key, *numbers] for key, numbers in results]
    print(markdown([["Model", "With", "Upload", "Test loss", "Accuracy"], *rows]))


if __name__ == "__main__":
    main()
