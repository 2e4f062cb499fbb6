"""What one node keeps about each neighbour, and the sums that the step needs from them."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from beer_flwr.core.compressors import Compressor
from beer_flwr.core.layout import Vector, is_finite
from beer_flwr.core.step import Delta
from beer_flwr.errors import PayloadError


@dataclass
class Neighbour:
    """A copy of a neighbour's public state after `round`, and the link's flow.

    The two ends of a link compute exactly opposite flows, so all flows sum to zero and `v` tracks
    the mean gradient. Dropping a link at both ends, at any time, keeps that true.
    """

    weight: float
    round: int
    h: Vector
    g: Vector
    buffers: Vector
    flow: Vector = field(init=False)

    def __post_init__(self) -> None:
        self.flow = np.zeros(self.g.shape, np.float32)

    def absorb(self, delta: Delta, compressor: Compressor) -> None:
        """Applies the neighbour's next delta. After a PayloadError the copy is of no use."""
        for copy, payload in ((self.h, delta.q_h), (self.g, delta.q_g)):
            if payload is not None:
                with np.errstate(over="ignore"):
                    copy += compressor.decode(payload)
                if not is_finite(copy):
                    raise PayloadError("a delta that overflows")
        self.buffers = delta.buffers
        self.round = delta.round


class Neighbours:
    """The Neighbourhood of one node. Sums run in the given order, which fixes their rounding."""

    def __init__(self, neighbours: Iterable[Neighbour]) -> None:
        self._neighbours = list(neighbours)

    def mix_model(self, h: Vector) -> Vector:
        total = np.zeros_like(h)
        for neighbour in self._neighbours:
            total += _pull(neighbour.weight, neighbour.h, h)
        return total

    def mix_buffers(self, buffers: Vector) -> Vector:
        total = np.zeros_like(buffers)
        for neighbour in self._neighbours:
            total += _pull(neighbour.weight, neighbour.buffers, buffers)
        return total

    def advance_flows(self, g: Vector, gamma: float) -> Vector:
        total = np.zeros_like(g)
        for neighbour in self._neighbours:
            neighbour.flow += _pull(gamma * neighbour.weight, neighbour.g, g)
            total += neighbour.flow
        return total


def _pull(weight: float, theirs: Vector, ours: Vector) -> Vector:
    difference = theirs - ours
    difference *= np.float32(weight)
    return difference


def checksum(h: Vector, g: Vector) -> int:
    """The CRC-32 of a node's public copies."""
    return zlib.crc32(g.data, zlib.crc32(h.data))
