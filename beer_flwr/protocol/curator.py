"""What the coordinator decides about the fleet's models, beside who trains them."""

import logging
from collections.abc import Mapping
from copy import copy

from beer_flwr.protocol.attendance import Attendance
from beer_flwr.protocol.handover import UNDER_WAY, hand_over
from beer_flwr.protocol.ranking import rank
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)


def curate(
    state: pb.RelayState, new: pb.Membership | None, attendance: Mapping[str, Attendance]
) -> pb.Membership | None:
    """The next membership, if any: `new`, or else the standing one, with what the reports add."""
    old = state.membership
    base = new or old
    # Copying a large membership costs far more than finding that nothing has changed.
    draft = pb.Membership(ended=base.ended, version=base.version, recipe=base.recipe)
    draft.evaluations.CopyFrom(base.evaluations)
    draft.handover.CopyFrom(base.handover)
    ends = base.ended and not old.ended
    draft.members.extend(base.members if ends else ())
    rank(
        state.plan,
        draft,
        {m.name: attendance[m.name] for m in base.members if m.name in attendance},
    )
    hand_over(state.plan, draft, attendance, ends=ends)
    if (draft.evaluations, draft.handover) == (base.evaluations, base.handover):
        return new
    if draft.handover.state == UNDER_WAY and draft.handover != base.handover:
        log.info("%s leaves the final model at the relays", draft.handover.node)
    new = new or copy(old)
    new.evaluations.CopyFrom(draft.evaluations)
    new.handover.CopyFrom(draft.handover)
    new.version += 1
    return new
