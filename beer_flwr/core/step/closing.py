"""How a graph's nodes end with one model: their weighted mean, up a spanning tree and back down.

A node sends its parent the mean of its subtree. The root then has the fleet's, and each node hands
that on to its children. So a node sends at most two messages, however large the graph is.

Both are coded against the sender's public copy `h`, which the receiver holds. Each tensor's values
lose the low bits that are far below their distance from `h`, and the rest travel exactly. The root
alone rounds the final model, so every node ends with the same bits.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from beer_flwr.core.compressors import Payload
from beer_flwr.core.compressors.packing import pack_whole, unpack
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Role, Vector
from beer_flwr.core.step.state import NOT_FINITE
from beer_flwr.errors import DivergedError, PayloadError, payload_number

_MOST_DROPPED = 16  # which leaves a bfloat16
_STEPS_IN_A_DISTANCE = 16
_PIECE = 1 << 16
_EXACT_VALUES = 64  # so small a tensor loses nothing


@dataclass(frozen=True)
class Mean:
    """The coded mean of some nodes' models. `weight` is the sum of their weights."""

    payload: Payload
    buffers: Vector
    weight: float


class Closing:
    """Averages and codes the models of one layout at the end of a graph's run."""

    def __init__(self, layout: Layout) -> None:
        ends = np.cumsum([tensor.size for tensor in layout.select(Role.TRAINED)]).tolist()
        self._tensors = [slice(*each) for each in zip([0, *ends], ends, strict=False)]
        self.size = len(ends) + 4 * layout.size()

    @np.errstate(over="ignore", invalid="ignore")
    def gather(
        self, model: Model, weight: float, h: Vector, children: Sequence[tuple[Mean, Vector]]
    ) -> Mean:
        """The mean of a node's subtree. Each child comes with its `h`.

        A PayloadError has the `index` of the child at fault.
        """
        x, buffers = model.x.copy(), model.buffers.copy()
        for index, (child, its_h) in enumerate(children):
            with payload_number(index):
                theirs = self.decode(child.payload, its_h)[0]
            weight += child.weight
            share = np.float32(child.weight / weight if weight else 0)
            for mean, values in ((x, theirs), (buffers, child.buffers.copy())):
                values -= mean  # so that equal values stay exactly as they are
                values *= share
                mean += values
            del theirs, values
        if not (is_finite(x) and is_finite(buffers)):
            raise DivergedError(NOT_FINITE)
        dropped = self._spare_bits(x, [h, *(its_h for _, its_h in children)])
        return Mean(self.encode(x, h, dropped), buffers, weight)

    def adopt(
        self, model: Model, final: Mean, its_h: Vector, h: Vector | None
    ) -> tuple[Mean, float]:
        """Makes `model` the final one. With `h`, the result is that model for the node's children.

        The number is how far the node's own model was from it, over its norm.
        """
        x, dropped = self.decode(final.payload, its_h)
        model.x -= x
        drift = _norm(model.x) / (_norm(x) or 1)
        model.x[...], model.buffers[...] = x, final.buffers
        payload = final.payload if h is None else self.encode(x, h, dropped)
        return Mean(payload, final.buffers, final.weight), drift

    def _spare_bits(self, x: Vector, references: Sequence[Vector]) -> Payload:
        """How many low bits each tensor can lose, given its distance from the public copies."""
        dropped = np.zeros(len(self._tensors), np.uint8)
        for index, part in enumerate(self._tensors):
            distance, norm = max(_norm(x[part] - h[part]) for h in references), _norm(x[part])
            if x[part].size > _EXACT_VALUES and distance and norm:
                bits = 23 + np.log2(distance / norm / _STEPS_IN_A_DISTANCE)
                dropped[index] = np.clip(bits, 0, _MOST_DROPPED)
        return dropped

    def encode(self, x: Vector, h: Vector, dropped: Payload) -> Payload:
        payload = np.empty(self.size, np.uint8)
        payload[: dropped.size] = dropped
        planes = payload[dropped.size :].reshape(4, -1)  # the high bytes are mostly zero
        for part, bits in self._parts(dropped):
            steps = (_rounded(x[part], bits) - _rounded(h[part], bits)).view(np.int32)
            zigzag = (steps << 1) ^ (steps >> 31)
            planes[:, part] = zigzag.astype("<i4", copy=False).view(np.uint8).reshape(-1, 4).T
        return pack_whole(payload)

    def decode(self, packed: Payload, h: Vector) -> tuple[Vector, Payload]:
        dropped, body = np.split(unpack(packed, self.size), [len(self._tensors)])
        if body.size != 4 * h.size or dropped.max() > _MOST_DROPPED:
            raise PayloadError("a closing payload that does not fit the model")
        x, planes = np.empty(h.size, np.uint32), body.reshape(4, -1)
        for part, bits in self._parts(dropped):
            zigzag = planes[:, part].T.copy().view("<u4").ravel()
            x[part] = (_rounded(h[part], bits) + ((zigzag >> 1) ^ -(zigzag & 1))) << bits
        if not is_finite(x.view(np.float32)):
            raise PayloadError("a closing payload with a non-finite value")
        return x.view(np.float32), dropped.copy()

    def _parts(self, dropped: Payload) -> Iterable[tuple[slice, np.uint32]]:
        """Each tensor's slices with its dropped bits. They are short, to keep temporaries small."""
        for tensor, bits in zip(self._tensors, map(np.uint32, dropped), strict=True):
            for start in range(tensor.start, tensor.stop, _PIECE):
                yield slice(start, min(start + _PIECE, tensor.stop)), bits


def _rounded(values: Vector, bits: np.uint32) -> Array:
    """The bit patterns of the values, rounded and shifted right by `bits`."""
    words: Array = (values.view(np.uint32) + np.uint32(1 << int(bits) >> 1)) >> bits
    return words


def _norm(values: Vector) -> float:
    return float(np.sqrt(np.einsum("i,i->", values, values, dtype=np.float64)))
