"""After the end: whether the relays should have the final model, and which node leaves it there.

OPEN --a node with the final model is connected--> UNDER_WAY --it says so--> STORED
  ^--------------it fails or disconnects---------------'                     |
  '--------------that node is revoked, or its key or a reader's is renewed---'
"""

from collections.abc import Mapping

from beer_flwr.protocol.attendance import Attendance
from beer_flwr.protocol.charter import Roll
from beer_flwr.wire import beer_pb2 as pb

OPEN, STORED = pb.Handover.STATE_OPEN, pb.Handover.STATE_STORED
UNDER_WAY = pb.Handover.STATE_UNDER_WAY

_MOST_READERS = 256  # further ones get a deposit of their own when they connect


def hand_over(
    plan: pb.Plan, membership: pb.Membership, attendance: Mapping[str, Attendance], *, ends: bool
) -> None:
    """Brings `membership.handover` up to date. With `ends`, the run ends with this membership."""
    if not membership.ended or plan.no_deposit:
        membership.ClearField("handover")
        return
    handover = membership.handover
    keys = {name: key for name, key in zip(plan.nodes, plan.keys, strict=False) if key}
    keyed = set(keys)
    here = {n: known.report for n, known in attendance.items() if known.relays and known.report}
    if handover.state == UNDER_WAY:
        asked = attendance.get(handover.node)
        if asked and asked.report and asked.report.deposited == handover.ticket:
            handover.state = STORED
        elif handover.node in here and here[handover.node].deposits:
            return

    lacking = {name for name, report in here.items() if report.deposits and not report.final}
    absent = keyed - {member.name for member in membership.members} if ends else set()
    unserved = (lacking & keyed) - set(handover.readers)
    holders = {name: report for name, report in here.items() if report.final}
    able = [name for name in plan.nodes if name in holders and holders[name].deposits]
    renewed = any(keys.get(name, key) != key for name, key in handover.keys.items())
    usable = handover.state == STORED and handover.node in plan.nodes and not renewed
    if usable and not (unserved and able):
        return

    readers = (lacking | absent | set(handover.readers)) & keyed
    readers -= holders.keys()
    # A dense model can outweigh all that a node has sent in the run, so it goes only where needed.
    thrifty = not plan.eager_deposit
    if not readers and any(r.stays or (r.can_stay and thrifty) for r in holders.values()):
        membership.ClearField("handover")
        return
    handover.state = OPEN
    handover.readers[:] = sorted(readers, key=lambda n: (n not in lacking, n))[:_MOST_READERS]
    if able:
        best = membership.evaluations.best.round
        handover.node = max(able, key=lambda n: any(e.round == best for e in holders[n].kept))
        handover.state, handover.ticket = UNDER_WAY, membership.version + 1
        handover.keys.clear()
        handover.keys.update({n: keys[n] for n in (handover.node, *handover.readers) if n in keys})


def as_told(handover: pb.Handover, name: str, roll: Roll) -> pb.Handover | None:
    """For a node's view."""
    if not handover.state:
        return None
    told = pb.Handover(state=handover.state, node=handover.node, ticket=handover.ticket)
    if handover.state == UNDER_WAY and name == handover.node:
        told.proofs.extend(roll.key_proof(each) for each in handover.readers if each in roll)
    elif name in handover.readers and handover.node in roll:
        told.is_reader = True
        told.proofs.append(roll.key_proof(handover.node))
    return told


def ticket_bytes(handover: pb.Handover) -> bytes:
    return handover.ticket.to_bytes(8)
