"""What the subject's state must be, by section 8 of the specification.

The step is written again here, so that the one in the core is tested and not trusted. The public
copies follow the payloads that the subject really sent, so any encoder can be checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beer_flwr.conformance.script import Failure, require
from beer_flwr.core import random
from beer_flwr.core.compressors import Compressor, Payload, make_compressor
from beer_flwr.core.compressors.dense import Gsgd, Identity
from beer_flwr.core.compressors.packing import unpack
from beer_flwr.core.layout import Role, Vector
from beer_flwr.core.links import checksum
from beer_flwr.errors import PayloadError
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel

INDEX = 1  # of the subject, in its bundle
f32 = np.float32

_ROUNDING = 1e-4  # the task's values are near 1


@dataclass(frozen=True)
class Public:
    """A node's public state after some round."""

    h: Vector
    g: Vector
    b: Vector


@dataclass(frozen=True)
class Pull:
    """A link that counts in a round."""

    link: int
    weight: float
    public: Public


def require_close(seen: Vector, expected: Vector, rule: str | None, what: str) -> None:
    require(seen.size == expected.size, rule, f"{expected.size} values in {what}", seen.size)
    wrong = np.flatnonzero(~np.isclose(seen, expected, rtol=_ROUNDING, atol=_ROUNDING))
    for i in wrong[:1]:
        count = f"{wrong.size} of {seen.size} values differ"
        raise Failure(f"{expected[i]:.7g} at index {i} of {what}", f"{seen[i]:.7g}; {count}", rule)


class Mirror:
    def __init__(self, task: Conformance, recipe: pb.Recipe, *, exact: bool) -> None:
        self.task = task
        self.recipe = recipe
        self.last_round = recipe.rounds + recipe.consensus_rounds
        self.exact = exact
        self.weight = 1.0  # of the gradient
        initial = task.initial_model()
        self.x, self.b = initial.x, initial.buffers
        self.frozen = task.layout.flatten(initial.frozen, Role.FROZEN)
        self.round = 0
        self.models = {0: self.x}
        self.publics: dict[int, Public] = {}  # empty while it has no round
        self.known = True  # whether `x` is the subject's to the bit
        self._m: Vector | None = None
        self._flows: dict[int, Vector] = {}

    def compressor(self, round_: int) -> Compressor:
        training = round_ <= self.recipe.rounds
        name = self.recipe.compressor if training else self.recipe.closing_compressor
        return make_compressor(name, self.task.layout)

    def hold(self, round_: int, x: Vector, *, known: bool) -> None:
        self.round, self.x, self.known = round_, x, known
        self.publics = {}

    def take_round(self) -> None:
        g = np.zeros(self.x.size * self.recipe.tracking, f32)
        self.publics = {self.round: Public(self.x, g, self.b)}
        self._m = None

    def follow(self, delta: Parcel, pulls: Sequence[Pull]) -> None:
        """Takes the next round, and checks the subject's delta against it."""
        recipe, own = self.recipe, self.publics[self.round]
        q_h, q_g, buffers = delta.parts
        self.round += 1
        g, gamma = own.g, 0.8
        with np.errstate(all="ignore"):
            if self.round <= recipe.rounds:
                gamma = recipe.gamma
                share = 2 * (recipe.rounds - self.round + 1) / recipe.rounds
                lr = f32(recipe.lr * (min(1, share) if recipe.decay else 1))
                sends = recipe.tracking and self._is_tracker_round(self.round)
                may_skip = self._m is None or not sends
                require(sends or not q_g.size, "A12", f"no q_g in round {self.round}", "one")
                require(q_g.size or may_skip, "A4", f"a q_g in round {self.round}", "none")
                v = self._track(self._gradient(lr), own.g, pulls)
                if q_g.size:
                    g = self._apply(q_g, v, own.g, "q_g")
                if recipe.tracking and recipe.damping and self._is_tracker_round(self.round - 1):
                    lean = sum(f32(p.weight) * (p.public.g - own.g) for p in pulls)
                    v = v + f32(recipe.damping * gamma) * lean
                self.x = self.x - lr * v
            self.x = self.x + f32(gamma) * sum(f32(p.weight) * (p.public.h - own.h) for p in pulls)
            self.b = self.b + f32(gamma) * sum(f32(p.weight) * (p.public.b - self.b) for p in pulls)
            h = self._apply(q_h, self.x, own.h, "q_h")
        require_close(buffers.view("<f4"), self.b, "A8", f"the buffers of round {self.round}")
        self.models[self.round], self.known = self.x, self.exact
        self.publics[self.round] = Public(h, g, buffers.view("<f4"))

        header = delta.header.delta
        if header.HasField("checksum"):
            due = checksum(h, g)
            expected = f"the checksum {due:08x}, of its own payloads up to round {self.round}"
            require(header.checksum == due, "A2", expected, f"{header.checksum:08x}")
        else:
            require(self.round % 16, "L12", f"a checksum in round {self.round}", "none")

    def _is_tracker_round(self, round_: int) -> bool:
        return (round_ - 2) % (self.recipe.tracker_interval or 1) == 0

    def _gradient(self, lr: np.float32) -> Vector:
        at = self.x
        total = at - self.task.target
        for _ in range(self.recipe.local_steps - 1):
            at = self.x - lr * total
            total = total + (at - self.task.target)
        if self.b.size:
            self.b = np.concatenate([at[:1], self.b[1:]])
        return total * f32(self.weight) * f32(self.recipe.outer_lr or 1)

    def _track(self, gradient: Vector, g: Vector, pulls: Sequence[Pull]) -> Vector:
        momentum = self.recipe.momentum
        if self._m is None and self.recipe.tracking and self.recipe.damping:
            self._m = np.zeros_like(gradient)
        if self._m is not None and momentum:
            gradient = f32(momentum) * self._m + f32(1 - momentum) * gradient
        self._m = gradient
        if not self.recipe.tracking:
            return gradient
        gamma = self.recipe.gamma if self._is_tracker_round(self.round - 1) else 0
        self._flows = {
            p.link: self._flows.get(p.link, 0) + f32(gamma * p.weight) * (p.public.g - g)
            for p in pulls
        }
        return sum(self._flows.values(), np.zeros_like(g)) + gradient

    def _apply(self, payload: Payload, private: Vector, public: Vector, name: str) -> Vector:
        compressor, z = self.compressor(self.round), private - public
        what = f"the {name} of round {self.round}"
        try:
            payload = unpack(payload, compressor.size)
        except PayloadError as error:
            raise Failure(f"a payload as {what}", str(error), "P7") from None
        try:
            decoded = compressor.decode(payload)
        except PayloadError as error:
            raise Failure(f"a valid payload as {what}", str(error), "C2") from None
        if isinstance(compressor, Identity):
            require_close(decoded, z, None, what)
        else:
            before, after = np.linalg.norm(z), np.linalg.norm(z - decoded)
            slack = 1.1 if isinstance(compressor, Gsgd) else 1  # it contracts only on average
            expected = f"{what} to leave an error below |z| = {before:.6g}"
            require(after < slack * before, "C3", expected, f"{after:.6g}")
        if self.exact:
            place = 2 * (self.round - 1) + (name == "q_g")
            seed = random.outputs(random.node_seed(self.recipe.seed, INDEX), 1, place)[..., 0]
            due = compressor.encode(z, seed)
            for i in np.flatnonzero(payload != due)[:1]:
                expected = f"{due[i : i + 8].tobytes().hex()} from byte {i} of {what}"
                raise Failure(expected, payload[i : i + 8].tobytes().hex(), "C4")
        return public + decoded
