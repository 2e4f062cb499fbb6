"""Finds a matrix's leading directions by power steps."""

from typing import NamedTuple

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.layout import Vector

_NEGLIGIBLE = 1e-12  # of the largest eigenvalue. Below it, float32 products hold only noise


class Leading(NamedTuple):
    """One entry or row for each direction, the strongest first."""

    directions: Vector  # orthonormal
    strengths: Vector  # estimates of the singular values
    coefficients: Vector  # along the directions before the last step


def starting_directions(
    earlier: Vector | None, rank: int, length: int, seed: random.Seeds
) -> Vector:
    """Those of an earlier round, and random ones for the rest."""
    known = np.empty((0, length), np.float32) if earlier is None else earlier[:rank]
    fresh = (random.uniform(seed, (rank - len(known)) * length) - 0.5) * (12 / length) ** 0.5
    return np.concatenate([known, fresh.reshape(-1, length)], dtype=np.float32)


def leading(matrix: Vector, directions: Vector, steps: int) -> Leading | None:
    """Along the matrix's first axis. A row of zeros gets exact zeros. None if nothing is found."""
    for _ in range(steps):
        coefficients = directions @ matrix
        images = (matrix @ coefficients.T).astype(np.float64)
        values, vectors = np.linalg.eigh(images.T @ images)
        count = np.count_nonzero(values > max(values[-1] * _NEGLIGIBLE, 0))
        if not count:
            return None
        values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
        directions = ((vectors / np.sqrt(values)).T @ images.T).astype(np.float32)
    return Leading(directions, (values**0.25).astype(np.float32), coefficients)
