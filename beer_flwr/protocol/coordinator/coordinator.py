"""What the coordinators of a graph and of the mesh share: the roll call, pauses and the end.

The run's state is in the stored membership, so it outlasts the relay's process.

    state       the membership has   and waits for
    gathering   no members           all planned nodes, or a quorum for `grace`, and then a seed
    training    members              every member to finish
    paused      `paused`             what those words say: a quorum, a leader, or an agreed round
    ended       `ended`              a plan with more rounds, which has it gather again
"""

import logging
import math
from abc import ABC, abstractmethod
from copy import deepcopy

from beer_flwr.core.layout import Layout
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.coordinator.disputes import Disputes
from beer_flwr.protocol.coordinator.election import Election
from beer_flwr.protocol.coordinator.pacing import next_pace
from beer_flwr.protocol.coordinator.register import Dismiss, Register
from beer_flwr.protocol.coordinator.result_tracker import track_results
from beer_flwr.protocol.coordinator.steering import (
    asks_for_more,
    is_change_due,
)
from beer_flwr.text import are, counted, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import last_round

log = logging.getLogger(__name__)

_LOOK_SECONDS, _LOOK_SECONDS_A_NODE = 0.25, 0.001
_REWORD_SECONDS_A_NODE = 0.01


class Coordinator(ABC):
    """Decides a run's membership.

    `arrived`, `departed`, `reported` and `heard_of` only take notes, which `decide` acts on.
    """

    def __init__(self, state: pb.RelayState, roll: Roll, dismiss: Dismiss, now: float) -> None:
        self.state, self.plan, self.register = state, state.plan, Register(state, dismiss, now)
        self.attendance, self._members = self.register.attendance, self.register.members
        self._election = Election(state, self.register)
        self._disputes = Disputes(state, self.register)
        self._quorum_since = math.inf  # A quorum has been online since this time.
        self._look_at = self._reword_at = now
        self._heard = False  # A node has reported or left since the last decision.
        self._newest_revision = 0  # No node has shown a newer plan.
        self.register.plan_changed(roll)

    def arrived(self, relay: str, arrival: pb.Arrival, now: float) -> None:
        if self.register.arrived(relay, arrival, now):
            self._election.check(arrival.name, self._election.layout, now)

    def departed(self, relay: str, departure: pb.Departure, now: float) -> None:
        self.register.departed(relay, departure, now)
        self._heard = True

    def reported(self, name: str, session: int, report: pb.Report, now: float) -> None:
        known = self.attendance.get(name)
        if not known or known.session != session or report.run != self.plan.run:
            return
        self.register.changed |= known.take(report, now)
        self._heard |= report.HasField("evaluation") or self.state.membership.ended
        member = self._members.get(name)
        if member and known.report_as(member):
            last = last_round(self.state.membership.recipe)
            if self.state.newest_checkpoint < report.checkpoint <= last:
                self._remember_checkpoint(report.checkpoint)
            if report.complaints:
                self._disputes.hear(name, report, now)

    def _remember_checkpoint(self, round_: int) -> None:
        """Notes the newest checkpoint, which a later seed must come close to.

        A member that skips checkpoints holds that round back, so that it can still seed the fleet.
        """
        reports = (known.report for name, known in self.attendance.items() if name in self._members)
        older = [each.checkpoint for each in reports if each.skipped_checkpoint]
        self.state.newest_checkpoint = max(self.state.newest_checkpoint, min([round_, *older]))

    def heard_of(self, revision: int) -> None:
        """Notes that a node has shown the charter of a plan, without the plan itself."""
        self._newest_revision = max(self._newest_revision, revision)
        self.register.changed = True

    def decide(self, now: float) -> pb.Membership | None:
        """The next membership, if it differs. Store it before anyone hears of it."""
        old = self.state.membership
        new = self._after_the_end(old) if old.ended else self._revise(old, now)
        heard, self._heard = self._heard, False
        return track_results(self.state, self.attendance, new) if new or heard else None

    def _revise(self, old: pb.Membership, now: float) -> pb.Membership | None:
        self.register.expire(now)
        reports = [self.attendance[name].report for name in self._members]
        pace = 0 if self.plan.patient else next_pace(old.pace, reports)
        # A pause may end with time alone, and a leader's log moves on without any report.
        is_time_to_look = (old.paused or old.leader) and now >= self._look_at
        if not (self.register.changed or pace != old.pace or is_time_to_look):
            return None
        self._look_at = now + max(_LOOK_SECONDS, len(self.plan.nodes) * _LOOK_SECONDS_A_NODE)
        self.register.changed = False
        new = deepcopy(old)
        new.pace, new.revision = pace, self.plan.revision
        goes_on = is_change_due(self.plan, old) and asks_for_more(self.plan, old)
        if self._has_finished(old, now, goes_on=goes_on) and self._members:
            log.info("every member has finished: run %s has ended", old.run)
            new.ended, new.paused = True, ""
            self.register.admit(new, set(), now)  # One may have been evicted just now.
            del new.links[:]
        else:
            self._regroup(old, new, now)
            self._disputes.to_reopen = set()
            notices = self.register.notices
            new.notices.clear()
            new.notices.update({name: notices[name] for name in self.plan.nodes if name in notices})
        if self._newest_revision > self.plan.revision:
            new.paused = (
                f"the fleet has plan {self._newest_revision}, which this relay has lost. "
                "Run `beer apply`."
            )
        if new == old or self._put_off_rewording(old, new, now):
            return None
        if new.paused and new.paused != old.paused:
            log.info("paused: %s", new.paused)
        if old.paused and not new.paused:
            for known in self.attendance.values():
                known.moved_at = now
        new.version += 1
        return new

    def _after_the_end(self, old: pb.Membership) -> pb.Membership | None:
        goes_on = is_change_due(self.plan, old)  # A promotion may ask for more rounds too.
        if old.revision == self.plan.revision and not goes_on:
            return None
        new = deepcopy(old)
        new.revision, new.version = self.plan.revision, old.version + 1
        if goes_on:
            log.info("run %s goes on", old.run)
            new.ended, self.register.changed = False, True
            self._quorum_since = math.inf
            self._members.clear()
            for known in self.attendance.values():
                known.reported = False  # Each starts again as a new process.
        self.register.admit(new, set(), 0)
        return new

    def _put_off_rewording(self, old: pb.Membership, new: pb.Membership, now: float) -> bool:
        """Whether to hold back a membership that only rewords a pause.

        While a large fleet gathers, telling every node of each arrival would swamp the relay.
        """
        if now < self._reword_at and old.paused and new.paused:
            as_before = deepcopy(new)
            as_before.paused = old.paused
            if as_before == old:
                return True
        self._reword_at = now + len(self.plan.nodes) * _REWORD_SECONDS_A_NODE
        return False

    # Choosing members and links

    @abstractmethod
    def _has_finished(self, old: pb.Membership, now: float, *, goes_on: bool) -> bool:
        """Whether the run may end now. With `goes_on`, the plan asks for more rounds."""

    @abstractmethod
    def _regroup(self, old: pb.Membership, new: pb.Membership, now: float) -> None:
        """Sets the members, the links and any pause of `new`, which is a copy of `old`."""

    def _take_attendance(self, now: float) -> tuple[set[str], Layout | None]:
        """Who is present, and the run's layout once that is known."""
        register, layout = self.register, self._election.layout
        if not layout and not self._why_await(register.present(), now):
            layout = self._election.elect_layout(now)
        present = register.present()
        online = sum(bool(self.attendance[name].relays) for name in present)
        self._quorum_since = min(self._quorum_since, now) if online >= register.quorum else math.inf
        return present, layout

    def _log_seed(self, name: str) -> None:
        round_ = self.attendance[name].report.round
        log.info("%s seeds run %s at round %d", name, self.state.membership.run, round_)

    def _why_no_quorum(self, group: set[str]) -> str:
        if len(group) >= (quorum := self.register.quorum):
            return ""
        absent = some(name for name in self.plan.nodes if name not in group)
        return (
            f"min-nodes asks for {counted(quorum, 'node')}, and {len(group):,} "
            f"{are(len(group))} here. Waiting for {absent}."
        )

    def _why_await(self, present: set[str], now: float) -> str:
        """Whom a start would still wait for, in words. It is empty if there is nobody."""
        known, grace = present | self._election.misfits, self.plan.grace_seconds
        awaited = [name for name in self.plan.nodes if name not in known]
        is_waiting = awaited and now - self._quorum_since < grace
        return f"waiting up to {grace:g} s for {some(awaited)}." if is_waiting else ""
