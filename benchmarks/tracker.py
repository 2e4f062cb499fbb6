"""What sending the tracker less often costs a CNN and a language model. Needs torch.

python -m benchmarks.tracker
"""

from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks.fleet import ROOT, make_fleet
from benchmarks.results import markdown

FLEET = {
    "fleet.nodes": 6,
    "fleet.topology": "regular:3",
    "training.rounds": 24,
    "training.local-steps": 50,
}
TASKS = {
    "CNN, Dirichlet 0.3": {
        "task.use": f"{ROOT / 'clients/pytorch_client/task.py'}:make",
        "task.options.model": "cnn",
        "task.options.partition": "dirichlet:0.3",
        "training.lr": 0.05,
    },
    "Transformer": {
        "task.use": f"{ROOT / 'benchmarks/language_model.py'}:make",
        "training.lr": 0.3,
    },
}


def main() -> None:
    table = [["Model", "Tracker interval", "Upload", "Test loss", "Accuracy"]]
    for name, task in TASKS.items():
        for interval in (1, "auto"):
            run = Simulation(make_fleet(FLEET | task | {"training.tracker-interval": interval}))
            for _ in range(run.recipe.rounds):
                run.step()
            metrics = run.objectives.evaluate(0, run.mean_model())
            figures = f"{metrics['loss']:.3f}", f"{metrics['accuracy']:.1%}"
            upload = f"{run.traffic.sent.mean() / 1e6:.2f} MB"
            table.append([name, str(run.recipe.tracker_interval), upload, *figures])
    print(markdown(table))


if __name__ == "__main__":
    main()
