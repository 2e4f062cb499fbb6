"""How a model's named tensors map to the flat float32 vectors that training works on."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beer_flwr.errors import ConfigError

Array = NDArray[Any]
Vector = NDArray[np.float32]
Payload = NDArray[np.uint8]

BLOCK = 32
MAX_TENSORS = 65_536
MAX_VALUES = 2**31 - 1
MAX_AXES = 32
MAX_NAME = 1024


class Role(StrEnum):
    TRAINED = "trained"  # tracked and compressed
    BUFFER = "buffer"  # such as BatchNorm statistics: averaged, never compressed
    FROZEN = "frozen"  # copied once, when a node joins


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    role: Role = Role.TRAINED
    by_row: bool = False  # no block spans two rows, so an embedding's unused rows stay put
    aliases: tuple[str, ...] = field(default=(), compare=False)  # its names in a model's file

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_length(self) -> int:
        """The length of the runs that are each cut into blocks."""
        return self.shape[-1] if self.by_row else self.size

    def describe(self) -> str:
        rows = ", in blocks by row" if self.by_row else ""
        return f"{self.name!r} ({self.role}, shape {self.shape}{rows})"


def rows_are_cheap(shape: tuple[int, ...]) -> bool:
    """Whether a matrix can start a block at each row for under a third of a bit per value."""
    return len(shape) == 2 and shape[1] > 0 and math.ceil(shape[1] / BLOCK) * 8 / shape[1] < 0.33


@dataclass(frozen=True)
class Layout:
    """The tensors of a model, in the order in which they are laid end to end."""

    tensors: tuple[Tensor, ...]

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "Layout":
        """The layout of these tensors sorted by name, so that nodes agree on their order."""
        layout = cls(tuple(sorted(tensors, key=lambda tensor: tensor.name)))
        layout._require_limits()
        return layout

    def _require_limits(self) -> None:
        """Refuses a model beyond the protocol's limits, in a simulation too."""
        for count, most, what, fix in (
            (len(self.tensors), MAX_TENSORS, "tensors", "Stack small ones into larger ones"),
            (self.total_size, MAX_VALUES, "values", "Share only a part of it"),
        ):
            if count > most:
                raise ConfigError(
                    f"the model has {count:,} {what}, and the limit is {most:,}. {fix}."
                )
        for tensor in self.tensors:
            if len(tensor.name) > MAX_NAME or len(tensor.shape) > MAX_AXES:
                raise ConfigError(
                    f"the tensor {tensor.name!r:.80} is over the limit of {MAX_NAME:,} characters "
                    f"in a name, or of {MAX_AXES} axes. Rename or reshape it."
                )

    @classmethod
    def flat(cls, size: int) -> "Layout":
        return cls((Tensor("x", (size,)),))

    def select(self, role: Role) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.role is role]

    def size(self, role: Role = Role.TRAINED) -> int:
        return self._sizes[role]

    @property
    def total_size(self) -> int:
        """The number of values in all tensors, trained or not."""
        return sum(self._sizes.values())

    @cached_property
    def _sizes(self) -> dict[Role, int]:
        return {role: sum(tensor.size for tensor in self.select(role)) for role in Role}

    @property
    def block_count(self) -> int:
        return sum(
            tensor.size // tensor.row_length * math.ceil(tensor.row_length / BLOCK)
            for tensor in self.select(Role.TRAINED)
            if tensor.size
        )

    @cached_property
    def block_edges(self) -> NDArray[np.int64]:
        """Where each block of the trained vector begins, and where the last ends."""
        edges = []
        offset = 0
        for tensor in self.select(Role.TRAINED):
            if tensor.size:
                row = tensor.row_length
                rows = np.arange(offset, offset + tensor.size, row)
                edges.append(np.add.outer(rows, np.arange(0, row, BLOCK)).ravel())
            offset += tensor.size
        return np.concatenate([*edges, [offset]], dtype=np.int64)

    @property
    def block_starts(self) -> NDArray[np.int64]:
        return self.block_edges[:-1]

    @cached_property
    def block_lengths(self) -> NDArray[np.int64]:
        return np.diff(self.block_edges)

    def flatten(self, arrays: Mapping[str, Array], role: Role = Role.TRAINED) -> Vector:
        vector = np.empty(self.size(role), np.float32)
        with np.errstate(over="ignore"):  # callers check that the result is finite
            for name, view in self.views(vector, role).items():
                view[...] = arrays[name]
        return vector

    def views(self, vector: Vector, role: Role = Role.TRAINED) -> dict[str, Vector]:
        """Named views into `vector`. Leading axes, such as one for nodes, are kept."""
        views = {}
        offset = 0
        for tensor in self.select(role):
            part = vector[..., offset : offset + tensor.size]
            views[tensor.name] = part.reshape(vector.shape[:-1] + tensor.shape)
            offset += tensor.size
        return views

    def difference(self, fleet: "Layout") -> str | None:
        """The first way in which this layout departs from the fleet's, in words."""
        ours = {tensor.name: tensor for tensor in self.tensors}
        theirs = {tensor.name: tensor for tensor in fleet.tensors}
        for name in sorted(ours | theirs):
            if name not in theirs:
                return f"it has a tensor {name!r} that the fleet's model lacks"
            if name not in ours:
                return f"it lacks the fleet's tensor {name!r}"
            if ours[name] != theirs[name]:
                return f"it has {ours[name].describe()}, the fleet has {theirs[name].describe()}"
        if self.tensors != fleet.tensors:
            return "its tensors are in another order"
        return None


@dataclass
class Model:
    """The values of a layout. `frozen` may be a lazy view of the user's own tensors."""

    x: Vector
    buffers: Vector
    frozen: Mapping[str, Array]

    def copy(self) -> "Model":
        return Model(self.x.copy(), self.buffers.copy(), self.frozen)

    def named(self, layout: Layout) -> dict[str, Array]:
        return {**layout.views(self.x), **layout.views(self.buffers, Role.BUFFER), **self.frozen}
