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

An optimizer of the user's takes `G + Q` in place of the fifth line, and the factor itself.

A member that is late, rests or is set aside passes the round: its `q` is zero. Every receiver
scales down a `q` that is far too long, and from then on its sender limits `grad - g` itself.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, compress

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors import make_codec
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Role, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.core.step.clipping import (
    Typical,
    after_strikes,
    plausible_buffers,
    require_honest_sum,
)
from beer_flwr.core.step.decision import Decision, decide
from beer_flwr.core.step.guard import Guard, Standing, distance, most_strikes, size_of
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import Average, Descend, for_missed_steps, round_seeds
from beer_flwr.core.step.state import NOT_FINITE, Delta
from beer_flwr.core.step.statistics import fragile_tensors
from beer_flwr.errors import DivergedError, PayloadError

_HELD_BACK = 0.5  # times all that was sent, so a third of the whole
_MOST_MADE_UP = 9  # rounds that a late gradient stands for
_LATE_SIZE = 2  # times the typical one. To make up for more would get it clipped


class Common:
    """What all members hold after `round`, equal to the bit. It updates `model` in place."""

    def __init__(self, recipe: Recipe, layout: Layout, model: Model, round_: int = 0) -> None:
        self.recipe, self.layout = recipe, layout
        self.codec = make_codec(recipe.compressor, layout)
        self.model = model
        self.round = round_
        self.G = np.zeros(model.x.shape, np.float32)
        self.shares: list[float] = []  # those that `G` is the mean for. None if it is zero
        self.strikes: list[int] = []  # of each member, for the rounds in which it was clipped
        self.typical = Typical()  # in the last round
        self.spare: Vector | None = None  # a spent gradient, until the round is taken
        self.decision = Decision()  # of the last round, or of the one that `descend` is taking
        self._withheld: dict[int, Vector] = {}  # from the directions of idle tensors

    def scratch(self) -> Vector:
        """New memory costs several passes, as the system hands over each page."""
        if self.spare is None:
            self.spare = np.empty_like(self.G)
        return self.spare

    def factor(self, round_: int) -> float:
        """The part of the schedule that goes into the deltas."""
        return 1.0 if self.recipe.own_optimizer else self.recipe.lr_factor(round_)

    def restart(self) -> None:
        """Among other members."""
        self.G.fill(0)
        self.shares, self.strikes, self.typical = [], [], Typical()
        self.decision, self._withheld = Decision(), {}

    @np.errstate(over="ignore", invalid="ignore")
    def apply(self, deltas: Sequence[Delta], descend: Descend) -> list[float]:
        """Takes the next round from every member's delta, in the order of their names.

        Returns the share of each that the guard has kept. A PayloadError has the `index` of the
        delta at fault, and leaves everything as it was.
        """
        recipe, model, round_ = self.recipe, self.model, self.round + 1
        if not recipe.weigh_examples:
            deltas = [replace(delta, weight=float(delta.weight > 0)) for delta in deltas]
        factor, typical, most = self.factor(round_), Typical.of(deltas), most_strikes(recipe)
        typical = typical if typical.size else self.typical.aged()
        kept = [typical.kept(delta, recipe.guard, factor) for delta in deltas]
        strikes = after_strikes(self.strikes, kept, most)
        kept = [part * (count < most) for part, count in zip(kept, strikes, strict=True)]
        shares = _shares(
            [float(d.weight) * (n < most) for d, n in zip(deltas, strikes, strict=True)]
        )
        direction = self._sum(deltas, [a * b for a, b in zip(shares, kept, strict=True)])
        kernels.chosen.add_estimate(direction, self.G, factor * any(shares), recipe.beta)
        counted = [
            a * b > 0 and not d.is_pass for a, b, d in zip(shares, kept, deltas, strict=True)
        ]
        self.decision = decide(self.decision.settings, [d.proposal for d in deltas], counted)
        if self.decision.idle or self._withheld:
            self._withhold_idle(direction)
        descend(model.x, direction, recipe.lr_factor(round_) if recipe.own_optimizer else 1)
        if not is_finite(model.x):
            raise DivergedError(NOT_FINITE)
        if model.buffers.size:
            self._mix_buffers(deltas, kept)
        if self.shares in ([], shares):
            self.shares = shares
        else:
            self.restart()
        self.round, self.strikes, self.typical = round_, strikes, typical
        return kept

    def put_back_idle(self, x: Vector) -> None:
        """Gives the tensors of `x` that were idle in the last round the model's own values."""
        if idle := self.decision.idle:
            parts, own = self.layout.views(x), self.layout.views(self.model.x)
            for number, name in enumerate(parts):
                if idle >> number & 1:
                    parts[name][...] = own[name]

    def _withhold_idle(self, direction: Vector) -> None:
        """What arrives for an idle tensor waits for its next gradient, so that none is lost."""
        for number, part in enumerate(self.layout.views(direction).values()):
            if number in self._withheld:
                part += self._withheld.pop(number)
            if self.decision.idle >> number & 1 and part.any():
                self._withheld[number] = part.copy()
                part.fill(0)

    def _sum(self, deltas: Sequence[Delta], weights: Sequence[float]) -> Vector:
        given = [index for index, delta in enumerate(deltas) if not delta.is_pass]
        Q, self.spare = self.scratch(), None
        try:
            self.codec.sum_all(Q, [deltas[i].q for i in given], [weights[i] for i in given])
        except PayloadError as error:
            error.index = given[error.index]
            raise
        if self.recipe.guard:
            require_honest_sum(self.codec, Q, deltas, weights)
        return Q

    def _mix_buffers(self, deltas: Sequence[Delta], kept: Sequence[float]) -> None:
        plausible = plausible_buffers(deltas) if self.recipe.guard else [True] * len(deltas)
        counted = [
            delta
            for delta, part, is_plausible in zip(deltas, kept, plausible, strict=True)
            if delta.weight and not delta.is_pass and part == 1 and is_plausible
        ]
        if counted:
            mean = np.zeros(self.model.buffers.shape)
            for delta, share in zip(
                counted, _shares([float(delta.weight) for delta in counted]), strict=True
            ):
                mean += share * delta.buffers.astype(np.float64)
            self.model.buffers[...] = mean

    def checksum(self) -> int:
        """It leaves out `x`, which a user's optimizer may round differently on each device."""
        return zlib.crc32(self.G.data)


