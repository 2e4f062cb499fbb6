"""Evaluating a module on held-out data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.data import SplitBatch

Evaluate = Callable[[nn.Module], Mapping[str, float]]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, without gradients. Afterwards each part has its own mode again."""
    with torch.no_grad(), ExitStack() as undo:
        for part in model.modules():
            undo.callback(setattr, part, "training", part.training)
        model.eval()
        yield


def score(
    model: nn.Module,
    device: torch.device,
    loader: Iterable[Any],
    loss_of: Callable[[Any, Any], torch.Tensor],
) -> dict[str, float]:
    """The mean loss, and the accuracy of a classifier."""
    loss = seen = right = labels = 0.0
    for batch in (SplitBatch.of(each, device) for each in loader):
        output, target = batch.on(model), batch.target
        loss += loss_of(output, target).item() * batch.size
        seen += batch.size
        if _are_class_scores(output, target):
            right += (output.argmax(1) == target).sum().item()
            labels += (target >= 0).sum().item()  # -100 marks a label to ignore
    if not seen:
        raise ConfigError("the `test` loader gives no batch.")
    return ({"accuracy": right / labels} if labels else {}) | {"loss": loss / seen}


def _are_class_scores(output: object, target: object) -> bool:
    """Whether they are scores and labels, in the shapes that cross_entropy takes."""
    return (
        isinstance(output, torch.Tensor)
        and isinstance(target, torch.Tensor)
        and not target.is_floating_point()
        and output.ndim > 1
        and output.shape[1] > 1
        and target.shape == output.shape[:1] + output.shape[2:]
    )
