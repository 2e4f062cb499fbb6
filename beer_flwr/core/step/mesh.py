"""BEER on the complete graph, where an aggregator forms the one sum that all need.

All public copies of the model then coincide, and the tracker is the sum of the members' estimates
of their gradients. So all hold the same `x` and `G`. Each has its own estimate `g`, and `e`, which
is what it has not sent yet. Both are in absolute units: `w` is the member's weight, and `W` that of
all who are present.

    member:      grad = the round's gradient, from x - ahead * lr * e / w
                 new  = factor * (w * grad - g)                     factor is the schedule's
                 q    = C(kappa * e + new);  e += new - q;  g += beta * q
    aggregator:  Q    = the sum of the q, compressed again          see aggregation.py
    everyone:    x   -= lr * (factor * G + Q) / W;  G += beta * Q

Local steps each add `(G / W - g / w) / steps` to their gradient, which `grad` leaves out. Without
`g` and `G` this is plain error feedback, which stalls short of the optimum where members disagree.
An optimizer of the user's takes `(G + Q) / W` as its gradient, and the factor itself.

`G` is the sum of all `g`, less `beta` times the aggregators' backlogs, whoever comes and goes. So
an absent member's `g` goes on speaking for it. When one is stale or lost, all fade for a while.
"""

import math
from dataclasses import dataclass
from itertools import compress

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors import Payload, make_codec
from beer_flwr.core.compressors.lowrank.budgets import budgets_of
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Role, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.core.step.clipping import Typical
from beer_flwr.core.step.decision import Decision, Proposal, decide
from beer_flwr.core.step.guard import Guard, Standing, distance, rounded_size
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import Average, Descend, for_missed_steps, round_seeds
from beer_flwr.core.step.state import NOT_FINITE, Delta
from beer_flwr.core.step.statistics import fragile_tensors
from beer_flwr.errors import DivergedError

FADE = 0.96875  # what is left of an estimate after a round in which they fade
FADE_ROUNDS = 200
FLUSH = 0.98  # the share that is sent when the rest would be lost, or would wait for long
EXACT = 3  # in a delta's `care`. The lower numbers are the codec's kinds of pruning

_STALE_ROUNDS, _STALE_LONG_ROUNDS = 100, 20
_HELD_BACK = 0.5  # times all that was sent, so a third of the whole
_MOST_MADE_UP = 9  # rounds that a late gradient stands for
_LEAST_FLUSH, _FLUSH_ERROR = 0.9, 0.007  # the second is in the mean, of one backlog's energy
_FLUSH_AFTER = 4  # missed rounds. A member that sends so rarely can afford to hold little back
_LATE_SIZE = 2  # times the typical one. To make up for more would get it clipped
_FINE = 0.05  # of a tensor's norm. What changes it by less is fine-tuning, and has a budget
_LARGEST = float(np.finfo(np.float32).max)


def stale_rounds(recipe: Recipe) -> int:
    """For how many rounds an absent member's estimate may speak for it before all fade."""
    return _STALE_LONG_ROUNDS if recipe.long_rounds else _STALE_ROUNDS


def as_float32(value: float) -> float:
    """The number as the wire would carry it."""
    return float(np.float32(min(value, _LARGEST)))


@dataclass(frozen=True)
class Sum:
    """What an aggregator makes of a round's deltas. The wire carries its numbers exactly."""

    round: int
    payloads: tuple[Payload, ...]  # they add up to `Q`
    weight: float  # `W`
    buffers: Vector  # the members' mean. Empty if none has counted
    buffers_weight: float
    typical: Typical
    proposal: Proposal
    fades: bool = False  # the estimates fade after this round
    care: bytes = b""  # for a parent, as in a Delta


