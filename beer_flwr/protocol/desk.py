"""A relay's answers to the admin. Each raises Refuse for anyone else."""

import logging
from collections.abc import Callable
from itertools import count

from beer_flwr.protocol.attendance import Attendance
from beer_flwr.protocol.charter import open_plan
from beer_flwr.protocol.connections import Stream
from beer_flwr.protocol.identity import Identity, Refuse, blaming_the_sender
from beer_flwr.protocol.plans import review
from beer_flwr.protocol.relay import Relay
from beer_flwr.protocol.status import fleet_status
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

_MAX_CHALLENGE_BYTES = 32


class Desk:
    def __init__(self, relay: Relay) -> None:
        self._relay, self._state, self._pull_numbers = relay, relay.state, count(1)

    def status(self, who: Identity, request: pb.StatusRequest, now: float) -> pb.StatusResponse:
        who.require("admin", self._state.plan)
        status = standing(self._relay, now)
        status.log.CopyFrom(self._relay.log.store.tip())
        status.log_bytes = self._relay.log.store.size
        if request.with_plan:
            status.plan.CopyFrom(self._state.signed)
        return status

    def apply(self, who: Identity, request: pb.ApplyRequest, now: float) -> pb.ApplyResponse:
        who.require("admin", self._state.plan)
        if request.dry_run:
            plan = pb.Plan.FromString(request.plan.plan)
        else:
            with blaming_the_sender():
                plan = open_plan(request.plan, self._relay.authority)
        changes = review(plan, self._state, replace_run=request.replace_run)
        if not request.dry_run:
            self._relay.earlier = None
        if changes and not request.dry_run:
            log.info("plan %d: %s", plan.revision, "; ".join(changes))
            self._relay.adopt_plan(request.plan, now)
        return pb.ApplyResponse(changes=changes)

    def pull(self, who: Identity, request: pb.PullRequest, admin: Stream) -> Callable[[], object]:
        """Has the node's model sent to `admin`. Call the result when the admin has gone."""
        who.require("admin", self._state.plan)
        if not (node := self._relay.nodes.get(name := request.node)):
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, f"{name!r:.80} is not connected here.")
        node.pulls[number := next(self._pull_numbers)] = admin
        challenge = request.challenge[:_MAX_CHALLENGE_BYTES]
        wanted = pb.ExportWanted(pull=number, challenge=challenge, round=request.round)
        node.stream.send(pb.RelayFrame(export_wanted=wanted))
        return lambda: node.pulls.pop(number)


def standing(relay: Relay, now: float) -> pb.StatusResponse:
    """The fleet, as far as that relay knows it."""
    relays = [relay.name, *relay.peers]
    if relay.coordinator:
        return fleet_status(relay.state, relay.coordinator.attendance, relays, now)
    known = {
        name: Attendance(session, now, now, relays={peer.name})
        for peer in relay.peers.values()
        for name, session in peer.nodes.items()
    }
    for name, node in relay.nodes.items():
        known[name] = Attendance(node.session, now, now, relays={relay.name}, report=node.report)
    return fleet_status(relay.state, known, relays, now)
