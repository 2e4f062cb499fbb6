"""Which way a metric is better, and which metric ranks models. Its name is all that tells."""

import re
from collections.abc import Iterable
from typing import Literal

_WORSE: dict[Literal["lowest", "highest"], str] = {
    "highest": r"loss|err(or)?|norm|perplexity|ppl|r?mse|mae|nll|entropy|dist(ance)?|gap|[wc]er",
    "lowest": r"acc|accuracy|auc|auroc|f1|precision|recall|reward|bleu|m?iou|dice|r2|psnr|ssim",
}


def worst_end(metric: str) -> Literal["lowest", "highest"] | None:
    """Which end of the nodes' range is the worst, if the metric's name says so."""
    words = _words(metric)
    ends = (end for end, known in _WORSE.items() if any(re.fullmatch(known, w) for w in words))
    return next(ends, None)


def ranking_metric(metrics: Iterable[str]) -> str | None:
    """The one to rank models by: the first score, such as accuracy, or else the first error."""
    return min(filter(worst_end, metrics), key=lambda m: worst_end(m) != "lowest", default=None)


def is_held_out(metric: str) -> bool:
    return not {"train", "training"} & set(_words(metric))


def _words(metric: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower())
