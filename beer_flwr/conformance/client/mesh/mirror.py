"""The listing of section 15. What all members share follows from the payloads, to the bit."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beer_flwr.conformance.client.mirror import Delta, Mirror, applied, checksum, f32, marks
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


class MeshMirror(Mirror):
    def __init__(self, task: Conformance, recipe: pb.Recipe, *, exact: bool) -> None:
        super().__init__(task, recipe, exact=exact)
        self.before = self.held  # the last round
        self._forget()

    @property
    def held(self) -> Held:
        return Held(self.round, self.x, self.b, self.frozen)

    def take_up(self) -> None:
        super().take_up()
        self._forget()

    def _forget(self) -> None:
        self.G = self._g = self._e = np.zeros_like(self.x)
        self.unsettled: Delta | None = None  # published, and not completed
        self.last_deltas: Sequence[Delta] = []
        self._shares: list[float] | None = None

    def restart(self) -> None:
        if self.unsettled:
            self._e = self._e + f32(self._phi(self.round + 1)) * self._g
        self.G = self._g = np.zeros_like(self.x)
        self._shares = None

    @np.errstate(all="ignore")
    def follow(self, delta: Delta) -> None:
        """Checks the delta that the subject has published, or published anew."""
        recipe, t = self.recipe, self.round + 1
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
        if delta.checksum is None:
            require(t % 16, "A19", f"a checksum in round {t}", "none")
        else:
            expected = f"the checksum {checksum(self.G):08x} of G in round {t}"
            require(delta.checksum == checksum(self.G), "A17", expected, f"{delta.checksum:08x}")
        self.unsettled = delta

    @np.errstate(all="ignore")
    def outcome(self, deltas: Sequence[Delta]) -> tuple[Held, Vector, list[float]]:
        """The model after the next round, with `Q` and the shares. Lines 7 to 11."""
        recipe, t, total = self.recipe, self.round + 1, 0.0
        for delta in deltas:
            total += delta.n
        shares = [delta.n / total if total else 0 for delta in deltas]
        Q, mean = np.zeros_like(self.x), np.zeros(self.b.size)
        for delta, share in zip(deltas, shares, strict=True):
            Q, mean = applied(self.codec, delta.q, Q, share), mean + share * delta.b.astype(float)
        v: Vector = f32(self._phi(t) if total else 0) * self.G + Q
        lr = recipe.lr * self.factor(t) if recipe.own_optimizer else recipe.lr
        x: Vector = self.x - f32(lr) * v
        return Held(t, x, mean.astype(f32) if total else self.b, self.frozen), Q, shares

    def complete(self, deltas: Sequence[Delta]) -> None:
        assert self.unsettled
        new, Q, shares = self.outcome(deltas)
        zeros, beta = np.zeros_like(Q), f32(self.recipe.beta)
        q = applied(self.codec, self.unsettled.q, zeros)
        self._e = self._e - q if self.unsettled.n else zeros
        if self._shares in (None, shares):
            self.G, self._g, self._shares = self.G + beta * Q, self._g + beta * q, shares
        else:
            self.G, self._g, self._shares = zeros, zeros, None
        self.before, self.unsettled, self.last_deltas = self.held, None, deltas
        self.round, self.x, self.b = new.round, new.x, new.b
        self.models[self.round] = self.x, self.b

    def _phi(self, t: int) -> float:
        return 1 if self.recipe.own_optimizer else self.factor(t)
