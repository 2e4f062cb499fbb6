"""The mode in which a user's `evaluate` gets the module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

Evaluate = Callable[[nn.Module], Mapping[str, float]]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, without gradients. Afterwards each part has its own mode again."""
    with torch.no_grad(), ExitStack() as undo:
        for part in model.modules():
            undo.callback(setattr, part, "training", part.training)
        model.eval()
        yield
