"""Weighted means of the nodes' models and of their metrics."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

import numpy as np

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array
from beer_flwr.report.rows import Metrics


def mean_model(
    models: Iterable[Mapping[str, Array]], weights: Sequence[float] = ()
) -> tuple[dict[str, Array], float]:
    """The mean of the float tensors, with the first model's integer ones, and the disagreement.

    That is the root mean square distance of the models from their mean, over the mean's norm.
    Only one model is needed in memory at a time. Without any weight, all count alike.
    """
    iterator = iter(models)
    first = dict(next(iterator))
    mean = {
        key: np.array(array, np.float64)
        for key, array in first.items()
        if array.dtype.kind == "f" and is_finite(array)  # one with infinities is a mask
    }
    shares = iter(weights if any(weights) else repeat(1.0))
    seen, spread = next(shares), 0.0
    for model, share in zip(iterator, shares, strict=False):
        for key in first.keys() - model.keys():  # a node keeps it to itself
            del first[key]
            mean.pop(key, None)
        seen += share
        for key, average in mean.items() if share else ():
            offset = model[key] - average  # Welford's update leaves equal tensors as they are
            average += offset * (share / seen)
            spread += float(np.vdot(offset, offset)) * share * (seen - share) / seen
    norm = sum(float(np.vdot(average, average)) for average in mean.values())
    tensors = first | {key: average.astype(first[key].dtype) for key, average in mean.items()}
    return tensors, (spread / seen / norm) ** 0.5 if norm else 0.0


def mean_metrics(metrics: Sequence[Metrics], weights: Sequence[float]) -> Metrics:
    """Each metric's mean over the nodes that have it. A value that all share is kept exactly."""
    mean = {}
    for key in dict.fromkeys(key for each in metrics for key in each):
        values, shares = zip(
            *((each[key], w) for each, w in zip(metrics, weights, strict=True) if key in each),
            strict=True,
        )
        agreed = len(set(values)) == 1
        counted = shares if any(shares) else None
        mean[key] = values[0] if agreed else float(np.average(values, weights=counted))
    return mean
