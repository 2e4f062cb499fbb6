"""The next membership: its members and links, who seeds, and when the run has ended."""

import logging
from copy import copy

from beer_flwr.core.layout import Layout
from beer_flwr.core.step.settings import MESH, NO_EXAMPLES
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.coordinator.disputes import Disputes
from beer_flwr.protocol.coordinator.election import Election
from beer_flwr.protocol.coordinator.leadership import Leadership
from beer_flwr.protocol.coordinator.pacing import next_pace
from beer_flwr.protocol.coordinator.register import Dismiss, Register
from beer_flwr.protocol.coordinator.result_tracker import ResultTracker
from beer_flwr.protocol.coordinator.seeding import choose_seed, why_not_seed
from beer_flwr.protocol.coordinator.steering import (
    asks_for_more,
    is_change_due,
    reschedule,
    steer,
    steer_mesh,
)
from beer_flwr.protocol.coordinator.wiring import rewire
from beer_flwr.protocol.graph import groups, links_among, pair
from beer_flwr.protocol.log.store import LogStore
from beer_flwr.text import are, assignments, counted, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe, last_round

log = logging.getLogger(__name__)

_REWORD_SECONDS_A_NODE = 0.01
_LOOK_SECONDS, _LOOK_SECONDS_A_NODE = 0.25, 0.001