class Common:
    """What all members hold after `round`, equal to the bit. It updates `model` in place."""

    def __init__(self, recipe: Recipe, layout: Layout, model: Model, round_: int = 0) -> None:
        self.recipe, self.layout = recipe, layout
        self.codec = make_codec(recipe.compressor, layout)
        self.model = model
        self.round = round_
        self.G = np.zeros(model.x.shape, np.float32)
        self.began = 0  # the log's term in which the estimates began from zero
        self.fades = 0  # the rounds since then in which they have faded
        self.weight = 0.0  # `W` in the last round
        self.peak_weight = 0.0  # the largest `W` so far. It fades with the estimates
        self.typical = Typical()  # in the last round
        self.decision = Decision()  # of the last round, or of the one that `descend` is taking
        self.withheld: dict[int, Vector] = {}  # from the directions of idle tensors

    @property
    def estimate_weight(self) -> float:
        """What `G` is divided by. If most of the weight has left, `W` would magnify it too much."""
        return max(self.weight, self.peak_weight / 2)

    @np.errstate(over="ignore", invalid="ignore")
    def apply(self, total: Sum, descend: Descend) -> None:
        """Takes the next round. A PayloadError leaves everything as it was."""
        recipe, model, round_, W = self.recipe, self.model, self.round + 1, total.weight
        direction = np.empty_like(self.G)
        self.codec.sum_all(direction, total.payloads, [1.0] * len(total.payloads))
        self.weight, self.peak_weight = W, max(W, self.peak_weight)
        if W:
            factor = recipe.delta_factor(round_) * (W / self.estimate_weight)
            kernels.chosen.add_estimate(direction, self.G, factor, recipe.beta)
            direction /= np.float32(W)
        self.decision = decide(self.decision.settings, total.proposal)
        if self.decision.idle or self.withheld:
            self._withhold_idle(direction)
        descend(model.x, direction, recipe.lr_factor(round_) if recipe.own_optimizer else 1)
        if not is_finite(model.x):
            raise DivergedError(NOT_FINITE)
        if total.buffers.size:
            model.buffers[...] = total.buffers
        if total.fades:
            self.G *= np.float32(FADE)
            self.peak_weight = as_float32(FADE * self.peak_weight)
            self.fades += 1
        self.round, self.typical = round_, total.typical

    def _withhold_idle(self, direction: Vector) -> None:
        """What arrives for an idle tensor waits for its next gradient, so that none is lost."""
        for number, part in enumerate(self.layout.views(direction).values()):
            if number in self.withheld:
                part += self.withheld.pop(number)
            if self.decision.idle >> number & 1 and part.any():
                self.withheld[number] = part.copy()
                part.fill(0)


