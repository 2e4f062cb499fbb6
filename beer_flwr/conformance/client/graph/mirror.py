"""The listings of sections 13 and 16."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from beer_flwr.conformance.client.graph.closing import ClosingCode
from beer_flwr.conformance.client.mirror import (
    Delta,
    Mirror,
    applied,
    checksum,
    f32,
    require_bits,
    require_bytes,
    require_close,
    unpacked,
)
from beer_flwr.conformance.client.sizes import norm, require_size
from beer_flwr.conformance.script import require
from beer_flwr.core.layout import Vector
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel


@dataclass(frozen=True)
class Public:
    """A node's public state after some round."""

    h: Vector
    g: Vector
    b: Vector
    n: float
    size: int | None = None


@dataclass(frozen=True)
class Pull:
    """A link that counts in a round."""

    link: int
    weight: float
    public: Public


@dataclass(frozen=True)
class Mean:
    """Decoded."""

    x: Vector
    b: Vector
    weight: float


class GraphMirror(Mirror):
    def __init__(self, task: Conformance, recipe: pb.Recipe, *, exact: bool) -> None:
        super().__init__(task, recipe, exact=exact)
        self.code = ClosingCode(task.layout)
        self.publics: dict[int, Public] = {}  # since it took up its model
        self._first_size = 0.0
        self._flows: dict[int, Vector] = {}
        self._unmixed = False  # line 12 is left until it is known which links it heard

    @property
    def own(self) -> Public:
        return self.publics[self.round]

    def restore(self, round_: int) -> None:
        super().restore(round_)
        self.known = self.exact or not round_

    def take_up(self) -> None:
        super().take_up()
        g = np.zeros(self.x.size * self.recipe.tracking, f32)
        n = self.weight if self.round < self.recipe.rounds else 0
        self.publics, self._unmixed = {self.round: Public(self.x, g, self.b, n)}, False
        if self.recipe.guard:
            self._first_size = norm(self.local_training(self.round + 1, self.x)[0])

    def check_probe(self, probe: pb.Probe) -> None:
        require_size(probe.size, self._first_size, "G3", "the size in its Probe")

    def after(self, old: Public, delta: Delta) -> Public:
        g = applied(self.tracker_codec, delta.q_g, old.g) if delta.q_g.size else old.g
        return Public(applied(self.codec, delta.q, old.h), g, delta.b, delta.n, delta.size)

    @np.errstate(all="ignore")
    def follow(self, delta: Delta, pulls: Sequence[Pull]) -> None:
        """Computes the next round, and checks the subject's delta against it."""
        self._finish_round(pulls)
        recipe, own, t = self.recipe, self.own, self.round + 1
        v, self.b = self.gradient(t, self.x)
        if recipe.tracking:
            v = v + self._flow(pulls, advance=self._sends(t - 1))
        due = self._sends(t) and len(self.publics) > 1
        expected = f"{'a' if due else 'no'} q_g in round {t}"
        require(due == bool(delta.q_g.size), "A12", expected, f"{delta.q_g.size} bytes")
        if due:
            self.check_payload(delta.q_g, v - own.g, t, "q_g")
        if self._sends(t - 1) and recipe.damping:
            lean = self._pull(pulls, lambda their: their.g - own.g)
            v = v + f32(recipe.damping * recipe.tracker_gamma) * lean
        self.x = self.x - f32(recipe.lr * self.factor(t)) * v
        if not recipe.mix_after:
            self._mix(pulls)
        self.check_payload(delta.q, self.x - own.h, t)
        self.check_delta(delta, self.b, "A8")
        self.round, self.known, self._unmixed = t, self.exact, recipe.mix_after
        self.publics[t], self.models[t] = self.after(own, delta), (self.x, self.b)

        if delta.checksum is None:
            require(t % 16, "L12", f"a checksum in round {t}", "none")
        else:
            crc = checksum(self.own.h, self.own.g)
            expected = f"the checksum {crc:08x}, of its own payloads up to round {t}"
            require(delta.checksum == crc, "A2", expected, f"{delta.checksum:08x}")

    def follow_mean(
        self, parcel: Parcel, pulls: Sequence[Pull], children: Sequence[tuple[Mean, Vector]]
    ) -> Mean:
        """Checks the mean of the subject's subtree. Each child comes with its `h`."""
        self._finish_round(pulls)
        y, c, total = self.x, self.b, self.own.n
        for child, _ in children:
            total += child.weight
            share = f32(child.weight / total if total else 0)
            y, c = y + share * (child.x - y), c + share * (child.b - c)
        payload = unpacked(parcel.parts[0], self.code.size, "its Mean")
        seen, k = self._read(parcel), payload[: self.code.tensors]
        require(seen.weight == total, "F2", f"a Mean of the weight {total:g}", seen.weight)
        slack = (2 ** self.code.per_value(k) / 2**23).astype(f32)
        require_close(seen.x, y, "F2", "its subtree's mean", slack)
        require_close(seen.b, c, "F2", "the buffers of its subtree's mean")
        if self.exact:
            k = self.code.reference_k(y, [self.own.h, *(h for _, h in children)])
            require_bytes(payload, self.code.encode(y, self.own.h, k), "C4", "its Mean")
        return seen

    def adopt(self, final: Mean) -> None:
        self.x, self.b = final.x, final.b
        self.models[self.recipe.rounds + 1] = self.x, self.b

    def check_final(self, parcel: Parcel) -> None:
        """What it hands on to its children."""
        seen = self._read(parcel)
        require_bits(seen.x, self.x, "F3", "the Mean for its children")
        require_bits(seen.b, self.b, "F3", "the buffers of the Mean for its children")

    def _read(self, parcel: Parcel) -> Mean:
        payload = unpacked(parcel.parts[0], self.code.size, "its Mean")
        k = payload[: self.code.tensors]
        require(k.max() <= 16, "F1", "no k above 16", k.tolist())
        x = self.code.decode(payload, self.own.h)
        return Mean(x, parcel.parts[1].view("<f4"), parcel.header.mean.weight)

    def _sends(self, t: int) -> bool:
        return self.recipe.tracking and (t - 2) % self.recipe.tracker_interval == 0

    def _ratio(self, pull: Pull) -> float:
        return pull.public.n / self.own.n if pull.public.n < self.own.n else 1

    def _pull(self, pulls: Sequence[Pull], gap: Callable[[Public], Vector]) -> Vector:
        terms = (f32(self._ratio(p) * p.weight) * gap(p.public) for p in pulls)
        return sum(terms, np.zeros((), f32))

    def _flow(self, pulls: Sequence[Pull], *, advance: bool) -> Vector:
        g, gamma = self.own.g, self.recipe.tracker_gamma
        flows = self._flows = {p.link: self._flows.get(p.link, np.zeros_like(g)) for p in pulls}
        for p in pulls if advance else ():
            flows[p.link] = flows[p.link] + f32(gamma * p.weight) * (p.public.g - g)
        return sum((f32(self._ratio(p)) * flows[p.link] for p in pulls), np.zeros_like(g))

    def _mix(self, pulls: Sequence[Pull]) -> None:
        gamma = f32(self.recipe.gamma)
        self.x = self.x + gamma * self._pull(pulls, lambda their: their.h - self.own.h)
        self.b = self.b + gamma * self._pull(pulls, lambda their: their.b - self.b)

    def _finish_round(self, pulls: Sequence[Pull]) -> None:
        if self._unmixed:
            self._mix(pulls)
            self.models[self.round], self._unmixed = (self.x, self.b), False
