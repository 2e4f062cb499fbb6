"""Finds a matrix's leading directions by power steps from the last round's."""

from typing import NamedTuple

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.compressors.lowrank.bands import Bands
from beer_flwr.core.compressors.lowrank.parts import Hints
from beer_flwr.core.layout import Vector

_FRESH = 2  # random directions, which find what is orthogonal to all of the last round's
_SAMPLED = 4  # directions, whose coefficients show how smooth the longer side is
_NEGLIGIBLE = 1e-12  # of the largest eigenvalue. Below it, float32 products hold only noise


class LeadingDirections(NamedTuple):
    """A matrix's leading directions, with an entry or a row for each, the strongest first."""

    directions: Vector  # orthonormal
    strengths: Vector  # estimates of the singular values
    coefficients: Vector  # along only the first few directions, before the last step


def find(
    name: str, matrix: Bands, share: float, seed: random.Seeds, hints: Hints
) -> LeadingDirections | None:
    """The matrix's leading directions along its shorter side, or None if it has none.

    A line of zeros gets exact zeros in every direction.
    """
    length = min(matrix.shape)
    known, used = hints.pop(f"directions/{name}", None), hints.get(f"rank/{name}")
    if known is None or used is None:
        known, rank, steps = np.empty((0, length), np.float32), int(8 + 120 * share**3), 3
    else:
        rank, steps = 3 * int(used) // 2 + 5, 1
    rank = min(rank, matrix.shape.max_rank)
    known = known[: rank - _FRESH]
    fresh = (random.uniform(seed, (rank - len(known)) * length) - 0.5) * (12 / length) ** 0.5
    start = np.concatenate([known, fresh.reshape(-1, length)], dtype=np.float32)
    leading = _power_steps(matrix, start, steps)
    if leading:
        hints[f"directions/{name}"] = leading.directions
    return leading


def note_rank(name: str, rank: int, hints: Hints) -> None:
    """Notes how many directions were sent. The next round looks for somewhat more."""
    hints[f"rank/{name}"] = np.array(rank)


def _power_steps(matrix: Bands, directions: Vector, steps: int) -> LeadingDirections | None:
    short = int(matrix.shape.is_tall)
    for _ in range(steps):
        coefficients = matrix.times(directions, short)
        images = matrix.times(coefficients, 1 - short).astype(np.float64)
        values, vectors = np.linalg.eigh(images @ images.T)
        count = np.count_nonzero(values > max(values[-1] * _NEGLIGIBLE, 0))
        if not count:
            return None
        values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
        directions = ((vectors / np.sqrt(values)).T @ images).astype(np.float32)
    return LeadingDirections(
        directions, (values**0.25).astype(np.float32), coefficients[:_SAMPLED].copy()
    )
