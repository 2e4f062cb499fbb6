"""How much of an update's energy, or of a step's, `lowrank` may hold back for a later round."""

import numpy as np

from beer_flwr.core.compressors import LOWRANK
from beer_flwr.core.compressors.lowrank import share_for
from beer_flwr.core.layout import Layout, Vector
from beer_flwr.flower.noise import is_mostly_noise

SMALL_MODEL = 2048  # values. Up to here, a model takes little more than the message around it

# The most that may be held back. A node trains from where its own backlog leads, but knows
# nothing of the server's.
_UP, _DOWN = 0.65, 0.55
_LEAST = 0.005  # that is always held back
_LEAST_PART = 0.2  # of `_UP` and `_DOWN`, whatever the model's course
_SETTLED = 9  # the round from which the most may be held back
_IN_NOISE = 0.35  # times as much. The weak directions of a noisy update have much of its signal
_CHEAP_BYTES = 2000  # a payload that is not worth shrinking further


def course(news: Vector, last_step: Vector) -> float:
    """The cosine between the model's newest move and a node's last step."""
    return float(np.dot(news, last_step) / (np.linalg.norm(news) * np.linalg.norm(last_step) or 1))


def of_an_update(round_: int, every: float, course: float) -> float:
    """The part of its update that a node may hold back.

    While the model goes straight on, what a node has not sent is progress that is missing.
    """
    return _UP * _patience(round_, every) * max(_LEAST_PART, 1 - max(0, course) ** 2)


def of_a_step(round_: int, every: float, course: float) -> float:
    """The part of a step to a node that the server may hold back.

    A model that turns back swings if the nodes follow it late. That happens when local training
    goes most of the way to its optimum in each round.
    """
    return _DOWN * _patience(round_, every) * max(_LEAST_PART, 1 + 3 * min(0, course))


def _patience(round_: int, every: float) -> float:
    """From 0 to 1, how much may be delayed for a node that takes part once in `every` rounds.

    What it is not sent, or does not send, stays missing for that long, and its steps are longer.
    The run may end in any round, and the shorter it is, the more does a delay cost.
    """
    return min(1, round_ / _SETTLED) ** 2 / every**3


def lowrank_for(layout: Layout, news: Vector, held_back: float) -> str:
    """The compressor that holds back at most that part. `news` is the vector without backlog."""
    held_back *= _IN_NOISE if is_mostly_noise(layout.views(news)) else 1
    held_back = min(held_back, 1 - share_for(8 * _CHEAP_BYTES / layout.size()))
    return f"{LOWRANK}:{100 - 100 * max(_LEAST, held_back):.1f}%"
