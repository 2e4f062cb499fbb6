"""What a node publishes, and the copy of its state that its neighbours keep."""

import zlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from beer_flwr.core.compressors import Compressor, Payload, make_compressor
from beer_flwr.core.layout import Array, Layout, Vector
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.settings import Recipe

NOT_FINITE = "its model is no longer finite"

Weight = float | Array
"""What a node counts for: its examples, or 1. An array has one for each node of a fleet."""


class Compressors(NamedTuple):
    """The compressors of the two payloads of a delta on a graph."""

    model: Compressor
    tracker: Compressor

    @classmethod
    def of(cls, recipe: Recipe, layout: Layout) -> "Compressors":
        names = recipe.compressor, recipe.tracker_compressor or recipe.compressor
        return cls(*(make_compressor(name, layout) for name in names))


@dataclass(frozen=True)
class Delta:
    """What a node publishes in one round. On the mesh, `q` is its whole news."""

    round: int
    q: Payload
    q_g: Payload | None
    buffers: Vector
    weight: Weight = 1.0
    size: float | Array = 0.0  # of the gradient behind it, for the guard
    length: float | Array = 0.0  # on a graph: see `Links.around`
    proposal: Proposal = field(default_factory=Proposal, kw_only=True)  # on the mesh
    # On the mesh, a byte for each tensor: what a second compression must keep. See `mesh.EXACT`.
    care: bytes = field(default=b"", kw_only=True)

    @classmethod
    def passing(cls, round_: int, weight: float = 0) -> "Delta":
        """A delta without news, from a mesh member that rests or is set aside."""
        return cls(round_, np.zeros(0, np.uint8), None, np.zeros(0, np.float32), weight)

    @property
    def is_pass(self) -> bool:
        return not self.q.size


@dataclass
class PublicCopy:
    """A node's model `h` and tracker `g` as its deltas up to `round` tell them.

    The node holds one itself and changes it by `absorb` alone, so all copies are equal to the bit.
    """

    round: int
    h: Vector
    g: Vector  # empty without tracking
    buffers: Vector
    weight: Weight
    size: float | Array | None = None  # as in its last delta
    length: float | Array = 0.0

    def absorb(self, delta: Delta, compressors: Compressors) -> None:
        """Applies the next delta. After a PayloadError the copy is of no use."""
        compressors.model.add(self.h, delta.q)
        if delta.q_g is not None:
            compressors.tracker.add(self.g, delta.q_g)
        self.round, self.buffers, self.weight = delta.round, delta.buffers, delta.weight
        self.size, self.length = delta.size, delta.length

    def snapshot(self) -> "PublicCopy":
        return replace(self, h=self.h.copy(), g=self.g.copy())

    def checksum(self) -> int:
        return zlib.crc32(self.g.data, zlib.crc32(self.h.data))
