"""Who is here and who is a member: the coordinator's record of arrivals, reports and evictions.

    a node is   from                                      until
    absent      its stream's end, if it is no member      it arrives and reports
    present     that report, unless it is computing       `admit`
    a member    `admit`                                   `evict`, `bar` or `refuse`
    barred      `bar`, or a second crash in a short time  its wait is over

A member that has lost its stream stays one for the plan's `grace`.
"""

import logging
from collections.abc import Callable
from copy import deepcopy

from beer_flwr.protocol.backoff import Backoff
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.protocol.coordinator.wiring import next_id
from beer_flwr.protocol.identity import duplicate
from beer_flwr.text import some
from beer_flwr.wire import LOOP_ENDED
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout, decode_preferences, printable

log = logging.getLogger(__name__)

_STEADY_GRACES = 2  # A member that has stayed for so long is in no crash loop.
_RETURN_GRACES = 1 / 3  # A script whose loop has ended has this long to join again.

Dismiss = Callable[[str, pb.Dismissal, float], None]
"""Has the named relay refuse a node's process."""


class Register:
    """Admits, evicts and bars nodes. The coordinator makes memberships from its `members`."""

    def __init__(self, state: pb.RelayState, dismiss: Dismiss, now: float) -> None:
        self.members = {member.name: deepcopy(member) for member in state.membership.members}
        self.attendance = {
            name: Attendance(
                member.session, now, now, credentials=member.credentials, restored=True
            )
            for name, member in self.members.items()
        }
        self.notices = dict(state.membership.notices)
        self.ever_admitted = set(self.members)
        self.changed = True  # Something since the last decision may change the membership.
        self._state, self._plan, self._dismiss = state, state.plan, dismiss
        self._violations: Backoff[str] = Backoff()
        self._crashes: Backoff[str] = Backoff()
        self._ended_at: dict[str, float] = {}  # These nodes' loops ended before the run did.

    @property
    def quorum(self) -> int:
        """The nodes that training needs. A run that is to stop does so with any number."""
        return 1 if self._plan.stop else self._plan.min_nodes

    def has(self, member: pb.Member) -> bool:
        """Whether that very admission still stands."""
        return self.members.get(member.name, pb.Member()).incarnation == member.incarnation

    def present(self) -> set[str]:
        """The members, and the nodes that could be admitted now."""
        present = {
            name
            for name in self._plan.nodes
            if name in self.members or (name in self.attendance and self.attendance[name].can_join)
        } - self._violations.barred.keys()
        # One that was let in for want of others stays, since a member must have its links.
        steady = present - (self._crashes.barred.keys() - self.members.keys())
        return steady if len(steady) >= self.quorum else present

    # Coming

    def arrived(self, relay: str, arrival: pb.Arrival, now: float) -> bool:
        """Notes a node's new stream. Returns False if another process has its name."""
        name, session, layout = arrival.name, arrival.session, decode_layout(arrival.layout)
        preferences = decode_preferences(arrival.preferences)
        known = self.attendance.get(name)
        if known and known.session != session and known.relays:
            refusal = duplicate(name).refusal
            self._dismiss(relay, pb.Dismissal(name=name, session=session, refusal=refusal), now)
            return False
        if not known or known.session != session:
            self._crashed(name, "it was restarted", now)
            known = self.attendance[name] = Attendance(session, now, now, arrived_at=now)
        self._ended_at.pop(name, None)
        known.relays.add(relay)
        known.layout, known.preferences = layout, preferences
        known.never_aggregates = arrival.never_aggregates
        known.credentials = deepcopy(arrival.credentials)
        known.heard_at = known.moved_at = now
        self.changed = True
        return True

    def admit(self, new: pb.Membership, group: set[str], now: float, seed: str = "") -> None:
        """Makes members of the nodes in `group`, and lists all members in `new`."""
        newcomers = [n for n in self._plan.nodes if n in group and n not in self.members]
        for name in newcomers:
            known = self.attendance[name]
            known.restored, known.admitted_at = False, now
            self.ever_admitted.add(name)
            self.notices.pop(name, None)
            self.members[name] = pb.Member(
                name=name,
                session=known.session,
                incarnation=next_id(new),
                seed=name == seed,
                credentials=known.credentials,
            )
        if newcomers:
            log.info("admitted %s", some(newcomers))
        del new.members[:]
        new.members.extend(self.members[name] for name in sorted(self.members))

    # Leaving

    def departed(self, relay: str, departure: pb.Departure, now: float) -> None:
        known = self.attendance.get(departure.name)
        if not known or known.session != departure.session or relay not in known.relays:
            return
        known.relays.remove(relay)
        known.left_at = now - max(0, departure.silent_seconds)
        known.heard_at = max(known.heard_at, known.left_at)
        self.changed = True
        if departure.name in self.members and departure.reason.endswith(LOOP_ENDED):
            self._ended_at[departure.name] = now
        if departure.violation:
            self.bar(departure.name, printable(departure.reason), now)
        elif departure.reason:
            self.evict(departure.name, printable(departure.reason))
        elif not known.relays and self._crashes.strikes[departure.name]:
            self._crashed(departure.name, "it is gone again", now)  # It gets no grace this time.

    def plan_changed(self, roll: Roll) -> None:
        for name, known in list(self.attendance.items()):
            if not roll.vouch(name, known.credentials):
                self.evict(name, "it was revoked")
                del self.attendance[name]
        self.changed = True

    def evict(self, name: str, reason: str) -> None:
        if self.members.pop(name, None) and not self._state.membership.ended:
            log.warning("%s is out of the fleet: %s", name, reason)
            self.notices[name] = reason
            self.attendance[name].reported = self.attendance[name].restored = False
            self.changed = True

    def bar(self, name: str, reason: str, now: float) -> None:
        """Evicts a node, and keeps it out for longer each time."""
        seconds = self._violations.strike(name, now, self._plan.grace_seconds)
        self.evict(name, f"{reason}. It is barred for {seconds:g} s")

    def _crashed(self, name: str, reason: str, now: float) -> None:
        """Evicts a member that has crashed. One that does so again soon has to wait."""
        if name not in self.members:
            return
        first_wait = self._plan.grace_seconds / 12 if self._crashes.strikes[name] else 0
        if seconds := self._crashes.strike(name, now, first_wait):
            reason += f". It keeps crashing, and waits for {seconds:g} s"
        self.evict(name, reason)

    def refuse(self, name: str, code: "pb.Refusal.Code.ValueType", reason: str, now: float) -> None:
        """Evicts a node, and has its relay end its stream."""
        self.evict(name, reason)
        self.notices[name] = reason
        known, refusal = self.attendance.pop(name), pb.Refusal(code=code, reason=reason)
        for relay in sorted(known.relays):
            dismissal = pb.Dismissal(name=name, session=known.session, refusal=refusal)
            self._dismiss(relay, dismissal, now)

    def _release_deserted(self, now: float) -> None:
        """Ends the wait of members that lack a quorum without nodes that are not expected back."""
        since = now - _RETURN_GRACES * self._plan.grace_seconds
        ended = [name for name in self._plan.nodes if self._ended_at.get(name, now) < since]
        if ended and len(self._plan.nodes) - len(ended) < self.quorum:
            reason = (
                f"the training loop has ended early on {some(ended)}, and min-nodes asks for "
                f"{self.quorum:,}. To go on, start the nodes again, or lower fleet.min-nodes."
            )
            for name in sorted(self.members):
                self.refuse(name, pb.Refusal.CODE_DESERTED, reason, now)
            self._ended_at.clear()

    def expire(self, now: float) -> None:
        """Evicts the members that have been silent, or have held up the others, for too long."""
        self._release_deserted(now)
        grace, stall = self._plan.grace_seconds, self._plan.stall_seconds
        still = []
        for name, member in list(self.members.items()):
            known = self.attendance[name]
            if now - known.admitted_at >= _STEADY_GRACES * grace:
                self._crashes.forgive(name)
            if not known.relays and now - known.heard_at >= grace:
                self.evict(name, f"it was not heard from for {grace:g} s")
            elif known.relays and known.still_seconds(member, now) >= stall:
                still.append(name)
        busy = [name for name in still if self.attendance[name].is_busy(self.members[name])]
        if len(busy) < len(still) and not self._state.membership.paused:
            for name in busy:
                self.evict(name, f"it kept the others waiting for {stall:g} s")

        self.changed |= self._violations.release(now) | self._crashes.release(now)
