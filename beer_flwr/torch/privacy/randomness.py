"""Draws from the operating system's secure generator. No seed or saved state can repeat them."""

import os

import numpy as np
import torch


def uniform(count: int) -> torch.Tensor:
    """Uniform draws in float64, strictly between 0 and 1."""
    words = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((words + 0.5) * 2.0**-52)


def normal(count: int) -> torch.Tensor:
    """Standard normal draws in float64, whose gaps are hidden once a sum is rounded to float32."""
    return torch.as_tensor(torch.special.ndtri(uniform(count)))