class Member:
    """What one member keeps to itself. In each round: `start`, `publish`, `apply`, `settle`."""

    def __init__(self, common: Common, seed: Seeds) -> None:
        self.common = common
        self.average = Average(common.recipe)
        self.guard = Guard(common.recipe)
        self.g = np.zeros(common.G.shape, np.float32)
        self.e = np.zeros(common.G.shape, np.float32)
        self.hints: dict[str, Array] = {}
        self.exact: set[str] = set()  # the tensors that this round must not compress
        self._sent = np.zeros(
            len(common.layout.select(Role.TRAINED))
        )  # each tensor's norms, summed
        self.published: Delta | None = None  # until its round is settled
        self.weight = 0.0  # in its last delta
        self._seed = seed

    @property
    def standing(self) -> Standing:
        return self.guard.standings.get(0, Standing.NORMAL)

    def standing_after(self, kept: float) -> Standing:
        """By its own guard, or else by the share of its delta that the receivers have kept."""
        return self.standing or (Standing(kept < 1) if kept else Standing.ASIDE)

    def held_back(self) -> list[str]:
        """The tensors whose updates have not got through: much of them is still in the backlog."""
        names = (tensor.name for tensor in self.common.layout.select(Role.TRAINED))
        return [*compress(names, self._norms(self.e) > _HELD_BACK * self._sent)]

    def start(self) -> Model:
        """Where to compute the gradient. A task may change its buffers, but not its `x`."""
        recipe, model = self.common.recipe, self.common.model
        x = model.x
        if recipe.ahead:
            x = x.copy()
            kernels.chosen.descend(x, self.e, recipe.ahead * recipe.lr)
            self.common.put_back_idle(x)
        return Model(x, model.buffers.copy(), model.frozen)

    def correction(self) -> Vector | None:
        """What each local step adds to its gradient, so that it leans the fleet's way."""
        steps = self.common.recipe.local_steps
        if steps == 1 or not self.common.shares:  # without shares, `G` and `g` are zero
            return None
        correction = self.common.G - self.g
        correction /= np.float32(steps)
        return correction

    @np.errstate(over="ignore", invalid="ignore")
    def publish(self, gradient: Vector, buffers: Vector, weight: float, missed: int = 0) -> Delta:
        """It takes over `gradient`, for which it has passed `missed` rounds."""
        common, recipe, round_ = self.common, self.common.recipe, self.common.round + 1
        if not weight and not gradient.any():  # it rests, and keeps its backlog for later
            return self._pass()
        typical = common.typical.size * common.typical.allowance(weight)
        # The receivers judge by this very round, which is fairer if all gradients have just grown.
        self.guard(gradient, np.array([typical * bool(self.guard.watches)]), round_, anchor=self.g)
        if not weight or self.standing is Standing.ASIDE:
            self.e.fill(0)
            return self._pass()
        if self.standing:  # its buffers come from the same data
            buffers = common.model.buffers.copy()

        new = self.average(gradient, 1 + missed)
        x = common.model.x
        common.codec.observe(x, new, self.hints)
        if recipe.averages_models:
            state = self.e, self.g, recipe.ahead, recipe.lr
            self.exact = fragile_tensors(common.layout, x, new, *state)
        late = 1.0
        if missed and not recipe.long_rounds:  # a local training is whole, however long it took
            room = _LATE_SIZE * typical / (distance(new, self.g) or 1) if typical else math.inf
            late = for_missed_steps(1 / max(1, min(1 + missed, _MOST_MADE_UP, room * room)))
        kernels.chosen.add_news(new, self.g, self.e, late, common.factor(round_), recipe.kappa)
        return self._send(new, buffers, weight)

    @np.errstate(over="ignore", invalid="ignore")
    def settle(self, kept: float) -> None:
        """Once `common` has taken a round, and has kept that share of this member's delta."""
        if (
            kept < 1 and self.published and not self.published.is_pass
        ):  # to send the rest again would only get it clipped again
            _add(self.g, self._decoded(self.published), self.common.recipe.beta * (kept - 1))
            self.e *= np.float32(kept)
            self.guard.suspect()
        if not self.common.shares:
            self.g.fill(0)
        self.published = None

    @np.errstate(over="ignore", invalid="ignore")
    def restart(self) -> Delta | None:
        """With `common.restart`, among other members. A round that was cut short is published anew.

        Its gradient is in `e` but for the parts that `q` and `g` stood for, so it is not lost.
        """
        unsettled, common = self.published, self.common
        if unsettled and unsettled.round <= common.round:
            unsettled = self.published = None  # the fleet has taken that round, with it or without
        if not unsettled or unsettled.is_pass:
            self.g.fill(0)
            return unsettled
        factor = common.factor(unsettled.round)
        _add(self.e, self._decoded(unsettled), 1 - factor * common.recipe.beta)
        _add(self.e, self.g, factor)
        self.g.fill(0)
        return self._send(self.e.copy(), unsettled.buffers, float(unsettled.weight))

    def _pass(self) -> Delta:
        self.weight = 0.0
        self.published = Delta.passing(self.common.round + 1, 0.0)
        return self.published

    def _send(self, z: Vector, buffers: Vector, weight: float) -> Delta:
        """It takes over `z`."""
        if not (is_finite(z) and is_finite(buffers)):
            raise DivergedError(NOT_FINITE)
        common, round_ = self.common, self.common.round + 1
        seed, flush = round_seeds(self._seed, round_), common.recipe.flushes(round_)
        q = common.codec.compress(z, seed, self.hints, exact=self.exact, flush=flush)
        common.codec.sum_all(z, [q], [1.0])
        kernels.chosen.book(z, self.g, self.e, common.recipe.beta)
        self._sent += self._norms(z)
        common.spare = z
        sizes = (float(self.guard.sizes[0]), size_of(z)) if common.recipe.guard else (0, 0)
        self.published, self.weight = Delta(round_, q, None, buffers, weight, *sizes), weight
        return self.published

    def _norms(self, vector: Vector) -> Array:
        squares = [np.vdot(each, each) for each in self.common.layout.views(vector).values()]
        return np.sqrt(squares, dtype=np.float64)

    def _decoded(self, delta: Delta) -> Vector:
        q = np.empty_like(self.e)
        self.common.codec.sum_all(q, [delta.q], [1.0])
        return q


def _shares(weights: Sequence[float]) -> list[float]:
    *_, total = accumulate(weights)  # not `sum`, which rounds differently from Python 3.12 on
    return [weight / total if total else 0.0 for weight in weights]


def _add(total: Vector, values: Vector, times: float) -> None:
    kernels.chosen.descend(total, values, -times)
