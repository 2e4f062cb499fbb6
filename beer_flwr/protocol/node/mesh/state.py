"""What members hold alike besides the model, as the parts of a snapshot or a checkpoint."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from beer_flwr.core.layout import Layout, Model, Payload, Role, Vector
from beer_flwr.core.step.decision import Decision, Proposal
from beer_flwr.core.step.mesh import Common
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.log.snapshots import as_part, pieces_of
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_vector, parse
from beer_flwr.wire.parcels import decode_proposal, decode_typical, proposal_fields, typical_fields

OPTIMIZER = "optimizer"
_STATE, _ESTIMATE, _WITHHELD = "state", "estimate", "withheld/"


def state_parts(common: Common) -> dict[str, Payload]:
    """The parts that describe `common`, in its own memory. An estimate of zero is left out."""
    proposal = Proposal(common.decision.settings, common.decision.idle)
    state = pb.CommonState(
        began=common.began,
        fades=common.fades,
        peak_weight=common.peak_weight,
        last=pb.Sum(
            weight=common.weight, **typical_fields(common.typical), **proposal_fields(proposal)
        ),
    )
    parts = {_STATE: np.frombuffer(state.SerializeToString(deterministic=True), np.uint8)}
    parts |= {_ESTIMATE: as_part(common.G)} if common.G.any() else {}
    return parts | {f"{_WITHHELD}{n}": as_part(values) for n, values in common.withheld.items()}


def load_state(common: Common, parts: Mapping[str, Payload]) -> None:
    """Fills in a new Common from the parts of a snapshot or a checkpoint."""
    if _STATE not in parts:
        raise PayloadError("a snapshot without the members' state")
    state = parse(pb.CommonState, parts[_STATE].tobytes(), "a snapshot")
    last = decode_proposal(state.last)
    common.began, common.fades, common.peak_weight = state.began, state.fades, state.peak_weight
    common.weight, common.typical = state.last.weight, decode_typical(state.last)
    common.decision = Decision(last.changes, last.idle)
    if _ESTIMATE in parts:
        common.G = _values(parts[_ESTIMATE], common.G.shape)
    for number, tensor in enumerate(common.layout.select(Role.TRAINED)):
        if (part := parts.get(f"{_WITHHELD}{number}")) is not None:
            common.withheld[number] = _values(part, tensor.shape)


def with_tensors(layout: Layout, own: Model, parts: Mapping[str, Payload]) -> Model:
    """A copy of `own`, with those of its pieces replaced that are among the parts."""
    model, frozen = own.copy(), {}
    views = layout.views(model.x) | layout.views(model.buffers, Role.BUFFER)
    for name, piece in pieces_of(layout).items():
        tensor = piece.tensor
        if (part := parts.get(name)) is None:
            continue
        if tensor.role is Role.FROZEN:  # A mask may hold infinities.
            frozen[tensor.name] = (
                _sized(part, tensor.shape).copy().view("<f4").reshape(tensor.shape)
            )
        else:
            piece.of(views)[...] = _values(part, (piece.size,))
    if frozen:
        model.frozen = ChainMap(frozen, cast(Any, own.frozen))  # It copies none of the others.
    return model


def _values(part: Payload, shape: tuple[int, ...]) -> Vector:
    return decode_vector(_sized(part, shape).copy()).reshape(shape)


def _sized(part: Payload, shape: tuple[int, ...]) -> Payload:
    if part.size != 4 * np.prod(shape, dtype=np.int64):
        raise PayloadError("a snapshot with a part of another size than the model's")
    return part
