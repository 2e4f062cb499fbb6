"""What one node keeps about each neighbour, and the sums that the step needs from them."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors import Compressor
from beer_flwr.core.layout import Vector
from beer_flwr.core.step import Delta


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
                compressor.add(copy, payload)
        self.buffers = delta.buffers
        self.round = delta.round


class Neighbours:
    """The Neighbourhood of one node. Sums run in the given order, which fixes their rounding."""

    def __init__(self, neighbours: Iterable[Neighbour]) -> None:
        self._neighbours = list(neighbours)

    def pull_model(self, x: Vector, h: Vector, gamma: float) -> None:
        self._add_pulls(x, h, [each.h for each in self._neighbours], factor=gamma)

    def pull_tracker(self, v: Vector, g: Vector, factor: float) -> None:
        self._add_pulls(v, g, [each.g for each in self._neighbours], factor=factor)

    def mix_buffers(self, buffers: Vector) -> Vector:
        total = np.zeros_like(buffers)
        for neighbour in self._neighbours:
            total += _pull(neighbour.weight, neighbour.buffers, buffers)
        return total

    def advance_flows(self, v: Vector, g: Vector, gamma: float) -> None:
        theirs, flows = [n.g for n in self._neighbours], [n.flow for n in self._neighbours]
        self._add_pulls(v, g, theirs, flows, scale=gamma)

    def _add_pulls(
        self,
        total: Vector,
        ours: Vector,
        theirs: list[Vector],
        flows: list[Vector] | None = None,
        *,
        scale: float = 1,
        factor: float = 1,
    ) -> None:
        """`scale` is for each link's weight, and `factor` for the sum."""
        weights = [scale * neighbour.weight for neighbour in self._neighbours]
        if kernels.compiled:
            rows = kernels.addresses([ours, *theirs, *(flows or ())])[1:]
            ends, flow_rows = rows[: len(theirs)], rows[len(theirs) :] or None
            kernels.compiled.add_pulls(
                total, ours, [0, len(ends)], ends, flow_rows, weights, factor
            )
            return
        terms = np.zeros_like(ours)
        for link, weight in enumerate(weights):
            term = _pull(weight, theirs[link], ours)
            terms += np.add(flows[link], term, out=flows[link]) if flows else term
        terms *= np.float32(factor)
        total += terms


def _pull(weight: float, theirs: Vector, ours: Vector) -> Vector:
    difference = theirs - ours
    difference *= np.float32(weight)
    return difference


def checksum(h: Vector, g: Vector) -> int:
    """The CRC-32 of a node's public copies."""
    return zlib.crc32(g.data, zlib.crc32(h.data))
