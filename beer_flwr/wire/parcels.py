"""What neighbours send each other: parcels, and the sizes that they may have."""

import math
import struct
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import contains
from typing import Any

import numpy as np

from beer_flwr.core.compressors import Payload, make_codec
from beer_flwr.core.compressors.packing import pack, unpack
from beer_flwr.core.layout import Layout, Role
from beer_flwr.core.step.clipping import Typical
from beer_flwr.core.step.closing import Closing, Mean
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.guard import SIZE_SHIFT
from beer_flwr.core.step.mesh import Sum
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.state import Compressors, Delta, PublicCopy
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.codec import MAX_FRAME_BYTES, NOTHING, decode_vector, encode_bits, encode_vector

CHECKSUM_ROUNDS = 16
# An optimizer's state: so many vectors like the model, and the names and counters of each tensor.
_OPTIMIZER_VECTORS, _OPTIMIZER_TENSOR_BYTES = 8, 8192


@dataclass(frozen=True)
class Parcel:
    """A message between neighbours: a header, and a body in parts."""

    header: pb.Header
    parts: Sequence[Payload]

    @classmethod
    def of(cls, header: pb.Header, *parts: Payload) -> "Parcel":
        header.sizes[:] = [part.size for part in parts]
        return cls(header, parts)

    @classmethod
    def split(cls, header: pb.Header, body: Payload) -> "Parcel":
        if sum(header.sizes) != body.size:
            raise PayloadError("a parcel of another length than its header says")
        return cls(header, [body[a:b] for a, b in pairwise(accumulate(header.sizes, initial=0))])

    def whole(self) -> pb.Whole:
        return pb.Whole(header=self.header, data=b"".join(part.data for part in self.parts))


def encode_delta(
    delta: Delta, checksum: int | None = None, *, pack_as: Compressors | None = None
) -> Parcel:
    payloads = [NOTHING if payload is None else payload for payload in (delta.q, delta.q_g)]
    if pack_as:
        payloads = [
            pack(each, compressor.scale_bytes) if each.size else each
            for each, compressor in zip(payloads, pack_as, strict=True)
        ]
    head = pb.Delta(
        round=delta.round,
        checksum=checksum,
        weight=_unless_one(delta),
        size=encode_size(float(delta.size)),
        length=encode_size(float(delta.length)),
        care=delta.care,
        **proposal_fields(delta.proposal),
    )
    return Parcel.of(pb.Header(delta=head), *payloads, encode_vector(delta.buffers))


def decode_delta(parcel: Parcel, *, unpack_as: Compressors | None = None) -> Delta:
    q, q_g, buffers = parcel.parts
    if unpack_as:
        q = unpack(q, unpack_as.model.size)
        q_g = unpack(q_g, unpack_as.tracker.size) if q_g.size else q_g
    head = parcel.header.delta
    numbers = _weight(head), decode_size(head.size), decode_size(head.length)
    parts = q, q_g if q_g.size else None, decode_vector(buffers)
    return Delta(head.round, *parts, *numbers, proposal=decode_proposal(head), care=head.care)


def follow_delta(copy: PublicCopy, parcel: Parcel, compressors: Compressors) -> bool:
    """Applies a neighbour's next delta. False if its checksum says that the copy has gone wrong."""
    copy.absorb(decode_delta(parcel, unpack_as=compressors), compressors)
    head = parcel.header.delta
    return not head.HasField("checksum") or head.checksum == copy.checksum()


def encode_snapshot(copy: PublicCopy, *, with_h: bool = True) -> Parcel:
    """A public copy as a parcel, in the copy's own memory."""
    size = None if copy.size is None else encode_size(float(copy.size))
    header = pb.Header(snapshot=pb.Snapshot(round=copy.round, weight=_unless_one(copy), size=size))
    h = encode_vector(copy.h) if with_h else NOTHING
    g = encode_vector(copy.g) if copy.g.any() else NOTHING
    return Parcel.of(header, h, g, encode_vector(copy.buffers))


def decode_snapshot(parcel: Parcel, own: PublicCopy) -> PublicCopy:
    """The public copy in a parcel. If that leaves out `h`, it is the receiver's `own`."""
    h, g, buffers = map(decode_vector, parcel.parts)
    head = parcel.header.snapshot
    h, g = h if h.size else own.h.copy(), g if g.size else np.zeros(own.g.shape, np.float32)
    size = decode_size(head.size) if head.HasField("size") else None
    return PublicCopy(head.round, h, g, buffers, _weight(head), size)


def encode_mean(mean: Mean, era: int) -> Parcel:
    header = pb.Header(mean=pb.Mean(era=era, weight=mean.weight))
    return Parcel.of(header, mean.payload, encode_vector(mean.buffers))


def decode_mean(parcel: Parcel) -> Mean:
    payload, buffers = parcel.parts
    return Mean(payload, decode_vector(buffers), _checked(parcel.header.mean.weight))


def encode_sum(total: Sum, serial: int = 0) -> Parcel:
    """A sum as a parcel for the parent, or without a serial for the log."""
    fields = typical_fields(total.typical) | proposal_fields(total.proposal)
    head = pb.Sum(weight=total.weight, fades=total.fades, **fields)
    if serial:
        head.round, head.serial, head.care = total.round, serial, total.care
        head.buffers_weight = total.buffers_weight
    return Parcel.of(pb.Header(sum=head), encode_vector(total.buffers), *total.payloads)


