"""Fitting one line to measurements that stay on their devices. Copy this folder and change it."""

from pathlib import Path

import numpy as np
from measurements import read_table

from beer_flwr.tasks import NodeInfo

TRUE_WEIGHTS = np.array([2.0, -1.0, 0.5])
TRUE_BIAS = 3.0


def make(node: NodeInfo) -> "Regression":
    """Called once on each node. The option `data` names a CSV file: features, then the target."""
    rng = np.random.default_rng([node.seed, node.index])
    if "data" in node.options:
        rows = read_table(Path(node.options["data"]))
        return Regression(rows[:, :-1], rows[:, -1], rng)
    # Made-up data, in which each node sees only a narrow range of inputs.
    features = rng.normal(size=3) + 0.3 * rng.normal(size=(200, 3))
    return Regression(features, features @ TRUE_WEIGHTS + TRUE_BIAS + rng.normal(0, 0.1, 200), rng)


class Regression:
    def __init__(self, features: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> None:
        self.features, self.targets, self.rng = features, targets, rng
        self.num_examples = len(targets)

    def initial_parameters(self) -> dict[str, np.ndarray]:
        return {"weights": np.zeros(self.features.shape[1]), "bias": np.zeros(())}

    def gradient(self, parameters: dict[str, np.ndarray]) -> tuple[float, dict[str, np.ndarray]]:
        batch = self.rng.integers(self.num_examples, size=32)
        errors = self._errors(parameters, batch)
        gradients = {"weights": errors @ self.features[batch] / len(batch), "bias": errors.mean()}
        return float(np.mean(errors**2) / 2), gradients

    def evaluate(self, parameters: dict[str, np.ndarray]) -> dict[str, float]:
        return {"rmse": float(np.sqrt(np.mean(self._errors(parameters, slice(None)) ** 2)))}

    def _errors(self, parameters: dict[str, np.ndarray], rows: np.ndarray | slice) -> np.ndarray:
        predictions = self.features[rows] @ parameters["weights"] + parameters["bias"]
        return predictions - self.targets[rows]
