"""What a report can tell about a task's metrics, whose names are all that it knows of them."""

import re
from collections.abc import Iterable
from typing import Literal

from beer_flwr.report.rows import Evaluation

_WORSE: dict[Literal["lowest", "highest"], str] = {
    "highest": r"loss|err(or)?|norm|perplexity|ppl|r?mse|mae|nll|entropy|dist(ance)?|gap|[wc]er",
    "lowest": r"acc|accuracy|auc|auroc|f1|precision|recall|reward|bleu|m?iou|dice|r2|psnr|ssim",
}


def worst_end(metric: str) -> Literal["lowest", "highest"] | None:
    """Which end of the nodes' range is the worst, if the metric's name says so."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower())
    ends = (end for end, known in _WORSE.items() if any(re.fullmatch(known, w) for w in words))
    return next(ends, None)


def worst(evaluation: Evaluation, metric: str) -> float | None:
    end = worst_end(metric)
    return getattr(evaluation, end).get(metric) if end else None


def ranking_metric(metrics: Iterable[str]) -> str | None:
    """The one to rank models by: the first score, such as accuracy, or else the first error."""
    return min(filter(worst_end, metrics), key=lambda m: worst_end(m) != "lowest", default=None)


def metric_names(evaluations: Iterable[Evaluation]) -> list[str]:
    """In the task's order, but with a score such as accuracy first."""
    names = dict.fromkeys(name for evaluation in evaluations for name in evaluation.mean)
    return sorted(names, key=lambda name: worst_end(name) != "lowest")
