"""The listing of section 17. What all members share follows from the payloads, to the bit."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from beer_flwr.conformance.client.mesh.weighing import Usual, buffers, shares_of, weigh
from beer_flwr.conformance.client.mirror import Delta, Mirror, applied, checksum, f32, marks
from beer_flwr.conformance.client.sizes import norm, require_size
from beer_flwr.conformance.script import require
from beer_flwr.core.layout import Vector
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import digest


@dataclass(frozen=True)
class Held:
    """The model that some member holds."""

    round: int
    x: Vector
    b: Vector
    frozen: Vector

    def offer(self, *, joining: bool = False) -> pb.Offer:
        whole = hashlib.sha256(digest([self.x, self.b]) + marks(self.frozen)).digest()
        return pb.Offer(round=self.round, digest=whole, joining=joining)


@dataclass(frozen=True)
class Past:
    """A round as a replay holds it."""

    restarted: bool
    deltas: Sequence[Delta]


@dataclass(frozen=True)
class Shared:
    """What all members hold after a round."""

    held: Held
    G: Vector
    shares: Sequence[float] = ()
    strikes: Sequence[int] = ()
    usual: Usual = (0, 0, 0)
    kept: Sequence[float] = ()  # of each delta of that round


class MeshMirror(Mirror):
    def __init__(self, task: Conformance, recipe: pb.Recipe, *, exact: bool) -> None:
        super().__init__(task, recipe, exact=exact)
        self.has_state = False  # which outlasts an incarnation, unlike `has_round`
        self.restarted = True  # whether the next round is the first of its era
        self.past: dict[int, Past] = {}
        self._forget()

    @property
    def held(self) -> Held:
        return Held(self.round, self.x, self.b, self.frozen)

    @property
    def G(self) -> Vector:
        return self._shared.G

    def restore(self, round_: int) -> None:
        super().restore(round_)
        self.has_state = False

    def take_up(self) -> None:
        super().take_up()
        self.has_state = True
        self._forget()

    def _forget(self) -> None:
        self._g = self._e = self._q = np.zeros_like(self.x)
        self._shared = Shared(self.held, self._g)
        self.unsettled: Delta | None = None  # published, and not completed

    def adopt(self, model: Held) -> None:
        """Rule E6."""
        self.has_state &= model.round >= max(1, self.round)
        self.hold(model.round, model.x, model.b)
        self.frozen = model.frozen

    def begin(self) -> None:
        """An era, with the agreed model."""
        if not self.has_state:
            self.take_up()
        if self.unsettled and self.unsettled.round <= self.round:
            self.unsettled = None
        if self.unsettled:
            phi = self._phi(self.round + 1)
            self._e = self._e + f32(1 - phi * self.recipe.beta) * self._q + f32(phi) * self._g
        self._g = self._q = np.zeros_like(self.x)
        self._shared, self.has_round, self.restarted = Shared(self.held, self._g), True, True

    @np.errstate(all="ignore")
    def follow(self, delta: Delta) -> None:
        """Checks the delta that the subject has published, or published anew."""
        recipe, t = self.recipe, self.round + 1
        require(delta.q.size, "A21", "no pass from a node that is not late", f"one in round {t}")
        if self.unsettled:
            z, b = self._e, self.unsettled.b
        else:
            start = self.x - f32(recipe.ahead * recipe.lr) * self._e if recipe.ahead else self.x
            new, b = self.gradient(t, start, (self.G - self._g) / f32(recipe.local_steps))
            new = f32(self._phi(t)) * (new - self._g)
            self._e = self._e + new
            z = f32(1 - recipe.kappa) * new + f32(recipe.kappa) * self._e
        self.check_payload(delta.q, z, t)
        self.check_delta(delta, b, "A16")
        q = self._q = applied(self.codec, delta.q, np.zeros_like(z))
        self._e, self._g = self._e - q, self._g + f32(recipe.beta) * q
        if recipe.guard:
            require_size(delta.length, norm(q), "G5", f"the length of delta {t}")
        if delta.checksum is None:
            require(t % 16, "A19", f"a checksum in round {t}", "none")
        else:
            expected = f"the checksum {checksum(self.G):08x} of G in round {t}"
            require(delta.checksum == checksum(self.G), "A17", expected, f"{delta.checksum:08x}")
        self.unsettled = delta

    def complete(self, deltas: Sequence[Delta], place: int) -> None:
        """The subject's own delta is at that place."""
        self.replay([Past(self.restarted, deltas)])
        if (kept := self._shared.kept[place]) < 1:
            self._g = self._g + f32(self.recipe.beta * (kept - 1)) * self._q
            self._e = f32(kept) * self._e
        if not self._shared.shares:
            self._g = np.zeros_like(self.x)
        self.unsettled, self.restarted = None, False

    def replay(self, rounds: Sequence[Past]) -> None:
        for past in rounds:
            self._shared = self._after(self._shared, past)
            new = self._shared.held
            self.round, self.x, self.b = new.round, new.x, new.b
            self.models[new.round], self.past[new.round] = (new.x, new.b), past

    def outcome(self, rounds: Sequence[Past]) -> Held:
        """The model of a member that has completed these next rounds."""
        return reduce(self._after, rounds, self._shared).held

    @np.errstate(all="ignore")
    def _after(self, old: Shared, past: Past) -> Shared:
        """`advance` in the listing."""
        recipe, t, zeros = self.recipe, old.held.round + 1, np.zeros_like(self.x)
        old = Shared(old.held, zeros) if past.restarted else old
        votes, usual = weigh(recipe, self._phi(t), past.deltas, old.strikes, old.usual)
        shares, Q = shares_of(votes), zeros
        for vote, share in zip(votes, shares, strict=True):
            if vote.delta.q.size:
                Q = applied(self.codec, vote.delta.q, Q, share * vote.kept)
        v: Vector = f32(self._phi(t) if any(shares) else 0) * old.G + Q
        lr = recipe.lr * self.factor(t) if recipe.own_optimizer else recipe.lr
        held = Held(t, old.held.x - f32(lr) * v, buffers(recipe, votes, old.held.b), self.frozen)
        strikes, kept = [vote.strikes for vote in votes], [vote.kept for vote in votes]
        if old.shares in ((), shares):
            return Shared(held, old.G + f32(recipe.beta) * Q, shares, strikes, usual, kept)
        return Shared(held, zeros, (), strikes, usual, kept)

    def _phi(self, t: int) -> float:
        return 1 if self.recipe.own_optimizer else self.factor(t)