class Coordinator:
    """Events only take note. `decide` turns the notes into the next membership."""

    def __init__(
        self, state: pb.RelayState, roll: Roll, log_: LogStore, dismiss: Dismiss, now: float
    ) -> None:
        self.state, self.plan, self.register = state, state.plan, Register(state, dismiss, now)
        self.attendance, self._members = self.register.attendance, self.register.members
        self._election = Election(state, self.register)
        self._disputes = Disputes(state, self.register)
        self._leadership = Leadership(state, self.register, log_)
        self._results = ResultTracker(state, self.attendance)
        self._pace = state.membership.pace
        self._seed_due, self._look_at = False, now
        self._quorum_since: float | None = None
        self._reword_at, self._rewording_due = now, False
        self._heard = False  # of a node, since the last decision
        self._newest_revision = 0  # that any node has shown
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
        """A member that skips checkpoints holds this back, so that it can still seed the fleet."""
        reports = (known.report for name, known in self.attendance.items() if name in self._members)
        older = [each.checkpoint for each in reports if each and each.skipped_checkpoint]
        self.state.newest_checkpoint = max(self.state.newest_checkpoint, min([round_, *older]))

    def heard_of(self, revision: int) -> None:
        """A node has shown the charter of a plan that is too large for it to keep."""
        self._newest_revision = max(self._newest_revision, revision)
        self.register.changed = True

    def decide(self, now: float) -> pb.Membership | None:
        """The next membership, if it differs. Store it before anyone hears of it."""
        new, heard, self._heard = self._decide(now), self._heard, False
        return self._results.update(new) if new or heard else None

    def _decide(self, now: float) -> pb.Membership | None:
        old = self.state.membership
        if old.ended:
            return self._after_the_end(old)
        self.register.expire(now)
        due = self._quorum_since is not None and now - self._quorum_since >= self.plan.grace_seconds
        self.register.changed |= due != self._seed_due
        self._seed_due = due
        self._keep_pace(now)
        if self._rewording_due and now >= self._reword_at:
            self.register.changed, self._rewording_due = True, False
        if self._is_mesh and now >= self._look_at:  # Its log moves on without any report.
            self.register.changed = True
            self._look_at = now + max(_LOOK_SECONDS, len(self.plan.nodes) * _LOOK_SECONDS_A_NODE)
        if not self.register.changed:
            return None
        self.register.changed = False
        new = copy(old)
        new.pace, new.revision = self._pace, self.plan.revision
        goes_on = is_change_due(self.plan, old) and asks_for_more(self.plan, old)
        if self._is_mesh:
            finished = not goes_on and self._leadership.has_finished(old, now)
        else:
            members = self._members.items()
            finished = all(self.attendance[n].has_finished(m, old.era) for n, m in members)
            if finished and goes_on:
                self._members.clear()  # they begin again, from the final model
        if finished and self._members:
            log.info("every member has finished: run %s has ended", old.run)
            new.ended, new.paused = True, ""
            self.register.admit(new, set(), None, now)  # one may have been evicted just now
            del new.links[:]
        elif self._is_mesh:
            self._regroup_mesh(old, new, now)
        else:
            self._regroup(new, now)
            self._steer(old, new)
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
        goes_on = is_change_due(self.plan, old)  # even under the plan that promoted this relay
        if old.revision == self.plan.revision and not goes_on:
            return None
        new = copy(old)
        new.revision, new.version = self.plan.revision, old.version + 1
        if goes_on:
            log.info("run %s goes on", old.run)
            new.ended, self.register.changed = False, True
            self._quorum_since, self._seed_due = None, False
            self._members.clear()
            for known in self.attendance.values():
                known.reported = False  # each starts again as a new process
        self.register.admit(new, set(), None, 0)
        return new

    def _steer(self, old: pb.Membership, new: pb.Membership) -> None:
        if not (new.members and is_change_due(self.plan, new)):
            return
        wanted = self._election.wanted(new)
        reports = [self.attendance[member.name].report_as(member) for member in new.members]
        if seed := next((m for m in new.members if m.seed and m not in old.members), None):
            after = self.attendance[seed.name].round
            seed.reopens = self._members[seed.name].reopens = after == new.recipe.rounds + 1
            reschedule(self.plan, new, wanted, after)
        else:
            steer(self.plan, new, wanted, reports, old.version if old.paused else -1)
        self._log_change(new)

    def _log_change(self, new: pb.Membership) -> None:
        if not is_change_due(self.plan, new):
            settings = decode_recipe(new.recipe).settings()
            keys = "rounds", "lr", "schedule"
            log.info("the run now has %s", assignments({key: settings[key] for key in keys}))

    def _put_off_rewording(self, old: pb.Membership, new: pb.Membership, now: float) -> bool:
        """While a large fleet gathers, telling every node of each arrival would swamp the relay."""
        if now < self._reword_at and old.paused and new.paused:
            as_before = copy(new)
            as_before.paused = old.paused
            if as_before == old:
                self._rewording_due = True
                return True
        self._reword_at = now + len(self.plan.nodes) * _REWORD_SECONDS_A_NODE
        return False

    def _keep_pace(self, now: float) -> None:
        reports = [self.attendance[name].report for name in self._members]
        pace = 0 if self.plan.patient else next_pace(self._pace, reports)
        self.register.changed |= pace != self._pace
        self._pace = pace

    # Choosing members and links

    @property
    def _is_mesh(self) -> bool:
        return self.plan.training.algorithm == MESH

    def _take_attendance(self, now: float) -> tuple[set[str], Layout | None]:
        """Who is present, and the run's layout once that is known."""
        register, layout = self.register, self._election.layout
        if not layout and not self._awaited(register.present()):
            layout = self._election.elect_layout(now)
        present = register.present()
        online = sum(bool(self.attendance[name].relays) for name in present)
        if online < register.quorum:
            self._quorum_since, self._seed_due = None, False
        elif self._quorum_since is None:
            self._quorum_since = now
        return present, layout

    def _regroup_mesh(self, old: pb.Membership, new: pb.Membership, now: float) -> None:
        plan, register, leadership = self.plan, self.register, self._leadership
        aggregators = leadership.keep_aggregators(old, now)
        present, layout = self._take_attendance(now)
        # The leader would go on without those who have just lost their streams.
        here = {n for n in present if plan.patient or self.attendance[n].relays}
        new.paused = self._why_no_quorum(here)
        if not self.state.signed.log_keys:
            new.paused = (
                "its plan is from an earlier release, with no key for the log. Run `beer apply`."
            )
        leader, seed = old.leader * (old.leader in aggregators), False
        if not leader and not new.paused and not self._members:
            new.paused = self._why_await(present)
        if not leader and not new.paused:
            leader, seed, new.paused = leadership.choose_leader(present, aggregators)
        if leader and not self._settle(new, layout, present, now):
            leader = ""
        joining = leadership.joining(present) | {leader} if self._members and not seed else present
        register.admit(new, joining if leader else set(), None, now)
        if seed and leader:
            log.info("%s seeds run %s at round %d", leader, new.run, self.attendance[leader].round)
        is_new = leader != old.leader or leader not in aggregators
        tree = [*dict.fromkeys([leader, *aggregators])] if leader else []
        leadership.arrange(old, new, tree, self._disputes.to_reopen)
        self._disputes.to_reopen = set()
        self._post_notices(new)
        if not leader:
            return
        if is_change_due(plan, new):
            wanted, known = self._election.wanted(new), self.attendance[leader]
            if is_new:
                reschedule(plan, new, wanted, known.round)
            else:
                steer_mesh(plan, new, wanted, known.report, old.version if old.paused else -1)
            self._log_change(new)
        has_lost_one = len(aggregators) < sum(each.aggregates for each in old.members)
        if is_new or has_lost_one or new.recipe != old.recipe or leadership.is_term_stale(old, now):
            leadership.begin_term(new, seed=seed, is_new=is_new)
        leadership.instruct(old, new, now)

    def _regroup(self, new: pb.Membership, now: float) -> None:
        plan, register = self.plan, self.register
        present, layout = self._take_attendance(now)
        planned = {pair(plan.nodes[e.a], plan.nodes[e.b]): e.weight for e in plan.edges}
        links = links_among(present, planned, plan.bridge)

        def merit(group: set[str]) -> tuple[bool, bool, int]:
            has_round = self._has_round(group)
            can_start = has_round or self._why_not_seed(group, present) is None
            return len(group) >= register.quorum and can_start, has_round, len(group)

        group = max(groups(present, links), key=merit, default=set())
        can_train, has_round, _ = merit(group)
        has_round &= not (can_train and self._has_newer_model(group))
        new.paused = self._why_no_quorum(group)
        if not new.paused and not can_train:
            new.paused = self._why_not_seed(group, present) or ""

        for name in present - group:
            register.notices[name] = "no link leads from it to the nodes that train"
            register.evict(name, register.notices[name])
        seed = None
        if not has_round:
            # One may have taken a round and not yet said so. New incarnations make all drop it.
            self._members.clear()
            seed = choose_seed(plan, group, self.attendance) if can_train else None
        if seed and not self._settle(new, layout, group, now):
            seed = None
        register.admit(new, group if has_round or seed else set(), seed, now)
        # A run keeps its gamma. If a changed graph calls for less, the weights make up for it.
        if new.members and new.recipe.gamma:
            gamma = self._election.wanted(new).gamma
            links = {ends: w * min(1, gamma / new.recipe.gamma) for ends, w in links.items()}
        rewire(self.state.membership, new, links, self._disputes.to_reopen)
        self._disputes.to_reopen = set()
        self._post_notices(new)

    def _post_notices(self, new: pb.Membership) -> None:
        notices = self.register.notices
        new.notices.clear()
        new.notices.update({name: notices[name] for name in self.plan.nodes if name in notices})

    def _settle(
        self, new: pb.Membership, layout: Layout | None, group: set[str], now: float
    ) -> bool:
        """Gives a run that begins its recipe. False if its nodes have nothing to train on."""
        # A run that release 0.1.0 stored has no preferences, and gets its numbers now.
        if not layout or new.HasField("preferences") or self._election.settle(new, layout):
            return True
        new.paused = "no node here has any examples. Waiting for one that does."
        if len(group) == len(self.plan.nodes):
            for name in sorted(group):
                refusal = pb.Refusal(code=pb.Refusal.CODE_NO_DATA, reason=NO_EXAMPLES)
                self.register.refuse(name, refusal, now)
        return False

    def _why_no_quorum(self, group: set[str]) -> str:
        if len(group) >= (quorum := self.register.quorum):
            return ""
        absent = some(name for name in self.plan.nodes if name not in group)
        return (
            f"min-nodes asks for {counted(quorum, 'node')}, and {len(group):,} "
            f"{are(len(group))} here. Waiting for {absent}."
        )

    def _has_newer_model(self, group: set[str]) -> bool:
        """Whether a node that we never knew brings back progress that the fleet had lost."""
        rounds = [self.attendance[name].round for name in self._members]
        reached = max([self.state.newest_checkpoint, *rounds]) + 2 * self.plan.checkpoint_rounds
        last = self.state.membership.recipe.rounds + 1
        strangers = group - self.register.ever_admitted
        return any(reached < self.attendance[name].round <= last for name in strangers)

    def _has_round(self, group: set[str]) -> bool:
        return any(
            self.attendance[name].may_have_round(self._members[name])
            for name in group & self._members.keys()
        )

    def _awaited(self, present: set[str]) -> list[str]:
        """The nodes that a start would still wait for."""
        known = present | self._election.misfits
        return [] if self._seed_due else [name for name in self.plan.nodes if name not in known]

    def _why_await(self, present: set[str]) -> str:
        awaited = self._awaited(present)
        return (
            f"waiting up to {self.plan.grace_seconds:g} s for {some(awaited)}." if awaited else ""
        )

    def _why_not_seed(self, group: set[str], present: set[str]) -> str | None:
        return self._why_await(present) or why_not_seed(self.state, group, self.attendance)
