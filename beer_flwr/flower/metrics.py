"""Flower's metrics as the plain numbers of a run's report."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

from flwr.server import History
from flwr.serverapp.strategy import Result

from beer_flwr.report.rows import Metrics

# Prefixes for the metrics of the train handler and of `evaluate_fn`. The evaluate handler has none.
TRAINING, SERVER = "train/", "server/"


def numbers(record: Mapping[str, object], prefix: str = "") -> Metrics:
    """A record's numbers. Those of a list are named `name[0]`, and of a dict `name/key`."""
    flat: Metrics = {}
    for key, value in record.items():
        if isinstance(value, list | tuple):
            flat |= numbers({f"{key}[{index}]": each for index, each in enumerate(value)}, prefix)
        elif isinstance(value, Mapping):
            flat |= numbers(value, f"{prefix}{key}/")
        elif isinstance(value, Real):
            flat[f"{prefix}{key}"] = float(value)
    return flat


def training_loss(metrics: Metrics) -> float | None:
    """The finite metric with "loss" in its name, preferably one with "train" too."""
    names = [name for name in metrics if "loss" in name.lower() and math.isfinite(metrics[name])]
    return metrics[min(names, key=lambda name: "train" not in name)] if names else None


def by_round(record: Result | History) -> dict[int, Metrics]:
    """The metrics that a strategy of either API has aggregated."""
    rounds: defaultdict[int, Metrics] = defaultdict(dict)
    if isinstance(record, Result):
        for prefix, records in (
            ("", record.evaluate_metrics_clientapp),
            (SERVER, record.evaluate_metrics_serverapp),
            (TRAINING, record.train_metrics_clientapp),
        ):
            for round_, metrics in records.items():
                rounds[round_] |= numbers(metrics, prefix)
        return rounds
    kinds: dict[str, dict[str, Any]] = {
        "": {"loss": record.losses_distributed, **record.metrics_distributed},
        SERVER: {"loss": record.losses_centralized, **record.metrics_centralized},
        TRAINING: record.metrics_distributed_fit,
    }
    for prefix, name in ((kind, name) for kind in kinds for name in kinds[kind]):
        for round_, value in kinds[prefix][name]:
            rounds[round_] |= numbers({name: value}, prefix)
    return rounds
