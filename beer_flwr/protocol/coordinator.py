"""Who is a member, which links exist, who seeds, and when the run has ended."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy

from beer_flwr.core.layout import Layout
from beer_flwr.core.spectrum import Spectrum
from beer_flwr.core.step.settings import NO_EXAMPLES, Preferences, Recipe, resolve
from beer_flwr.protocol.attendance import Attendance
from beer_flwr.protocol.backoff import Backoff
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.curator import curate
from beer_flwr.protocol.graph import groups, links_among, pair
from beer_flwr.protocol.identity import duplicate
from beer_flwr.protocol.pacing import Laggards, next_pace
from beer_flwr.protocol.seeding import choose_seed, why_not_seed
from beer_flwr.protocol.steering import asks_for_more, is_change_due, reschedule, steer
from beer_flwr.protocol.wiring import rewire
from beer_flwr.text import assignments, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import (
    decode_layout,
    decode_preferences,
    decode_recipe,
    decode_training,
    encode_layout,
    encode_preferences,
    encode_recipe,
    last_round,
    printable,
)

log = logging.getLogger(__name__)

_REWORD_SECONDS_A_NODE = 0.01
_STEADY_GRACES = 2  # a member that has stayed for so long is in no crash loop

Dismiss = Callable[[str, pb.Dismissal, float], None]
"""Has the named relay refuse a node's process."""


