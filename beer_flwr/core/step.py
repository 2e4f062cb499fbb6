"""The BEER step. Its arrays hold one node, or a whole fleet along a leading axis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from beer_flwr.core import kernels, random
from beer_flwr.core.compressors import Compressor, Payload, make_compressor
from beer_flwr.core.layout import Layout, Model, Vector, is_finite
from beer_flwr.core.random import Seeds
from beer_flwr.core.recipe import CLOSING_GAMMA, Recipe
from beer_flwr.errors import DivergedError, PayloadError

NOT_FINITE = "its model is no longer finite"

Descend = Callable[[Vector, Vector], None]
"""Moves `x` in place against the direction `v`, which it may overwrite."""


def sgd(lr: float) -> Descend:
    """It leaves `v` as it is."""

    def descend(x: Vector, v: Vector) -> None:
        if kernels.compiled:
            kernels.compiled.descend(x, v, lr)
        else:
            x -= np.float32(lr) * v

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

    def pull_model(self, x: Vector, h: Vector, gamma: float, /) -> None:
        """Adds `gamma * sum(w_j * (h_j - h))` to `x`."""

    def pull_tracker(self, v: Vector, g: Vector, factor: float, /) -> None:
        """Adds `factor * sum(w_j * (g_j - g))` to `v`."""

    def mix_buffers(self, buffers: Vector) -> Vector:
        """A new vector: `sum(w_j * (b_j - b))`."""

    def advance_flows(self, v: Vector, g: Vector, gamma: float) -> None:
        """Adds `gamma * w_j * (g_j - g)` to each link's flow, and then the flows' sum to `v`."""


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
        self.m: Vector | None = None  # empty without momentum
        self.h = model.x.copy()
        self.g = np.zeros(model.x.shape if recipe.tracking else 0, np.float32)
        self.public_buffers = model.buffers.copy()
        self.damping = recipe.node_damping(momentum)
        self._momentum = momentum
        self._seeds = seeds

    def train(self, neighbours: Neighbourhood, gradient: Vector, descend: Descend) -> Delta:
        """One training round. It takes over `gradient`, which was computed at `model.x`."""
        with np.errstate(over="ignore", invalid="ignore"):
            first, v = self.m is None, gradient
            if self.recipe.outer_lr not in (0, 1):
                v *= np.float32(self.recipe.outer_lr)
            self._average(v)
            q_g = self._track(neighbours, v, first) if self.recipe.tracking else None
            descend(self.model.x, v)
            return self._publish(neighbours, self.recipe.gamma, q_g)

    def gossip(self, neighbours: Neighbourhood) -> Delta:
        """One closing round, which only draws the models together."""
        self.m = None  # its memory makes up for the larger payloads
        with np.errstate(over="ignore", invalid="ignore"):
            return self._publish(neighbours, CLOSING_GAMMA, None)

    def _track(self, neighbours: Neighbourhood, v: Vector, first: bool) -> Payload | None:
        """Turns `v` from `m` into the tracker, which `g` follows, and then into the direction."""
        recipe, q_g = self.recipe, None
        gamma = recipe.gamma * recipe.sends_tracker(self.round)  # a stale `g` pulls only once
        neighbours.advance_flows(v, self.g, gamma)
        if recipe.sends_tracker(self.round + 1) and not first:
            q_g = self._encode_lag(self.g, v, stream=1)
        if gamma and self.damping:
            neighbours.pull_tracker(v, self.g, self.damping * gamma)
        if q_g is not None:
            self._apply(self.g, q_g)
        return q_g

    def _average(self, gradient: Vector) -> None:
        """Takes the gradient into `m`, and overwrites it with `m`."""
        if self.m is None and self._momentum and self.damping:
            self.m = np.zeros_like(gradient)  # so that it grows no faster than the flows can
        if self.m is None:
            self.m = gradient.copy() if self._momentum else np.zeros(0, np.float32)
        elif self._momentum and kernels.compiled:
            kernels.compiled.average(self.m, gradient, self._momentum)
        elif self._momentum:
            gradient *= np.float32(1 - self._momentum)
            self.m *= np.float32(self._momentum)
            self.m += gradient
            gradient[...] = self.m

    def _publish(self, neighbours: Neighbourhood, gamma: float, q_g: Payload | None) -> Delta:
        model = self.model
        neighbours.pull_model(model.x, self.h, gamma)
        if model.buffers.size:
            model.buffers += np.float32(gamma) * neighbours.mix_buffers(model.buffers)
            if not is_finite(model.buffers):
                raise DivergedError(NOT_FINITE)
            self.public_buffers = model.buffers.copy()
        q_h = self._encode_lag(self.h, model.x, stream=0)
        self._apply(self.h, q_h)
        self.round += 1
        return Delta(self.round, q_h, q_g, self.public_buffers)

    def _encode_lag(self, public: Vector, private: Vector, stream: int) -> Payload:
        compressor, seeds = self.compressors[self.round + 1], self._seeds
        if compressor.draws:
            seeds = random.outputs(seeds, 1, skip=2 * self.round + stream)[..., 0]
        payload = compressor.encode_lag(public, private, seeds)
        if payload is None:
            raise DivergedError(NOT_FINITE)
        return payload

    def _apply(self, public: Vector, payload: Payload) -> None:
        """EF21: a public copy moves by exactly what is sent."""
        try:
            self.compressors[self.round + 1].add(public, payload)
        except PayloadError:
            raise DivergedError(NOT_FINITE) from None


def diverged(name: str, round_: int, symptom: object, recipe: Recipe, lr: str) -> DivergedError:
    """The full message for the user. `lr` names the learning rate where the user sets it."""
    return DivergedError(
        f"{name} diverged in round {round_}: {symptom}. Lower {lr}; "
        f"if that does not help, lower training.gamma (now {recipe.gamma:.3g})."
    )
