"""What the subject's state must be. Here is section 9 of the specification, which both forms share.

The step is written again in the mirrors, so that the one in the core is tested and not trusted.
They follow the payloads that the subject really sent, so any encoder can be checked.
"""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from beer_flwr.conformance.client.sizes import norm, require_size
from beer_flwr.conformance.script import Failure, require
from beer_flwr.core import random
from beer_flwr.core.compressors import Codec, Compressor, Payload, make_codec
from beer_flwr.core.compressors.dense import Gsgd, Identity
from beer_flwr.core.compressors.packing import unpack
from beer_flwr.core.layout import Role, Vector
from beer_flwr.errors import PayloadError
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, digest, encode_vector
from beer_flwr.wire.parcels import Parcel

INDEX = 1  # of the subject, in its bundle
ROUNDING = 1e-4  # the task's values are near 1
f32 = np.float32


@dataclass(frozen=True)
class Delta:
    round: int
    q: Payload
    q_g: Payload
    b: Vector
    n: float = 1
    size: int = 0  # as it travels, like the length
    length: int = 0
    checksum: int | None = None

    @classmethod
    def of(cls, parcel: Parcel) -> "Delta":
        (q, q_g, b), head = parcel.parts, parcel.header.delta
        crc = head.checksum if head.HasField("checksum") else None
        return cls(head.round, q, q_g, b.view("<f4"), weight_of(head), head.size, head.length, crc)

    def parcel(self) -> Parcel:
        head = pb.Delta(round=self.round, checksum=self.checksum, weight=unless_one(self.n))
        head.size, head.length = self.size, self.length
        return Parcel.of(pb.Header(delta=head), self.q, self.q_g, encode_vector(self.b))


def weight_of(head: pb.Delta | pb.Snapshot) -> float:
    return head.weight if head.HasField("weight") else 1


def unless_one(weight: float) -> float | None:
    return None if weight == 1 else weight


def checksum(*vectors: Vector) -> int:
    return zlib.crc32(b"".join(vector.tobytes() for vector in vectors))


def marks(frozen: Vector) -> bytes:
    """The conformance task has at most one frozen tensor."""
    return digest([frozen])[:16] if frozen.size else b""


def frozen_part(frozen: Vector) -> Payload:
    return np.append(np.uint8(1), encode_vector(frozen)) if frozen.size else NOTHING


def require_close(
    seen: Vector, expected: Vector, rule: str | None, what: str, slack: Vector | float = 0
) -> None:
    require(seen.size == expected.size, rule, f"{expected.size} values in {what}", seen.size)
    wrong = np.flatnonzero(~(abs(seen - expected) <= ROUNDING + (ROUNDING + slack) * abs(expected)))
    for i in wrong[:1]:
        count = f"{wrong.size} of {seen.size} values differ"
        raise Failure(f"{expected[i]:.7g} at index {i} of {what}", f"{seen[i]:.7g}; {count}", rule)


def require_bits(seen: Vector, expected: Vector, rule: str, what: str) -> None:
    require(seen.size == expected.size, rule, f"{expected.size} values in {what}", seen.size)
    for i in np.flatnonzero(seen.view("<u4") != expected.view("<u4"))[:1]:
        raise Failure(f"{expected[i]:.9g} at index {i} of {what}", f"{seen[i]:.9g}", rule)


def require_bytes(seen: Payload, expected: Payload, rule: str, what: str) -> None:
    require(seen.size == expected.size, rule, f"{expected.size} bytes in {what}", seen.size)
    for i in np.flatnonzero(seen != expected)[:1]:
        due = f"{expected[i : i + 8].tobytes().hex()} from byte {i} of {what}"
        raise Failure(due, seen[i : i + 8].tobytes().hex(), rule)


def unpacked(part: Payload, size: int, what: str) -> Payload:
    try:
        return unpack(part, size)
    except PayloadError as error:
        raise Failure(f"a payload as {what}", str(error), "P7") from None


def applied(codec: Codec, payload: Payload, vector: Vector, share: float = 1) -> Vector:
    total = vector.copy()
    codec.add_all(total, [payload], [share])
    return total


