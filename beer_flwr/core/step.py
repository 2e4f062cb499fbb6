"""The BEER step. Its arrays hold one node, or a whole fleet along a leading axis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.compressors import Compressor, Payload, make_compressor
from beer_flwr.core.layout import Layout, Model, Vector, is_finite
from beer_flwr.core.random import Seeds
from beer_flwr.core.recipe import CLOSING_GAMMA, Recipe
from beer_flwr.errors import DivergedError

Descend = Callable[[Vector, Vector], None]
"""Moves `x` in place against the direction `v`, which it may overwrite."""


def sgd(lr: float) -> Descend:
    def descend(x: Vector, v: Vector) -> None:
        v *= np.float32(lr)
        x -= v

    return descend


@dataclass(frozen=True)
class Delta:
    """What a node publishes in one round."""

    round: int
    q_h: Payload
    q_g: Payload | None
    buffers: Vector


class Neighbourhood(Protocol):
    """The neighbours' public state after the previous round."""

    def mix_model(self, h: Vector) -> Vector:
        """A new vector: `sum(w_j * (h_j - h))`."""

    def mix_buffers(self, buffers: Vector) -> Vector:
        """A new vector: `sum(w_j * (b_j - b))`."""

    def advance_flows(self, g: Vector, gamma: float) -> Vector:
        """Adds `gamma * w_j * (g_j - g)` to each link's flow, and returns the flows' sum anew."""


class Compressors:
    """The compressors of a run, by round."""

    def __init__(self, recipe: Recipe, layout: Layout) -> None:
        self._training_rounds = recipe.rounds
        self.training = make_compressor(recipe.compressor, layout)
        self.closing = make_compressor(recipe.closing_compressor, layout)

    def __getitem__(self, round_: int) -> Compressor:
        return self.training if round_ <= self._training_rounds else self.closing


class Learner:
    """A model, its gradient average `m`, and the public copies `h` (of `x`) and `g` (of `v`).

    It updates `model` in place. After a DivergedError it is of no further use.
    """

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        model: Model,
        *,
        momentum: float,
        seeds: Seeds,
        round_: int = 0,
    ) -> None:
        self.recipe = recipe
        self.compressors = Compressors(recipe, layout)
        self.model = model
        self.round = round_  # the last one published
        self.m: Vector | None = None
        self.h = model.x.copy()
        self.g = np.zeros(model.x.shape if recipe.tracking else 0, np.float32)
        self.public_buffers = model.buffers.copy()
        self._momentum = momentum
        self._seeds = seeds

    def train(self, neighbours: Neighbourhood, gradient: Vector, descend: Descend) -> Delta:
        """One training round. It takes over `gradient`, which was computed at `model.x`."""
        with np.errstate(over="ignore", invalid="ignore"):
            first = self.m is None
            if self.m is None or not self._momentum:
                self.m = gradient
            else:
                gradient *= np.float32(1 - self._momentum)
                self.m *= np.float32(self._momentum)
                self.m += gradient

            q_g = None
            if self.recipe.tracking:
                v = neighbours.advance_flows(self.g, self.recipe.gamma)
                v += self.m
                if not first:
                    q_g = self._follow(self.g, v, stream=1)
            else:
                v = self.m.copy()
            descend(self.model.x, v)
            del v  # one vector less at the peak
            return self._publish(neighbours, self.recipe.gamma, q_g)

    def gossip(self, neighbours: Neighbourhood) -> Delta:
        """One closing round, which only draws the models together."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self._publish(neighbours, CLOSING_GAMMA, None)

    def _publish(self, neighbours: Neighbourhood, gamma: float, q_g: Payload | None) -> Delta:
        model = self.model
        model.x += np.float32(gamma) * neighbours.mix_model(self.h)
        if model.buffers.size:
            model.buffers += np.float32(gamma) * neighbours.mix_buffers(model.buffers)
            _require_finite(model.buffers)
            self.public_buffers = model.buffers.copy()
        q_h = self._follow(self.h, model.x, stream=0)
        self.round += 1
        return Delta(self.round, q_h, q_g, self.public_buffers)

    def _follow(self, public: Vector, private: Vector, stream: int) -> Payload:
        """EF21: send the compressed difference, and move the copy by exactly what was sent."""
        compressor = self.compressors[self.round + 1]
        seeds = random.outputs(self._seeds, 1, skip=2 * self.round + stream)[..., 0]
        payload = compressor.encode(_require_finite(private - public), seeds)
        public += compressor.decode(payload)
        _require_finite(public)
        return payload


def _require_finite(values: Vector) -> Vector:
    if not is_finite(values):
        raise DivergedError("its model is no longer finite")
    return values


def diverged(name: str, round_: int, symptom: object, recipe: Recipe, lr: str) -> DivergedError:
    """The full message for the user. `lr` names the learning rate where the user sets it."""
    return DivergedError(
        f"{name} diverged in round {round_}: {symptom}. Lower {lr}; "
        f"if that does not help, lower training.gamma (now {recipe.gamma:.3g})."
    )
