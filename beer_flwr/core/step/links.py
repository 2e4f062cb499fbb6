"""BEER on a graph. Its arrays hold one node, or a whole fleet along a leading axis.

A node has a model `x`, and public copies `h` of it and `g` of its tracker `v`. Link `j` has the
weight `w_j` and a flow. With `n` for what a node counts for, `r_j = min(1, n_j / n)`.

    m       = the average of the gradients
    flow_j += tracker_gamma * w_j * (g_j - g)       after a round that sent trackers
    v       = m + sum(r_j * flow_j)
    g      += C(v - g)                              every tracker_interval rounds
    x      -= lr * (v + damping * tracker_gamma * sum(r_j * w_j * (g_j - g)))
    x      += gamma * sum(r_j * w_j * (h_j - h))    the mixing
    h      += C(x - h)

The two ends of a link hold exactly opposite flows, and `n * r_j` is the same at both. So pulls and
flows cancel in the weighted mean, whatever the counts are and however they change, and no step
grows with them. Dropping a link at both ends, at any time, keeps that true.

With `mix_after`, the last two lines swap: a node publishes, waits for its neighbours' deltas of
the same round, and then mixes. Without it, their deltas travel while a gradient is computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors import Payload
from beer_flwr.core.kernels import Rows, is_finite
from beer_flwr.core.layout import Array, Layout, Model, Vector
from beer_flwr.core.random import Seeds
from beer_flwr.core.step.guard import Guard, sizes_of
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import Average, Descend, round_seeds
from beer_flwr.core.step.state import NOT_FINITE, Compressors, Delta, PublicCopy, Weight
from beer_flwr.errors import DivergedError, PayloadError

_HUB_LINKS, _SMALL_HUB = 3, 1.5  # with fewer links, a bad leaf would hear its own size back
_MOST_STALE_ROUNDS, _FADING = 64, 0.9  # a node that hangs must not push for ever


@dataclass
class Neighbour:
    """What a node keeps for one link."""

    weight: float
    public: PublicCopy
    flow: Vector = field(init=False)
    probe: float = 0.0  # the size of its first gradient, until it has published one

    def __post_init__(self) -> None:
        self.flow = np.zeros(self.public.g.shape, np.float32)


@dataclass(frozen=True)
class Links:
    """The links of one node or of a whole fleet, as the arrays that the kernels take.

    Sums run in the order of the links, which fixes their rounding.
    """

    firsts: Sequence[int] | Array  # where each node's links begin, and where the last's end
    weights: Array
    ratios: Array
    h: Rows
    g: Rows
    buffers: Rows
    flows: Rows
    sizes: Array  # of the neighbours' gradients, as large as they make this node's seem normal

    @classmethod
    def of(cls, own: PublicCopy, neighbours: Sequence[Neighbour]) -> "Links":
        copies = [each.public for each in neighbours]
        weights = np.array([copy.weight for copy in copies])
        sizes = [
            each.probe if each.public.size is None else each.public.size for each in neighbours
        ]
        if len(copies) == 1:
            sizes = [max(float(sizes[0]), float(copies[0].length))]
        return cls(
            [0, len(copies)],
            np.array([each.weight for each in neighbours]),
            ratios(own.weight, weights),
            Rows([copy.h for copy in copies]),
            Rows([copy.g for copy in copies]),
            Rows([copy.buffers for copy in copies]),
            Rows([each.flow for each in neighbours]),
            np.array(sizes) * allowances(own.weight, weights),
        )

    @cached_property
    def typical(self) -> Array:
        """For each node the upper median of `sizes`, less the zeros of those that rest."""
        firsts = np.asarray(self.firsts)
        owners = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
        ranked = np.append(self.sizes[np.lexsort((self.sizes, owners))], 0)
        known = np.bincount(owners[self.sizes > 0], minlength=len(firsts) - 1)
        typical: Array = ranked[np.where(known, firsts[1:] - (known + 1) // 2, -1)]
        return typical

    def around(self, own: Array) -> Array:
        """The typical size that a hub reports if its own gradient is small, and else 0.

        A leaf hears only its hub, so it would otherwise take its own gradient for too large.
        """
        typical = self.typical
        is_small_hub = (np.diff(self.firsts) >= _HUB_LINKS) & (typical > _SMALL_HUB * own)
        return sizes_of((typical * is_small_hub)[:, None])

    def pull(self, total: Vector, ours: Vector, theirs: Rows, factor: float) -> None:
        """Adds `factor * sum(r_j * w_j * (theirs_j - ours))`."""
        weights = self.ratios * self.weights
        kernels.chosen.add_pulls(total, ours, self.firsts, theirs, weights, factor)

    def advance_flows(self, v: Vector, g: Vector, gamma: float) -> None:
        """Adds `gamma * w_j * (g_j - g)` to each flow, and then `sum(r_j * flow_j)` to `v`."""
        flows = self.flows, self.ratios
        kernels.chosen.add_pulls(v, g, self.firsts, self.g, gamma * self.weights, flows=flows)


def ratios(ours: Weight, theirs: Array) -> Array:
    """Each link's `r_j`. So a node without examples follows, and moves no node that has some."""
    shares: Array = np.divide(theirs, ours, out=np.ones(theirs.shape), where=theirs < ours)
    return shares


