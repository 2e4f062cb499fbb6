"""A loader's class labels, where they can be read without loading any example."""

from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from beer_flwr.torch.shared.data import indices_of


def count_labels(loader: object) -> dict[int, int] | None:
    """How many examples have each label, or None if that is not known."""
    if isinstance(loader, DataLoader) and (indices := indices_of(loader)) is not None:
        with suppress(TypeError, ValueError, IndexError, RuntimeError):
            labels = _labels(Subset(loader.dataset, indices))
            if labels.ndim == 1 and not labels.is_floating_point():
                return Counter(labels.tolist())
    return None


def _labels(data: Any) -> torch.Tensor:
    if isinstance(data, Subset):
        return _labels(data.dataset)[torch.as_tensor(data.indices)]
    if isinstance(data, ConcatDataset):
        return torch.cat([_labels(part) for part in data.datasets])
    if isinstance(data, TensorDataset) and data.tensors[1:]:
        return data.tensors[-1]
    return torch.as_tensor(getattr(data, "targets", None))  # as in torchvision