def decode_sum(parcel: Parcel) -> Sum:
    head, (buffers, *payloads) = parcel.header.sum, parcel.parts
    return Sum(
        head.round,
        tuple(payloads),
        _checked(head.weight),
        decode_vector(buffers.copy()),
        _checked(head.buffers_weight),
        decode_typical(head),
        decode_proposal(head),
        head.fades,
        head.care,
    )


def typical_fields(typical: Typical) -> dict[str, Any]:
    """The fields of a Sum that hold the guard's medians."""
    return {
        "size": encode_size(typical.size),
        "length": encode_size(typical.length),
        "typical_weight": typical.weight,
    }


def decode_typical(head: pb.Sum) -> Typical:
    return Typical(decode_size(head.size), decode_size(head.length), _checked(head.typical_weight))


def proposal_fields(proposal: Proposal) -> dict[str, Any]:
    """The fields of a Delta or a Sum that hold a proposal."""
    idle = encode_bits(proposal.idle)
    return {"changes": proposal.changes, "idle": idle, "behind": proposal.behind}


def decode_proposal(head: pb.Delta | pb.Sum) -> Proposal:
    if not all(map(math.isfinite, head.changes.values())):
        raise PayloadError("a setting that is not finite")
    return Proposal(dict(head.changes), int.from_bytes(head.idle, "little"), head.behind)


def encode_size(size: float) -> int:
    return int.from_bytes(struct.pack("<f", size), "little") >> SIZE_SHIFT


def decode_size(code: int) -> float:
    if code >= 0x7F800000 >> SIZE_SHIFT:
        raise PayloadError("a size that is not finite")
    return float(struct.unpack("<f", (code << SIZE_SHIFT).to_bytes(4, "little"))[0])


def decode_whole(whole: pb.Whole, sizes: "Sizes") -> Parcel:
    sizes.check(whole.header)
    header = deepcopy(whole.header)  # A reference would keep the outer message alive.
    return Parcel.split(header, np.frombuffer(whole.data, np.uint8).copy())


def _unless_one(sender: Delta | PublicCopy) -> float | None:
    return None if sender.weight == 1 else float(sender.weight)


def _weight(head: pb.Delta | pb.Snapshot) -> float:
    return _checked(head.weight) if head.HasField("weight") else 1.0


def _checked(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise PayloadError(f"a weight of {weight}")
    return weight


def most_optimizer_bytes(layout: Layout) -> int:
    return _OPTIMIZER_VECTORS * 4 * layout.size() + _OPTIMIZER_TENSOR_BYTES * len(layout.tensors)


class Sizes:
    """The sizes that each part of a parcel may have in a run."""

    def __init__(self, layout: Layout, recipe: Recipe) -> None:
        trained, buffers = 4 * layout.size(), 4 * layout.size(Role.BUFFER)
        self._marks = [(frozen.MARK_BYTES * len(layout.select(Role.FROZEN)),)]
        payload = make_codec(recipe.compressor, layout).size
        tracker = Compressors.of(recipe, layout).tracker.size if recipe.tracking else 0
        self._payload, self._mesh = range(1, payload + 1), recipe.mesh
        self._allowed: dict[str | None, Sequence[Sequence[int]]] = {
            "sync": [],
            "delta": [self._payload, range(tracker + 1), (buffers,)],
        }
        if recipe.mesh:
            self._allowed |= {"receipt": [], "sum": [(0, buffers)]}
        else:
            self._allowed |= {
                "probe": [],
                "model": [(0, trained), (buffers,), range(frozen.most_bytes(layout) + 1)],
                "snapshot": [(0, trained), (0, trained * recipe.tracking), (buffers,)],
            }
        if recipe.closes:
            self._allowed["mean"] = [range(1, Closing(layout).size + 1), (buffers,)]
        kinds = (self._marks, *self._allowed.values())
        self.model_bytes = trained + buffers
        self.most_bytes = max(sum(choices[-1] for choices in parts) for parts in kinds)
        if recipe.mesh:  # A sum may carry a few payloads as they are.
            self.most_bytes = buffers + 2 * max(trained, payload)
        # With `G`, what is withheld from idle tensors, and the manifest.
        others = 2 * trained + most_optimizer_bytes(layout) + MAX_FRAME_BYTES
        self.most_snapshot_bytes = 4 * layout.total_size + others

    def check(self, header: pb.Header) -> None:
        """Raises PayloadError unless the run allows a parcel of this kind and these sizes."""
        if (allowed := self._choices(header)) is None:
            raise PayloadError("a parcel of a kind that does not travel along this run's links")
        if len(allowed) != len(header.sizes) or not all(map(contains, allowed, header.sizes)):
            raise PayloadError(
                f"a {header.WhichOneof('kind')} with parts of {header.sizes[:5]} bytes, "
                f"where the model allows {[choices[-1] for choices in allowed]}"
            )

    def _choices(self, header: pb.Header) -> Sequence[Sequence[int]] | None:
        kind = header.WhichOneof("kind")
        if kind == "sync" and header.sync.HasField("model"):
            return self._marks
        if kind == "sum" and self._mesh:
            return [*self._allowed[kind], *[self._payload] * (len(header.sizes) - 1)]
        if kind == "delta" and self._mesh and header.sizes[:1] == [0]:  # It is a pass.
            return [(0,)] * 3
        return self._allowed.get(kind)