class Coordinator:
    """Events only take note. `decide` turns the notes into the next membership."""

    def __init__(self, state: pb.RelayState, roll: Roll, dismiss: Dismiss, now: float) -> None:
        self.state = state
        self.attendance = {
            member.name: Attendance(
                member.session, now, now, credentials=copy(member.credentials), restored=True
            )
            for member in state.membership.members
        }
        self._members = {member.name: copy(member) for member in state.membership.members}
        self._notices = dict(state.membership.notices)
        self._dismiss = dismiss
        self._layout: Layout | None = None
        if state.membership.HasField("layout"):
            self._layout = decode_layout(state.membership.layout)
        self._misfits: set[str] = set()  # refused for their model, so not worth waiting for
        self._backoff: Backoff[str] = Backoff()
        self._to_reopen: set[int] = set()
        self._crashes: Backoff[str] = Backoff()
        self._laggards = Laggards()
        self._ever_admitted = set(self._members)
        self._pace = state.membership.pace
        self._renew = False
        self._quorum_since: float | None = None
        self._seed_due = False
        self._reword_at, self._rewording_due = now, False
        self._stale = True
        self._heard = False  # of a node, since the last decision
        self._newest_revision = 0  # that any node has shown
        self.plan_changed(roll)

    @property
    def plan(self) -> pb.Plan:
        return self.state.plan

    @property
    def _min_nodes(self) -> int:
        """A run that is to stop does so with those who are there."""
        return 1 if self.plan.stop else self.plan.min_nodes

    # Events

    def arrived(self, relay: str, arrival: pb.Arrival, now: float) -> None:
        name, session, layout = arrival.name, arrival.session, decode_layout(arrival.layout)
        preferences = decode_preferences(arrival.preferences)
        known = self.attendance.get(name)
        if known and known.session != session and known.relays:
            refusal = duplicate(name).refusal
            self._dismiss(relay, pb.Dismissal(name=name, session=session, refusal=refusal), now)
            return
        if not known or known.session != session:
            self._crashed(name, "it was restarted", now)
            known = self.attendance[name] = Attendance(session, now, now)
        known.relays.add(relay)
        known.layout, known.preferences = layout, preferences
        known.credentials = copy(arrival.credentials)
        known.heard_at = known.moved_at = now
        self._misfits.discard(name)
        self._stale = True
        if self._layout:
            self._refuse_misfit(name, self._layout, now)

    def departed(self, relay: str, departure: pb.Departure, now: float) -> None:
        known = self.attendance.get(departure.name)
        if not known or known.session != departure.session or relay not in known.relays:
            return
        known.relays.remove(relay)
        known.heard_at = max(known.heard_at, now - max(0, departure.silent_seconds))
        self._stale = self._heard = True
        if departure.violation:
            self._bar(departure.name, printable(departure.reason), now)
        elif departure.reason:
            self._evict(departure.name, printable(departure.reason))
        elif not known.relays and self._crashes.has_strikes(departure.name):
            self._crashed(departure.name, "it is gone again", now)  # with no grace this time

    def reported(self, name: str, session: int, report: pb.Report, now: float) -> None:
        known = self.attendance.get(name)
        if not known or known.session != session or report.run != self.plan.run:
            return
        self._stale |= known.take(report, now)
        self._heard |= report.HasField("evaluation") or self.state.membership.ended
        member = self._members.get(name)
        if member and known.report_as(member):
            last = last_round(self.state.membership.recipe)
            if self.state.newest_checkpoint < report.checkpoint <= last:
                self.state.newest_checkpoint = report.checkpoint
            if report.complaints:
                self._hear_complaints(name, report.complaints, now)

    def plan_changed(self, roll: Roll) -> None:
        for name, known in list(self.attendance.items()):
            if not roll.vouch(name, known.credentials):
                self._evict(name, "it was revoked")
                del self.attendance[name]
        self._stale = True

    def heard_of(self, revision: int) -> None:
        """A node has shown the charter of a plan that is too large for it to keep."""
        self._newest_revision = max(self._newest_revision, revision)
        self._stale = True

    def decide(self, now: float) -> pb.Membership | None:
        """The next membership, if it differs. Store it before anyone hears of it."""
        new, heard, self._heard = self._decide(now), self._heard, False
        return curate(self.state, new, self.attendance) if new or heard else None

    def _decide(self, now: float) -> pb.Membership | None:
        old = self.state.membership
        if old.ended:
            return self._after_the_end(old)
        self._expire(now)
        self._keep_pace(now)
        if self._rewording_due and now >= self._reword_at:
            self._stale, self._rewording_due = True, False
        if not self._stale:
            return None
        self._stale = False
        new = copy(old)
        new.pace, new.revision = self._pace, self.plan.revision
        doing = {self.attendance[n].at_the_end(m, old.era) for n, m in self._members.items()}
        if doing == {pb.Report.ACTIVITY_TRAINED}:  # a new era has them compare their models
            self._renew = True
        finished = doing == {pb.Report.ACTIVITY_FINISHED}
        if finished and is_change_due(self.plan, old) and asks_for_more(self.plan, old):
            self._members.clear()  # they begin again, from the final model
        if finished and self._members:
            log.info("every member has finished: run %s has ended", old.run)
            new.ended, new.paused = True, ""
            self._admit(new, set(), None, now)  # one may have been evicted just now
            del new.links[:]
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
            new.ended, self._stale = False, True
            self._quorum_since, self._seed_due = None, False
            self._members.clear()
            for known in self.attendance.values():
                known.reported = False  # each starts again as a new process
        self._admit(new, set(), None, 0)
        return new

    def _steer(self, old: pb.Membership, new: pb.Membership) -> None:
        if not (self._layout and new.members and is_change_due(self.plan, new)):
            return
        wanted = self._resolve(self._layout, decode_preferences(new.preferences))
        reports = [self.attendance[member.name].report_as(member) for member in new.members]
        if seed := next((m for m in new.members if m.seed and m not in old.members), None):
            after = self.attendance[seed.name].round
            seed.reopens = self._members[seed.name].reopens = after == new.recipe.rounds + 1
            reschedule(self.plan, new, wanted, after)
        else:
            steer(self.plan, new, wanted, reports, old.version if old.paused else -1)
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

    # Leaving

    def _evict(self, name: str, reason: str) -> None:
        if self._members.pop(name, None) and not self.state.membership.ended:
            log.warning("%s is out of the fleet: %s", name, reason)
            self._notices[name] = reason
            self.attendance[name].reported = self.attendance[name].restored = False
            self._stale = True

    def _bar(self, name: str, reason: str, now: float) -> None:
        seconds = self._backoff.strike(name, now, self.plan.grace_seconds)
        self._evict(name, f"{reason}. It is barred for {seconds:g} s")

    def _crashed(self, name: str, reason: str, now: float) -> None:
        """A second crash within a short time is a loop, and each return would hold up the fleet."""
        if name not in self._members:
            return
        looping = self._crashes.has_strikes(name)
        seconds = self._crashes.strike(name, now, looping * self.plan.grace_seconds / 12)
        self._evict(name, reason + f". It keeps crashing, and waits for {seconds:g} s" * looping)

    def _keep_pace(self, now: float) -> None:
        members = {name: self.attendance[name] for name in self._members}
        reports = [known.report for known in members.values()]
        pace = 0 if self.plan.patient else next_pace(self._pace, reports)
        self._stale |= pace != self._pace
        self._pace = pace
        if pace and self.state.membership.recipe.mesh:
            for name in self._laggards.due(members, self.state.membership.era, now):
                if len(self._members) > self._min_nodes:
                    self._evict(name, "it held up the others, and is set aside until it answers")

    def _expire(self, now: float) -> None:
        grace, stall = self.plan.grace_seconds, self.plan.stall_seconds
        still = []
        for name, member in list(self._members.items()):
            known = self.attendance[name]
            if now - known.admitted_at >= _STEADY_GRACES * grace:
                self._crashes.forgive(name)
            if not known.relays and now - known.heard_at >= grace:
                self._evict(name, f"it was not heard from for {grace:g} s")
            elif known.relays and known.still_seconds(member, now) >= stall:
                still.append(name)
        busy = [
            name
            for name in still
            if self.attendance[name].does(self._members[name]) == pb.Report.ACTIVITY_COMPUTING
        ]
        if len(busy) < len(still) and not self.state.membership.paused:
            for name in busy:
                self._evict(name, f"it kept the others waiting for {stall:g} s")

        self._stale |= self._backoff.release(now) | self._crashes.release(now)
        due = self._quorum_since is not None and now - self._quorum_since >= grace
        self._stale |= due != self._seed_due
        self._seed_due = due

    def _hear_complaints(self, name: str, complaints: Iterable[pb.Complaint], now: float) -> None:
        peers = {
            link.id: link.b if link.a == name else link.a
            for link in self.state.membership.links
            if name in (link.a, link.b)
        }
        for complaint in complaints:
            peer, reason = peers.get(complaint.link), printable(complaint.reason)
            if peer not in self._members or complaint.link in self._to_reopen:
                continue
            if complaint.violation:
                self._bar(peer, f"{name} says that it {reason}", now)
            else:
                log.warning("reopening the link from %s to %s: %s", peer, name, reason)
                self._to_reopen.add(complaint.link)
                self._stale = True

    def _refuse_misfit(self, name: str, fleet: Layout, now: float) -> None:
        known = self.attendance[name]
        if known.layout and known.layout != fleet:
            reason = f"the model of {name} differs: {known.layout.difference(fleet)}."
            self._misfits.add(name)
            self._refuse(name, pb.Refusal(code=pb.Refusal.CODE_LAYOUT, reason=reason), now)

    def _refuse(self, name: str, refusal: pb.Refusal, now: float) -> None:
        self._evict(name, refusal.reason)
        self._notices[name] = refusal.reason
        known = self.attendance.pop(name)
        for relay in sorted(known.relays):
            dismissal = pb.Dismissal(name=name, session=known.session, refusal=refusal)
            self._dismiss(relay, dismissal, now)

    # Choosing members and links

    def _regroup(self, new: pb.Membership, now: float) -> None:
        plan = self.plan
        planned = {pair(plan.nodes[e.a], plan.nodes[e.b]): e.weight for e in plan.edges}
        layout = self._layout or self._elect_layout(now)
        present = self._present()
        online = sum(bool(self.attendance[name].relays) for name in present)
        if online < self._min_nodes:
            self._quorum_since, self._seed_due = None, False
        elif self._quorum_since is None:
            self._quorum_since = now
        links = links_among(present, planned, plan.bridge)

        def merit(group: set[str]) -> tuple[bool, bool, int]:
            has_round = self._has_round(group)
            can_start = has_round or self._why_not_seed(group, present) is None
            return len(group) >= self._min_nodes and can_start, has_round, len(group)

        group = max(groups(present, links), key=merit, default=set())
        can_train, has_round, _ = merit(group)
        has_round &= not (can_train and self._has_newer_model(group))
        new.paused = ""
        if len(group) < self._min_nodes:
            absent = some(name for name in plan.nodes if name not in group)
            new.paused = (
                f"{len(group)} of the {self._min_nodes} nodes that min-nodes asks for are here. "
                f"Waiting for {absent}."
            )
        elif not can_train:
            new.paused = self._why_not_seed(group, present) or ""

        for name in present - group:
            self._notices[name] = "no link leads from it to the nodes that train"
            self._evict(name, self._notices[name])
        seed = None
        if not has_round:
            # One may have taken a round and not yet said so. New incarnations make all drop it.
            self._members.clear()
            seed = choose_seed(plan, group, self.attendance) if can_train else None
        # A run that release 0.1.0 stored has no preferences, and gets its numbers now.
        if seed and layout and not new.HasField("preferences") and not self._settle(new, layout):
            seed, new.paused = None, "no node here has any examples. Waiting for one that does."
            if len(group) == len(plan.nodes):
                for name in sorted(group):
                    refusal = pb.Refusal(code=pb.Refusal.CODE_NO_DATA, reason=NO_EXAMPLES)
                    self._refuse(name, refusal, now)
        self._admit(new, group if has_round or seed else set(), seed, now)
        # A run keeps its gamma. If a changed graph calls for less, the weights make up for it.
        if new.members and new.recipe.gamma and layout:
            gamma = self._resolve(layout, decode_preferences(new.preferences)).gamma
            links = {ends: w * min(1, gamma / new.recipe.gamma) for ends, w in links.items()}
        rewire(self.state.membership, new, links, self._to_reopen, renew=self._renew)
        self._to_reopen, self._renew = set(), False
        new.notices.clear()
        new.notices.update({n: self._notices[n] for n in plan.nodes if n in self._notices})

    def _present(self) -> set[str]:
        present = {
            name
            for name in self.plan.nodes
            if name in self._members or (name in self.attendance and self.attendance[name].can_join)
        } - self._backoff.barred.keys()
        # One that was let in for want of others stays, since a member must have its links.
        steady = present - (self._crashes.barred.keys() - self._members.keys())
        return steady if len(steady) >= self._min_nodes else present

    def _has_newer_model(self, group: set[str]) -> bool:
        """Whether a node that we never knew brings back progress that the fleet had lost."""
        rounds = [self.attendance[name].round for name in self._members]
        reached = max([self.state.newest_checkpoint, *rounds]) + 2 * self.plan.checkpoint_rounds
        last = self.state.membership.recipe.rounds + 1
        return any(
            reached < self.attendance[name].round <= last for name in group - self._ever_admitted
        )

    def _has_round(self, group: set[str]) -> bool:
        return any(
            self.attendance[name].may_have_round(self._members[name])
            for name in group & self._members.keys()
        )

    def _awaited(self, present: set[str]) -> list[str]:
        """The nodes that a start would still wait for."""
        absent = [n for n in self.plan.nodes if n not in present and n not in self._misfits]
        return [] if self._seed_due else absent

    def _elect_layout(self, now: float) -> Layout | None:
        """The most common one, once voting is over. The first to connect may be the odd one out."""
        present = self._present()
        if not present or self._awaited(present):
            return None
        votes = Counter(self.attendance[name].layout for name in self.plan.nodes if name in present)
        [(layout, _)] = votes.most_common(1)
        assert layout
        for name in list(self.attendance):
            self._refuse_misfit(name, layout, now)
        return layout

    def _why_not_seed(self, group: set[str], present: set[str]) -> str | None:
        if awaited := self._awaited(present):
            return f"waiting up to {self.plan.grace_seconds:g} s for {some(awaited)}."
        return why_not_seed(self.state, group, self.attendance)

    def _settle(self, new: pb.Membership, layout: Layout) -> bool:
        """Fixes the run's layout and recipe, unless the nodes present have nothing to train on."""
        present = self._present()
        voters = [self.attendance[name] for name in self.plan.nodes if name in present]
        preferences = Preferences.of_fleet([each.preferences for each in voters])
        recipe = self._resolve(layout, preferences)
        if recipe.weigh_examples and all(each.has_no_examples for each in voters):
            return False
        self._layout = layout
        new.layout.CopyFrom(encode_layout(layout))
        new.recipe.CopyFrom(encode_recipe(recipe))
        new.preferences.CopyFrom(encode_preferences(preferences))
        new.training.CopyFrom(self.plan.training)
        return True

    def _resolve(self, layout: Layout, preferences: Preferences) -> Recipe:
        plan = self.plan
        training, spectrum = decode_training(plan.training), Spectrum(plan.gap, plan.lmax)
        return resolve(training, preferences, len(plan.nodes), spectrum, layout)

    def _admit(self, new: pb.Membership, group: set[str], seed: str | None, now: float) -> None:
        newcomers = [n for n in self.plan.nodes if n in group and n not in self._members]
        for name in newcomers:
            known = self.attendance[name]
            known.restored, known.admitted_at = False, now
            self._ever_admitted.add(name)
            new.version += 1
            self._notices.pop(name, None)
            self._members[name] = pb.Member(
                name=name,
                session=known.session,
                incarnation=new.version,
                seed=name == seed,
                credentials=known.credentials,
            )
        if newcomers:
            log.info("admitted %s", some(newcomers))
        if seed:
            log.info("%s seeds run %s at round %d", seed, new.run, self.attendance[seed].round)
        del new.members[:]
        new.members.extend(self._members[name] for name in sorted(self._members))