class Mirror:
    def __init__(self, task: Conformance, recipe: pb.Recipe, *, exact: bool) -> None:
        self.task = task
        self.recipe = recipe
        self.exact = exact
        self.weight = float(task.num_examples if recipe.weigh_examples else 1)
        initial = task.initial_model()
        self.round, self.x, self.b = 0, initial.x, initial.buffers
        self.frozen = task.layout.flatten(initial.frozen, Role.FROZEN)
        self.models = {0: (self.x, self.b)}  # what a checkpoint of each round holds
        self.has_round = False
        self.known = True  # whether `x` is the subject's to the bit
        self._m: Vector | None = None
        self._size = 0.0  # of its last gradient

    @cached_property
    def codec(self) -> Codec:
        return make_codec(self.recipe.compressor, self.task.layout)

    @cached_property
    def tracker_codec(self) -> Codec:
        return make_codec(
            self.recipe.tracker_compressor or self.recipe.compressor, self.task.layout
        )

    def hold(self, round_: int, x: Vector, b: Vector) -> None:
        self.round, self.x, self.b, self.known = round_, x, b, True
        self.has_round = False

    def restore(self, round_: int) -> None:
        self.hold(round_, *self.models[round_])

    def take_up(self) -> None:
        self.round = min(self.round, self.recipe.rounds)
        self.has_round, self._m = True, None

    def factor(self, t: int) -> float:
        phase = [each for each in self.phases if each.after < t][-1]
        left, horizon = max(0, phase.horizon - t + 1), phase.horizon
        return phase.scale * (min(1, 2 * left / horizon) if horizon else 1)

    @property
    def phases(self) -> list[pb.Phase]:
        recipe = self.recipe
        return [*recipe.phases] or [pb.Phase(scale=1, horizon=recipe.rounds * recipe.decay)]

    def local_training(
        self, t: int, start: Vector, correction: Vector | None = None
    ) -> tuple[Vector, Vector]:
        """The sum of the local steps' gradients, and the buffers as the task leaves them."""
        recipe, at = self.recipe, start
        lr, grad = recipe.lr * self.factor(t), start - self.task.target
        for k in range(1, recipe.local_steps):
            at = start - f32(lr) * grad
            if correction is not None:
                at = at - f32(lr * k) * correction
            grad = grad + (at - self.task.target)
        return grad, np.concatenate([at[:1], self.b[1:]]) if self.b.size else self.b

    def gradient(
        self, t: int, start: Vector, correction: Vector | None = None
    ) -> tuple[Vector, Vector]:
        recipe, (grad, b) = self.recipe, self.local_training(t, start, correction)
        self._size, grad = norm(grad), f32(recipe.outer_lr) * grad
        if self._m is None and recipe.damping:
            self._m = np.zeros_like(grad)
        if self._m is not None and recipe.momentum:
            grad = f32(recipe.momentum) * self._m + f32(1 - recipe.momentum) * grad
        self._m = grad
        return grad, b

    def check_delta(self, delta: Delta, b: Vector, rule: str) -> None:
        """Its weight, its size and its buffers."""
        expected = f"the weight {self.weight:g} in delta {delta.round}"
        require(delta.n == self.weight, "A10", expected, f"{delta.n:g}")
        if self.recipe.guard:
            require_size(delta.size, self._size, "G1", f"the size of delta {delta.round}")
        require_close(delta.b, b, rule, f"the buffers of round {delta.round}")

    def check_payload(self, part: Payload, z: Vector, t: int, name: str = "q") -> None:
        """The subject had `z` to encode."""
        codec = self.tracker_codec if name == "q_g" else self.codec
        what = f"the {name} of round {t}"
        payload = unpacked(part, codec.size, what) if isinstance(codec, Compressor) else part
        try:
            decoded = applied(codec, payload, np.zeros_like(z))
        except PayloadError as error:
            raise Failure(f"a valid payload as {what}", str(error), "C2") from None
        before, after = (float(np.linalg.norm(each)) for each in (z, z - decoded))
        if isinstance(codec, Identity):
            require_close(decoded, z, None, what)
        elif isinstance(codec, Compressor):
            slack = 1.1 if isinstance(codec, Gsgd) else 1  # it contracts only on average
            expected = f"{what} to leave an error below |z| = {before:.6g}"
            require(after < slack * before or after < ROUNDING, "C3", expected, f"{after:.6g}")
        else:
            most = ((1 - codec.alpha) ** 0.5 + ROUNDING) * before + ROUNDING
            expected = f"{what} to leave an error of at most {most:.6g}"
            require(after <= most, "Z8", expected, f"{after:.6g}")
        if self.exact and isinstance(codec, Compressor):
            place = 2 * (t - 1) + (name == "q_g")
            seed = random.outputs(random.node_seed(self.recipe.seed, INDEX), 1, place)[..., 0]
            require_bytes(payload, codec.encode(z, seed), "C4", what)