class Member:
    """A member's private state: its estimate `g`, its backlog `e` and its guard.

    Each round calls `start`, `publish`, `settle` and `fade`, in that order.
    """

    def __init__(self, common: Common, seed: Seeds) -> None:
        self.common = common
        self.average = Average(common.recipe)
        self.guard = Guard(common.recipe)
        self.g = np.zeros(common.G.shape, np.float32)
        self.e = np.zeros(common.G.shape, np.float32)
        self.weight = 0.0  # `w` in its last delta that had news
        self.fades = common.fades  # how often `g` has faded
        self.hints: dict[str, Array] = {}
        self.exact: set[str] = set()  # the tensors that this round must not compress
        self._names = [tensor.name for tensor in common.layout.select(Role.TRAINED)]
        self._sent = np.zeros(len(self._names))  # each tensor's norms, summed
        self._budgets = budgets_of(common.layout) if common.recipe.averages_models else {}
        self._seed = seed

    @property
    def standing(self) -> Standing:
        return self.guard.standings.get(0, Standing.NORMAL)

    def standing_after(self, kept: float) -> Standing:
        """The member's standing, once its aggregator has kept that share of its delta."""
        return self.standing or (Standing(kept < 1) if kept else Standing.ASIDE)

    def held_back(self) -> list[str]:
        """The tensors whose updates have not got through: much of them is still in the backlog."""
        return [*compress(self._names, self._norms(self.e) > _HELD_BACK * self._sent)]

    def start(self) -> Model:
        """The model at which to compute the gradient. A task may change only its buffers."""
        model = self.common.model
        x = model.x
        if self.common.recipe.ahead and self.weight:
            self.look_ahead(x := x.copy())
        return Model(x, model.buffers.copy(), model.frozen)

    def look_ahead(self, x: Vector) -> None:
        """Moves `x` to where the backlog will take it. An idle tensor's backlog has to wait."""
        common, recipe = self.common, self.common.recipe
        views = zip(*(common.layout.views(each).values() for each in (x, self.e)), strict=True)
        for number, (own, backlog) in enumerate(views if recipe.ahead and self.weight else ()):
            if not common.decision.idle >> number & 1:
                kernels.chosen.descend(own, backlog, recipe.ahead * recipe.lr / self.weight)

    def correction(self) -> Vector | None:
        """What each local step adds to its gradient, so that it leans the fleet's way."""
        common, steps = self.common, self.common.recipe.local_steps
        if steps == 1 or not (self.weight and common.weight):
            return None
        correction = common.G / np.float32(steps * common.estimate_weight)
        _add(correction, self.g, -1 / (steps * self.weight))
        return correction

    @np.errstate(over="ignore", invalid="ignore")
    def publish(self, gradient: Vector, buffers: Vector, weight: float, missed: int = 0) -> Delta:
        """Turns a gradient into the round's delta, and books that in `g` and `e`.

        The gradient is overwritten. `missed` is how many rounds went by while it was computed.
        """
        common, recipe, round_ = self.common, self.common.recipe, self.common.round + 1
        if not weight:  # it rests, and keeps its backlog for later
            return Delta.passing(round_)
        weight = as_float32(common.typical.capped(weight)) if recipe.weigh_examples else 1.0
        if weight != 1:
            gradient *= np.float32(weight)
        typical = weight * common.typical.size * common.typical.allowance(weight)
        # The aggregator judges by this very round, which is fairer if all gradients have grown.
        self.guard(gradient, np.array([typical * bool(self.guard.watches)]), round_, anchor=self.g)
        if self.standing is Standing.ASIDE:
            self.e.fill(0)
            return Delta.passing(round_)
        if self.standing:  # its buffers come from the same data
            buffers = common.model.buffers.copy()

        self.weight = weight
        new = self.average(gradient, 1 + missed)
        care = self._observe(new)
        late = 1.0
        if missed and not recipe.long_rounds:  # a local training is whole, however long it took
            room = _LATE_SIZE * typical / (distance(new, self.g) or 1) if typical else math.inf
            late = for_missed_steps(1 / max(1, min(1 + missed, _MOST_MADE_UP, room * room)))
        factor, kappa = recipe.delta_factor(round_), recipe.kappa
        if recipe.flushes(round_) and recipe.ahead:
            kappa = recipe.ahead  # so the final model is the mean of the last trained ones
        kernels.chosen.add_news(new, self.g, self.e, late, factor, kappa)
        if not (is_finite(new) and is_finite(buffers)):
            raise DivergedError(NOT_FINITE)
        flush = FLUSH * (missed >= _FLUSH_AFTER)
        if recipe.flushes(round_):  # the members' errors partly cancel in their mean
            flush = min(FLUSH, max(_LEAST_FLUSH, 1 - _FLUSH_ERROR * common.weight / weight))
        size = rounded_size(self.guard.sizes[0] / weight)
        return Delta(round_, self._send(new, flush), None, buffers, weight, size, care=care)

    @np.errstate(over="ignore", invalid="ignore")
    def settle(self, delta: Delta, kept: float) -> None:
        """Takes out of `g` and `e` what the aggregator has clipped from the delta."""
        if kept < 1 and not delta.is_pass:
            self.common.codec.add_all(self.g, [delta.q], [self.common.recipe.beta * (kept - 1)])
            self.e *= np.float32(kept)  # to send the rest again would only get it clipped again
            self.guard.suspect()

    def fade(self) -> None:
        """Lets `g` fade as often as `G` has."""
        if self.fades < self.common.fades:
            self.g *= np.float32(FADE ** (self.common.fades - self.fades))
        self.fades = self.common.fades

    def take_over(self, backlog: Vector) -> None:
        """Settles the `E` of this node's aggregator, which has lost its role.

        The update in it is dropped. It is many members' worth, and the guard would clip it in one.
        """
        _add(self.g, backlog, -self.common.recipe.beta)

    def _observe(self, update: Vector) -> bytes:
        """Finds the tensors that need care in compression, and returns a Delta's `care`."""
        common, recipe, x = self.common, self.common.recipe, self.common.model.x
        levels = common.codec.observe(x, update, self.hints)
        if recipe.averages_models:
            state = self.e, self.g, recipe.ahead, recipe.lr / self.weight
            self.exact = fragile_tensors(common.layout, x, update, *state)
        levels |= dict.fromkeys(self.exact, EXACT)
        return bytes(levels.get(name, 0) for name in self._names).rstrip(b"\0")

    def _send(self, z: Vector, flush: float) -> Payload:
        """Compresses `z`, books what was sent, and returns the payload. `z` is overwritten."""
        common, q = self.common, self._compress(z, flush)
        common.codec.sum_all(z, [q], [1.0])
        kernels.chosen.book(z, self.g, self.e, common.recipe.beta)
        self._sent += self._norms(z)
        return q

    def _compress(self, z: Vector, flush: float) -> Payload:
        common, budgets = self.common, self._budgets
        if budgets:
            moves = self._norms(z) * common.recipe.lr / self.weight
            fine = compress(self._names, moves < _FINE * self._norms(common.model.x))
            budgets = {name: budgets[name] for name in fine if name in budgets}
        seed = round_seeds(self._seed, common.round + 1)
        return common.codec.compress(
            z, seed, self.hints, exact=self.exact, flush=flush, budgets=budgets
        )

    def _norms(self, vector: Vector) -> Array:
        squares = [np.vdot(each, each) for each in self.common.layout.views(vector).values()]
        return np.sqrt(squares, dtype=np.float64)


def _add(total: Vector, values: Vector, times: float) -> None:
    kernels.chosen.descend(total, values, -times)
