"""Flower's metric records as the plain numbers of a run's report."""

from collections.abc import Mapping

from beer_flwr.report.rows import Metrics

# Beside those of the evaluate handler, which keep their names.
TRAINING, SERVER = "train/", "server/"


def numbers(record: Mapping[str, object], prefix: str = "") -> Metrics:
    """A list becomes `name[0]`, `name[1]` and so on."""
    flat: Metrics = {}
    for key, value in record.items():
        if isinstance(value, list):
            flat |= {f"{prefix}{key}[{index}]": float(each) for index, each in enumerate(value)}
        elif isinstance(value, int | float):
            flat[f"{prefix}{key}"] = float(value)
    return flat


def training_loss(metrics: Metrics) -> float | None:
    names = [name for name in metrics if "loss" in name.lower()]
    return metrics[min(names, key=lambda name: "train" not in name)] if names else None
