"""What each delta of a round counts for: `weigh` and `buffers` of section 17."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beer_flwr.conformance.client.mirror import Delta, f32
from beer_flwr.conformance.client.sizes import value_of
from beer_flwr.core.layout import Vector
from beer_flwr.wire import beer_pb2 as pb

Usual = tuple[float, float, float]  # S, L and N


@dataclass(frozen=True)
class Vote:
    """One member's, in one round."""

    delta: Delta
    n: float
    kept: float
    strikes: int


def weigh(
    recipe: pb.Recipe, phi: float, deltas: Sequence[Delta], strikes: Sequence[int], old: Usual
) -> tuple[list[Vote], Usual]:
    weights = [delta.n if recipe.weigh_examples else float(delta.n > 0) for delta in deltas]
    active = [(d, n) for d, n in zip(deltas, weights, strict=True) if d.size and n]
    size = _typical([value_of(delta.size) for delta, _ in active])
    length = _typical([value_of(delta.length) for delta, _ in active])
    weight = _typical([n for _, n in active])
    if not size:
        size, length, weight = min(2 * old[0], 2.0**127), min(2 * old[1], 2.0**127), old[2]
    most, votes = 3 if recipe.long_rounds else 20, []
    for delta, n, count in zip(deltas, weights, strikes or [0] * len(deltas), strict=True):
        allowance = math.sqrt(max(1, n / weight)) if weight else 1
        limit, own = recipe.guard * max(size * phi, length) * allowance, value_of(delta.length)
        kept = (limit / own) * (limit / own) if 0 < limit < own else 1
        after = max(0, count - 1) if kept >= 0.5 else count + 1 if count + 1 < most else 2 * most
        votes.append(Vote(delta, n, kept, after) if after < most else Vote(delta, 0, 0, after))
    return votes, (size, length, weight)


def shares_of(votes: Sequence[Vote]) -> list[float]:
    total = 0.0
    for vote in votes:
        total += vote.n
    return [vote.n / total if total else 0 for vote in votes]


def buffers(recipe: pb.Recipe, votes: Sequence[Vote], b: Vector) -> Vector:
    given = [(vote, float(abs(vote.delta.b).max(initial=0))) for vote in votes if vote.delta.q.size]
    most = 100 * _typical([peak for _, peak in given]) if recipe.guard else 0
    counted = [vote for vote, peak in given if vote.n and vote.kept == 1 and not 0 < most < peak]
    mean = np.zeros(b.size)
    for vote, share in zip(counted, shares_of(counted), strict=True):
        mean = mean + share * vote.delta.b.astype(float)
    return mean.astype(f32) if counted else b


def _typical(values: Sequence[float]) -> float:
    return sorted(values)[len(values) // 2] if len(values) >= 3 else 0
