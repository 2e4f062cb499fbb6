"""The guard: no node's gradient may move the model far more than a typical one does.

Each node declares the size of its gradient, and holds its own against the median of the others'.
Sizes are declared before clipping, so the limit follows at once when the whole fleet's grow.
What is limited is a gradient's change from what the node last shared, not the gradient itself. So
a node whose optimum lies far from the others' gets its full say after some rounds, and the fleet's
optimum stays where it is. A gradient that also jumps far from one round to the next comes from
broken data or code. If that lasts, the node sets itself aside, and later tries again.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from beer_flwr.core.layout import Array, Vector
from beer_flwr.core.step.settings import CHECK_THE_NODE, Recipe
from beer_flwr.core.step.stages import copied

_WATCHED_FROM = 2  # times the typical size. Below that, a node's last gradient is not kept
_ERRATIC_FROM = 1.5  # times the limit
_STEADY_SHARE = 0.01  # a change by so little of a gradient's own size is always allowed
_STRIKES, _STRIKES_IN_LONG_ROUNDS = 20, 3
_ROUNDS_ASIDE_A_STRIKE = 10
_LAST_RETRY = 0.8  # of the run: after that, a model would not recover in time
_LEAST_SQUARES = 1e-24  # below this, a sum of float32 squares may have lost terms to underflow
_PIECE = 1 << 16
SIZE_SHIFT = 20  # a size travels as the top bits of a float32

CLIPPED_NEWS = "has an update far larger than the others', which is clipped"
ASIDE_ADVICE = f"Its updates are far larger than the others', and erratic. {CHECK_THE_NODE}"


class Standing(IntEnum):
    NORMAL = 0
    CLIPPED = 1
    ASIDE = 2


def sizes_of(rows: Vector) -> Array:
    """Norms along the last axis, rounded up to four bits so that they are cheap to send."""
    return _rounded_roots(_squares(rows))


def distance(first: Vector, second: Vector) -> float:
    """The rounded norm of `first - second`, computed without a whole temporary vector."""
    pieces = (slice(start, start + _PIECE) for start in range(0, first.size, _PIECE))
    squares = np.array([_squares(first[piece] - second[piece]) for piece in pieces], np.float64)
    return float(_rounded_roots(squares.sum(axis=0))[0])


@np.errstate(over="ignore")
def _squares(rows: Vector) -> Array:
    squares: Array = np.atleast_1d(np.einsum("...i,...i->...", rows, rows))
    if not (np.isfinite(squares) & (squares > _LEAST_SQUARES)).all():
        squares = np.atleast_1d(np.einsum("...i,...i->...", rows, rows, dtype=np.float64))
    return squares


def _rounded_roots(squares: Array) -> Array:
    norms = np.minimum(np.sqrt(squares), 1e38).astype(np.float32)
    words: Array = (norms.view(np.uint32) + (1 << SIZE_SHIFT) - 1) >> SIZE_SHIFT << SIZE_SHIFT
    return words.view(np.float32).astype(np.float64)


def rounded_size(size: float) -> float:
    """A norm rounded up to four bits, as `sizes_of` rounds them."""
    return float(_rounded_roots(np.square([min(size, 1e38)]))[0])


def size_of(vector: Vector) -> float:
    return float(sizes_of(vector)[0])


def most_strikes(recipe: Recipe) -> int:
    """How many strikes set a node aside. Long rounds are few, so they allow fewer."""
    return _STRIKES_IN_LONG_ROUNDS if recipe.long_rounds else _STRIKES


@dataclass
class Watch:
    """What the guard remembers of a node while its gradients are large."""

    passed: Vector | None = None  # what it last shared, unless that was erratic
    raw: Vector | None = None  # its last gradient, if that was clipped
    strikes: float = 0
    aside_until: int = 0
    times_aside: int = 0


class Guard:
    """Clips a node's own gradient if it is far larger than its peers'.

    It serves one node, or a whole fleet whose arrays have a row for each node.
    """

    def __init__(self, recipe: Recipe, nodes: int = 1) -> None:
        self.sizes = np.zeros(nodes)  # of each node's last gradient
        self.standings: dict[int, Standing] = {}  # in the last round, of those that are not normal
        self.watches: dict[int, Watch] = {}
        self.recipe = recipe
        self._strikes = most_strikes(recipe)

    def __call__(
        self, gradients: Vector, typical: Array, round_: int, anchor: Vector | None = None
    ) -> None:
        """Clips in place. `typical` is 0 where it is unknown. `anchor` is a mesh member's `g`."""
        if not self.recipe.guard:
            return
        rows, sizes = np.atleast_2d(gradients), sizes_of(gradients)
        self.standings = {}
        large = np.flatnonzero((sizes > _WATCHED_FROM * typical) & (typical > 0)).tolist()
        for node in {*large, *self.watches}:
            watch, limit = (
                self.watches.setdefault(node, Watch()),
                self.recipe.guard * typical[node],
            )
            if 0 < limit < sizes[node]:
                unseen = _WATCHED_FROM * typical[node]  # how large its last one may have been
                slack = min(self.sizes[node], unseen) if self.sizes[node] else limit
                if standing := self._judge(watch, rows[node], limit, slack, round_, anchor):
                    self.standings[node] = standing
            elif sizes[node]:
                watch.raw, watch.strikes = None, max(0, watch.strikes - 1)
                watch.aside_until *= watch.strikes > 0
                if watch.aside_until:  # a few good batches do not show that it is mended
                    self.standings[node], rows[node] = Standing.ASIDE, 0
                elif anchor is None:
                    watch.passed = copied(rows[node], watch.passed) if node in large else None
            if not (watch.strikes or watch.aside_until or watch.times_aside or node in large):
                del self.watches[node]
        self.sizes = sizes

    def suspect(self, node: int = 0) -> None:
        self.watches.setdefault(node, Watch())

    def _judge(
        self,
        watch: Watch,
        gradient: Vector,
        limit: float,
        slack: float,
        round_: int,
        anchor: Vector | None,
    ) -> Standing:
        """Passes, clips or zeroes a gradient that is over the limit, and returns which it was."""
        if watch.aside_until:
            if round_ < watch.aside_until or round_ > _LAST_RETRY * self.recipe.rounds:
                return self._set_aside(watch, gradient)
            watch.aside_until, watch.strikes = 0, 0

        start = watch.passed if anchor is None else anchor
        if start is None:
            length, allowed = size_of(gradient), limit + slack * (watch.raw is None)
        else:
            length, allowed = distance(gradient, start), max(limit, _STEADY_SHARE * size_of(start))
        if length <= allowed:
            watch.raw, watch.strikes = None, max(0, watch.strikes - 1)
            watch.passed = copied(gradient, watch.passed) if anchor is None else None
            return Standing.NORMAL

        jump = length if watch.raw is None else distance(gradient, watch.raw)
        erratic = jump > max(_ERRATIC_FROM * limit, _STEADY_SHARE * size_of(gradient))
        watch.strikes = max(0, watch.strikes + (1 if erratic else -0.25))
        if watch.strikes >= self._strikes:
            rounds = self._strikes * _ROUNDS_ASIDE_A_STRIKE << min(watch.times_aside, 20)
            watch.aside_until, watch.times_aside = round_ + rounds, watch.times_aside + 1
            return self._set_aside(watch, gradient)
        watch.raw = copied(gradient, watch.raw)
        if start is not None:
            gradient -= start
        gradient *= np.float32(allowed / length)
        if start is not None:
            gradient += start
        watch.passed = copied(gradient, watch.passed) if anchor is None and not erratic else None
        return Standing.CLIPPED

    def _set_aside(self, watch: Watch, gradient: Vector) -> Standing:
        watch.passed, watch.raw, watch.strikes = None, None, self._strikes / 2
        gradient.fill(0)
        return Standing.ASIDE
