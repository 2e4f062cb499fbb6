"""A relay's answers to the admin. Each raises Refuse for a caller that may not ask."""

import logging
from collections.abc import Callable
from itertools import count

from beer_flwr.protocol.charter import open_plan
from beer_flwr.protocol.connections import Stream
from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.protocol.coordinator.status import fleet_status
from beer_flwr.protocol.identity import Identity, Refuse, Role, blaming_the_sender
from beer_flwr.protocol.plans import review
from beer_flwr.protocol.relay.log_feed import QUEUE_BYTES, Feed
from beer_flwr.protocol.relay.relay import Relay
from beer_flwr.protocol.results import BEST
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES

log = logging.getLogger(__name__)

_MAX_CHALLENGE_BYTES = 32


class AdminService:
    """Serves the calls Status, Apply and Pull. Nodes and other relays may pull a result too."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._state, self._pull_numbers = relay, relay.state, count(BEST + 1)

    def status(self, who: Identity, request: pb.StatusRequest, now: float) -> pb.StatusResponse:
        who.require("admin", self._state.plan)
        status = standing(self._relay, now)
        if status.ended:
            status.results.CopyFrom(self._relay.results.describe(self._relay.roll))
        if request.with_plan:
            status.plan.CopyFrom(self._state.signed)
            status.layout.CopyFrom(self._state.membership.layout)
        return status

    @blaming_the_sender
    def apply(self, who: Identity, request: pb.ApplyRequest, now: float) -> pb.ApplyResponse:
        who.require("admin", self._state.plan)
        if request.dry_run:
            plan = pb.Plan.FromString(request.plan.plan)
        else:
            plan = open_plan(request.plan, self._relay.authority)
        changes = review(plan, self._state, replace_run=request.replace_run)
        if not request.dry_run:
            self._relay.earlier = None
            if changes:
                log.info("plan %d: %s", plan.revision, "; ".join(changes))
                self._relay.adopt_plan(request.plan, now)
        return pb.ApplyResponse(changes=changes)

    def pull(self, who: Identity, request: pb.PullRequest, admin: Stream) -> Callable[[], object]:
        """Has what is asked for sent to `admin`. Call the result when the caller has gone."""
        if not request.node and not request.HasField("log"):
            return self._send_result(who, request.round, admin)
        who.require("admin", self._state.plan)
        if not request.node:
            return self._send_log(request.log, admin)
        if not (node := self._relay.nodes.get(name := request.node)):
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, f"{name!r:.80} is not connected here.")
        node.pulls[number := next(self._pull_numbers)] = admin
        challenge = request.challenge[:_MAX_CHALLENGE_BYTES]
        wanted = pb.ExportWanted(pull=number, challenge=challenge, round=request.round)
        node.stream.send(pb.RelayFrame(export_wanted=wanted))
        return lambda: node.pulls.pop(number)

    def _send_log(self, asked: pb.LogFrame, admin: Stream) -> Callable[[], object]:
        def send(frame: pb.LogFrame) -> None:
            admin.send(pb.RelayFrame(log=frame))

        store = self._relay.log.store
        feed = Feed(store, admin, send, CHUNK_BYTES)
        if not asked.HasField("fetch"):
            feed.follow(asked.follow)
        elif asked.fetch.ticket == store.ticket:
            feed.fetch(asked.fetch)
        else:
            send(pb.LogFrame(tip=store.tip()))
        return lambda: feed.follow(pb.Follow(stop=True))

    def _send_result(self, who: Identity, round_: int, reader: Stream) -> Callable[[], object]:
        roles: list[Role] = ["node", "relay"]
        who.require(next(filter(who.has_role, roles), "admin"), self._state.plan)
        if not (chunks := self._relay.results.chunks(round_)):
            raise Refuse(pb.Refusal.CODE_UNAVAILABLE, f"{self._relay.name} does not have it.")

        def pump() -> None:
            while reader.queued_bytes < QUEUE_BYTES and (chunk := next(chunks, None)):
                reader.send(pb.RelayFrame(chunk=chunk))

        reader.on_room = pump
        pump()
        return lambda: None


def standing(relay: Relay, now: float) -> pb.StatusResponse:
    """The fleet's status, as far as that relay knows it."""
    known = relay.coordinator.attendance if relay.coordinator else _attendance(relay, now)
    status = fleet_status(relay.state, known, [relay.name, *relay.peers], now)
    status.log.CopyFrom(relay.log.store.tip())
    status.log_bytes = relay.log.store.size
    return status


def _attendance(relay: Relay, now: float) -> dict[str, Attendance]:
    """What a relay that does not coordinate knows of the nodes."""
    known = {
        name: Attendance(session, now, now, relays={peer.name})
        for peer in relay.peers.values()
        for name, session in peer.nodes.items()
    }
    for name, node in relay.nodes.items():
        known[name] = Attendance(node.session, now, now, relays={relay.name}, report=node.report)
    return known
