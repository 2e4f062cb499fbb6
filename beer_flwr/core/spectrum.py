"""The extreme eigenvalues of `I - W`, in memory that grows with nodes plus edges.

NumPy has no sparse eigensolver, and devices have no SciPy. Hence the Lanczos iteration here.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np

from beer_flwr.core.layout import Array

_MAX_DENSE_NODES = 500
_MAX_WORK = 1e9  # steps times (nodes + edges): some seconds. Past it, the gap is an upper bound


@dataclass(frozen=True)
class Spectrum:
    """The smallest nonzero and the largest eigenvalue of `I - W`."""

    gap: float
    lmax: float


def metropolis_spectrum(nodes: int, weights: Mapping[tuple[int, int], float]) -> Spectrum:
    """The spectrum of a connected graph with Metropolis weights on its edges."""
    if nodes == 1:
        return Spectrum(gap=1.0, lmax=1.0)
    a, b = np.array(list(weights)).T.copy()
    w = np.array(list(weights.values()))
    if nodes <= _MAX_DENSE_NODES:
        extremes = _dense(nodes, a, b, w)
    elif np.bincount(np.concatenate([a, b])).max() == 2:
        extremes = _ring_or_path(nodes, ring=len(w) == nodes)
    else:
        extremes = _iterated(nodes, a, b, w)
    # Rounded, so that the last bits of a LAPACK build cannot change a run.
    return Spectrum(*(float(f"{value:.6g}") for value in extremes))


def _dense(nodes: int, a: Array, b: Array, w: Array) -> tuple[float, float]:
    laplacian = np.zeros((nodes, nodes))
    laplacian[a, b] = laplacian[b, a] = -w
    np.fill_diagonal(laplacian, -laplacian.sum(axis=1))
    eigenvalues = np.linalg.eigvalsh(laplacian)
    return eigenvalues[1], eigenvalues[-1]


def _ring_or_path(nodes: int, *, ring: bool) -> tuple[float, float]:
    """The two eigenvalues in closed form. An iteration would take about a step for each node."""
    angle, last = (math.pi / nodes, nodes // 2) if ring else (math.pi / nodes / 2, nodes - 1)
    return 4 / 3 * math.sin(angle) ** 2, 4 / 3 * math.sin(last * angle) ** 2


def _iterated(nodes: int, a: Array, b: Array, w: Array) -> tuple[float, float]:
    def laplacian(z: Array) -> Array:
        flow = w * (z[a] - z[b])
        return np.bincount(a, flow, nodes) - np.bincount(b, flow, nodes)

    steps = _lanczos(laplacian, np.random.default_rng(0).normal(size=nodes))
    rows = list(islice(steps, 32))
    extremes = _extremes(rows)
    while len(rows) * (nodes + len(w)) < _MAX_WORK:
        rows += islice(steps, len(rows) // 2)
        before, extremes = extremes, _extremes(rows)
        if np.allclose(before, extremes, rtol=1e-7, atol=0):
            break
    return extremes


def _lanczos(times: Callable[[Array], Array], z: Array) -> Iterator[tuple[float, float]]:
    """The rows of a tridiagonal matrix whose extreme eigenvalues approach those of `times`.

    Each is its diagonal entry and the one to the left. The constant vector is left out.
    """
    previous, left = np.zeros_like(z), 0.0
    z = z - z.mean()
    z /= math.sqrt((z * z).sum())
    while True:
        following = times(z) - left * previous
        diagonal = float((following * z).sum())
        yield diagonal, left
        following -= diagonal * z
        following -= following.mean()
        left = math.sqrt((following * following).sum())
        if left < 1e-12:  # the graph has few distinct eigenvalues, and all are found
            return
        previous, z = z, following / left


def _extremes(rows: list[tuple[float, float]]) -> tuple[float, float]:
    mirrored = [(2 - diagonal, left) for diagonal, left in rows]
    return _smallest(rows), 2 - _smallest(mirrored)


def _smallest(rows: list[tuple[float, float]]) -> float:
    """The smallest eigenvalue of a tridiagonal matrix, by bisection.

    A shift is below every eigenvalue if it leaves all pivots positive.
    """
    low, high = 0.0, 2.0
    for _ in range(60):
        shift, pivot = (low + high) / 2, 1.0
        for diagonal, left in rows:
            pivot = diagonal - shift - left * left / pivot
            if pivot <= 0:
                break
        low, high = (shift, high) if pivot > 0 else (low, shift)
    return high
