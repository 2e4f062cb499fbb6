"""BEER where everyone hears everyone.

All public copies of the model then coincide, and the tracker is the mean of the members' public
estimates of their gradients. So all hold the same `x` and `G`. Each has its own estimate `g`, and
`e`, which is what it has not sent yet. `p_j` is a member's share of the examples.

    grad = the round's gradient, from x - ahead * lr * e
    new  = factor * (grad - g)                          factor is the schedule's
    q    = C(kappa * e + new);  e += new - q            publish q
    Q    = sum(p_j * q_j)
    x   -= lr * (factor * G + Q)
    G   += beta * Q;  g += beta * q

Local steps each add `(G - g) / steps` to their gradient, which `grad` leaves out. Without `g` and
`G` this is plain error feedback, which stalls short of the optimum where the members disagree.
`G` is the mean of the `g` only for fixed shares, so all restart from zero when those change.

A member that rests in a round has no examples and no gradient. It sends zeros, and keeps `e`.
An optimizer of the user's takes `G + Q` in place of the fifth line, and the factor itself.
"""

import zlib
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors import make_codec
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import Average, Descend, round_seeds
from beer_flwr.core.step.state import NOT_FINITE, Delta
from beer_flwr.errors import DivergedError


class Common:
    """What all members hold after `round`, equal to the bit. It updates `model` in place."""

    def __init__(self, recipe: Recipe, layout: Layout, model: Model, round_: int = 0) -> None:
        self.recipe = recipe
        self.codec = make_codec(recipe.compressor, layout)
        self.model = model
        self.round = round_
        self.G = np.zeros(model.x.shape, np.float32)
        self.shares: list[float] = []  # those that `G` is the mean for. None if it is zero

    def factor(self, round_: int) -> float:
        """The part of the schedule that goes into the deltas."""
        return 1.0 if self.recipe.own_optimizer else self.recipe.lr_factor(round_)

    def restart(self) -> None:
        self.G.fill(0)
        self.shares = []

    @np.errstate(over="ignore", invalid="ignore")
    def apply(self, deltas: Sequence[Delta], descend: Descend) -> None:
        """Takes the next round from every member's delta, in the order of their names.

        A PayloadError has the `index` of the delta at fault, and leaves everything as it was.
        """
        recipe, model, round_ = self.recipe, self.model, self.round + 1
        # Not `sum`, which rounds differently from Python 3.12 on.
        *_, total = accumulate(float(delta.weight) for delta in deltas)
        shares = [float(delta.weight) / total if total else 0.0 for delta in deltas]
        Q = np.zeros_like(self.G)
        self.codec.add_all(Q, [delta.q for delta in deltas], shares)

        direction = np.float32(self.factor(round_) * bool(total)) * self.G
        direction += Q
        descend(model.x, direction, recipe.lr_factor(round_) if recipe.own_optimizer else 1)
        if not is_finite(model.x):
            raise DivergedError(NOT_FINITE)
        if total and model.buffers.size:
            mean = np.zeros(model.buffers.shape)
            for delta, share in zip(deltas, shares, strict=True):
                mean += share * delta.buffers.astype(np.float64)
            model.buffers[...] = mean
        if self.shares in ([], shares):
            _add(self.G, Q, recipe.beta)
            self.shares = shares
        else:
            self.restart()
        self.round = round_

    def checksum(self) -> int:
        """It leaves out `x`, which a user's optimizer may round differently on each device."""
        return zlib.crc32(self.G.data)


class Member:
    """What one member keeps to itself. In each round: `start`, `publish`, `apply`, `settle`."""

    def __init__(self, common: Common, seed: Seeds) -> None:
        self.common = common
        self.average = Average(common.recipe)
        self.g = np.zeros(common.G.shape, np.float32)
        self.e = np.zeros(common.G.shape, np.float32)
        self.hints: dict[str, Array] = {}
        self.published: Delta | None = None  # until its round is settled
        self.resting = False  # in that round
        self._seed = seed

    def start(self) -> Model:
        """Where to compute the gradient. A task may change its buffers, but not its `x`."""
        recipe, model = self.common.recipe, self.common.model
        x = model.x
        if recipe.ahead:
            x = x.copy()
            kernels.chosen.descend(x, self.e, recipe.ahead * recipe.lr)
        return Model(x, model.buffers.copy(), model.frozen)

    def correction(self) -> Vector | None:
        """What each local step adds to its gradient, so that it leans the fleet's way."""
        if (steps := self.common.recipe.local_steps) == 1:
            return None
        correction = self.common.G - self.g
        correction /= np.float32(steps)
        return correction

    @np.errstate(over="ignore", invalid="ignore")
    def publish(self, gradient: Vector, buffers: Vector, weight: float) -> Delta:
        """It takes over `gradient`."""
        self.resting = not weight and not gradient.any()
        if self.resting:
            return self._send(gradient, buffers, weight)
        common, new = self.common, self.average(gradient)
        new -= self.g
        if (factor := common.factor(common.round + 1)) != 1:
            new *= np.float32(factor)
        self.e += new
        # That is kappa * (e before) + new, without a third vector.
        new *= np.float32(1 - common.recipe.kappa)
        _add(new, self.e, common.recipe.kappa)
        return self._send(new, buffers, weight)

    @np.errstate(over="ignore", invalid="ignore")
    def settle(self) -> None:
        """Once `common` has taken the round that this member published."""
        assert self.published
        common, q = self.common, np.zeros_like(self.e)
        common.codec.add_all(q, [self.published.q], [1.0])
        if self.published.weight:
            self.e -= q
        elif not self.resting:
            self.e.fill(0)  # it is about examples that the member no longer has
        if common.shares:
            _add(self.g, q, common.recipe.beta)
        else:
            self.g.fill(0)
        self.published = None

    @np.errstate(over="ignore", invalid="ignore")
    def restart(self) -> Delta | None:
        """With `common.restart`, among other members. A round that was cut short is published anew.

        Its gradient is in `e` but for the part that `g` stood for, so none is computed twice.
        """
        unsettled, common = self.published, self.common
        if unsettled and not self.resting:
            _add(self.e, self.g, common.factor(unsettled.round))
        self.g.fill(0)
        return unsettled and self._send(self.e, unsettled.buffers, float(unsettled.weight))

    def _send(self, z: Vector, buffers: Vector, weight: float) -> Delta:
        if not (is_finite(z) and is_finite(buffers)):
            raise DivergedError(NOT_FINITE)
        round_ = self.common.round + 1
        q = self.common.codec.compress(z, round_seeds(self._seed, round_), self.hints)
        self.published = Delta(round_, q, None, buffers, weight)
        return self.published


def _add(total: Vector, values: Vector, times: float) -> None:
    kernels.chosen.descend(total, values, -times)
