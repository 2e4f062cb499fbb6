"""Messages, layouts, recipes and vectors, to and from their wire form."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from beer_flwr.core.compressors import Payload
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import (
    MAX_AXES,
    MAX_NAME,
    MAX_TENSORS,
    MAX_VALUES,
    Array,
    Layout,
    Role,
    Tensor,
    Vector,
)
from beer_flwr.core.step.settings import Phase, Preferences, Recipe, Training
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb

MAX_FRAME_BYTES = 16 << 20
_MAX_TEXT = 500

NOTHING: Payload = np.zeros(0, np.uint8)

_ROLES = {
    Role.TRAINED: pb.Tensor.ROLE_TRAINED,
    Role.BUFFER: pb.Tensor.ROLE_BUFFER,
    Role.FROZEN: pb.Tensor.ROLE_FROZEN,
}


_M = TypeVar("_M", bound=Message)


def parse(kind: type[_M], data: bytes, what: str) -> _M:
    """Decodes a message from another party. `what` names it in the PayloadError if that fails."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise PayloadError(f"{what} that does not parse") from None


def encode_layout(layout: Layout) -> pb.Layout:
    return pb.Layout(
        tensors=[
            pb.Tensor(name=t.name, shape=t.shape, role=_ROLES[t.role], by_row=t.by_row)
            for t in layout.tensors
        ]
    )


def decode_layout(message: pb.Layout) -> Layout:
    if len(message.tensors) > MAX_TENSORS:
        raise PayloadError(f"a model of more than {MAX_TENSORS:,} tensors")
    roles = {number: role for role, number in _ROLES.items()}
    tensors = {}
    for t in message.tensors:
        if (
            t.role not in roles
            or t.name in tensors
            or len(t.name) > MAX_NAME
            or not t.by_row <= len(t.shape) <= MAX_AXES
            or max(t.shape, default=0) > MAX_VALUES
        ):
            raise PayloadError(f"a model with the invalid tensor {t.name!r:.80}")
        tensors[t.name] = Tensor(t.name, tuple(t.shape), roles[t.role], t.by_row)
    layout = Layout(tuple(tensors.values()))
    if not layout.size() or layout.total_size > MAX_VALUES:
        raise PayloadError(f"a model with nothing to train, or with over {MAX_VALUES:,} values")
    return layout


def encode_recipe(recipe: Recipe) -> pb.Recipe:
    return pb.Recipe(**asdict(recipe))


def decode_recipe(message: pb.Recipe) -> Recipe:
    phases = tuple(Phase(**_values(each, Phase)) for each in message.phases)
    values: dict[str, Any] = _values(message, Recipe) | {"phases": phases}
    return Recipe(**values)


def last_round(recipe: pb.Recipe) -> int:
    """The number of a run's last round, which is the closing round if it has one."""
    return recipe.rounds + recipe.closes


def encode_training(training: Training) -> pb.Training:
    return pb.Training(**asdict(training))


def decode_training(message: pb.Training) -> Training:
    return Training(**_values(message, Training))


def encode_preferences(preferences: Preferences) -> pb.Preferences:
    return pb.Preferences(**asdict(preferences))


def decode_preferences(message: pb.Preferences) -> Preferences:
    if not (0 <= message.lr < math.inf and 0 <= message.momentum < 1):
        raise PayloadError("a preferred lr or momentum that is out of range")
    return Preferences(**_values(message, Preferences))


def _values(message: Any, kind: type[Recipe | Phase | Training | Preferences]) -> dict[str, Any]:
    """A message's fields by the names of its twin dataclass, with None for an absent one."""
    optional = {field.name for field in message.DESCRIPTOR.fields if field.has_presence}
    return {
        name: None if name in optional and not message.HasField(name) else getattr(message, name)
        for name in (field.name for field in fields(kind))
    }


def encode_bits(bits: int) -> bytes:
    """The shortest bit string in which just the bits of that number are set."""
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def encode_vector(vector: Vector) -> Payload:
    """The vector's bytes, in its own memory."""
    return vector.astype("<f4", copy=False).view(np.uint8)


def decode_vector(payload: Payload) -> Vector:
    """The float32 values in a payload. Raises PayloadError unless all are finite."""
    vector: Vector = np.require(payload.view("<f4"), np.float32, ["ALIGNED", "WRITEABLE"])
    if not is_finite(vector):
        raise PayloadError("a non-finite value")
    return vector


def digest(arrays: Iterable[Array]) -> bytes:
    """SHA-256 of the arrays as little-endian float32, end to end."""
    return sha256(np.asarray(array, "<f4", order="C").ravel().data for array in arrays)


def sha256(parts: Iterable[bytes | memoryview]) -> bytes:
    """SHA-256 of the parts, end to end, without a copy of them."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def printable(text: str) -> str:
    """Another party's words, made safe for one line of a log or a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_MAX_TEXT])
