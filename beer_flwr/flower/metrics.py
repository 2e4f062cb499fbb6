"""Flower's metric records as the plain numbers of a run's report."""

from collections.abc import Mapping
from numbers import Real

from beer_flwr.report.rows import Metrics

# Beside those of the evaluate handler, which keep their names.
TRAINING, SERVER = "train/", "server/"


def numbers(record: Mapping[str, object], prefix: str = "") -> Metrics:
    """A list becomes `name[0]`, `name[1]` and so on. Text is left out."""
    flat: Metrics = {}
    for key, value in record.items():
        if isinstance(value, list):
            flat |= numbers({f"{key}[{index}]": each for index, each in enumerate(value)}, prefix)
        elif isinstance(value, Real):
            flat[f"{prefix}{key}"] = float(value)
    return flat


def training_loss(metrics: Metrics) -> float | None:
    names = [name for name in metrics if "loss" in name.lower()]
    return metrics[min(names, key=lambda name: "train" not in name)] if names else None