def allowances(ours: Weight, theirs: Array) -> Array:
    """The factors that make neighbours' gradient sizes comparable with this node's.

    More examples make for more local steps, and a node with fewer sways its neighbour less.
    """
    ratio = np.divide(theirs, ours, out=np.ones(theirs.shape), where=(theirs > 0) & (ours > 0))
    allowed: Array = np.maximum(ratio, ratio**-0.5)
    return allowed


class Learner:
    """Takes BEER's rounds on a graph, updating `model` in place.

    After a DivergedError it is of no further use.
    """

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        model: Model,
        *,
        seeds: Seeds,
        round_: int = 0,
        weight: Weight = 1.0,
    ) -> None:
        self.recipe = recipe
        self.compressors = Compressors.of(recipe, layout)
        self.model = model
        self.average = Average(recipe)
        self.guard = Guard(recipe, len(np.atleast_2d(model.x)))
        g = np.zeros(model.x.shape if recipe.tracking else 0, np.float32)
        self.public = PublicCopy(round_, model.x.copy(), g, model.buffers.copy(), weight)
        self.first_round = round_ + 1
        self._seeds = seeds

    @np.errstate(over="ignore", invalid="ignore")
    def train(
        self, links: Links, gradient: Vector, weight: Weight, descend: Descend, missed: int = 0
    ) -> Delta:
        """Takes over `gradient`, which was computed `missed` rounds ago, and publishes a round."""
        if self.recipe.guard:
            self.guard(gradient, links.typical, self.public.round + 1)
        for node in self.guard.standings:  # its buffers come from the same data
            np.atleast_2d(self.model.buffers)[node] = np.atleast_2d(self.public.buffers)[node]
        return self._publish(links, self.average(gradient, 1 + missed), weight, descend)

    @np.errstate(over="ignore", invalid="ignore")
    def cover(self, links: Links, descend: Descend, missed: int) -> Delta:
        """Publishes a round from the gradients so far, while the next one is late."""
        if self.average.m is not None and missed > _MOST_STALE_ROUNDS:
            self.average.m *= np.float32(_FADING)
        v = np.zeros_like(self.model.x) if self.average.m is None else self.average.m.copy()
        return self._publish(links, v, self.public.weight, descend)

    def _publish(self, links: Links, v: Vector, weight: Weight, descend: Descend) -> Delta:
        recipe, model, round_ = self.recipe, self.model, self.public.round + 1
        q_g = self._track(links, v, round_) if recipe.tracking else None
        descend(model.x, v, recipe.lr_factor(round_))
        if not recipe.mix_after:
            self.mix(links)
        q_h = self._encode_lag(self.public.h, model.x, round_, stream=0)
        sizes = self.guard.sizes, links.around(self.guard.sizes)
        declared = (each if model.x.ndim > 1 else float(each[0]) for each in sizes)
        delta = Delta(round_, q_h, q_g, model.buffers.copy(), weight, *declared)
        if not is_finite(delta.buffers):
            raise DivergedError(NOT_FINITE)
        try:
            self.public.absorb(delta, self.compressors)
        except PayloadError:
            raise DivergedError(NOT_FINITE) from None
        return delta

    @np.errstate(over="ignore", invalid="ignore")
    def mix(self, links: Links) -> None:
        model, gamma = self.model, self.recipe.gamma
        links.pull(model.x, self.public.h, links.h, gamma)
        if model.buffers.size:
            links.pull(model.buffers, model.buffers.copy(), links.buffers, gamma)

    def end(self, neighbours: Sequence[Neighbour]) -> None:
        """Frees what only training needs, which makes up for the memory that closing takes."""
        self.average.m = None
        self.guard.watches.clear()
        for each in neighbours:
            each.flow = np.zeros(0, np.float32)

    def _track(self, links: Links, v: Vector, round_: int) -> Payload | None:
        """Turns `v` from `m` into the tracker, which `g` follows, and then into the direction."""
        recipe, g, q_g = self.recipe, self.public.g, None
        gamma = recipe.tracker_gamma * recipe.sends_tracker(round_ - 1)  # a `g` pulls only once
        links.advance_flows(v, g, gamma)
        if recipe.sends_tracker(round_) and round_ > self.first_round:
            q_g = self._encode_lag(g, v, round_, stream=1)
        if gamma and recipe.damping:
            links.pull(v, g, links.g, recipe.damping * gamma)
        return q_g

    def _encode_lag(self, public: Vector, private: Vector, round_: int, stream: int) -> Payload:
        compressor = self.compressors[stream]
        seeds = round_seeds(self._seeds, round_, stream) if compressor.draws else self._seeds
        payload = compressor.encode_lag(public, private, seeds)
        if payload is None:
            raise DivergedError(NOT_FINITE)
        return payload
