"""What a report can tell about a task's metrics, whose names are all that it knows of them."""

from collections.abc import Iterable

from beer_flwr.core.metrics import ranking_metric as ranking_metric
from beer_flwr.core.metrics import worst_end as worst_end
from beer_flwr.report.rows import Evaluation


def worst(evaluation: Evaluation, metric: str) -> float | None:
    end = worst_end(metric)
    return getattr(evaluation, end).get(metric) if end else None


def metric_names(evaluations: Iterable[Evaluation]) -> list[str]:
    """In the task's order, but with a score such as accuracy first."""
    names = dict.fromkeys(name for evaluation in evaluations for name in evaluation.mean)
    return sorted(names, key=lambda name: worst_end(name) != "lowest")
