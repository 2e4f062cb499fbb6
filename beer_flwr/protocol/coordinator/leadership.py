"""The coordinator's part on the mesh: who aggregates, who leads, and what the leader is asked."""

import logging
import math
from collections.abc import Collection, Set

from beer_flwr.core.layout import Layout
from beer_flwr.protocol.backoff import Backoff
from beer_flwr.protocol.coordinator.fading import Fading
from beer_flwr.protocol.coordinator.register import Register
from beer_flwr.protocol.coordinator.seeding import choose_seed, why_not_seed
from beer_flwr.protocol.coordinator.wiring import next_id
from beer_flwr.protocol.log.entries import TERM_SHIFT
from beer_flwr.protocol.log.snapshots import pieces_of
from beer_flwr.protocol.log.store import LogStore, outweighs_a_snapshot
from beer_flwr.protocol.plans import BEATS_PER_SILENCE, silence_seconds
from beer_flwr.text import some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_bits
from beer_flwr.wire.model_files import LARGE_BYTES

log = logging.getLogger(__name__)

_CAUGHT_UP, _BEHIND = pb.Report.FOLLOWING_CAUGHT_UP, pb.Report.FOLLOWING_BEHIND
_AHEAD, _INVALID = pb.Report.FOLLOWING_AHEAD, pb.Report.FOLLOWING_INVALID
_STRANDED, _UNKNOWN = pb.Report.FOLLOWING_NEEDS_SNAPSHOT, pb.Report.FOLLOWING_UNSPECIFIED

_GONE_SECONDS = 1.5  # An aggregator that has lost its stream has this long to get another.
_LOST_PATIENCES = 3  # One that cannot follow the log has this many times the usual patience.
_MOST_DOUBLINGS, _FORGIVEN_SECONDS = 4, 300
_MOST_TICKET, _FIRST_TERMS = 2**64 - 1, 2**30


class Leadership:
    """Judges the aggregators by their reports and by the log, and replaces those that fail."""

    def __init__(self, state: pb.RelayState, register: Register, store: LogStore) -> None:
        self._state, self._plan, self._register, self._log = state, state.plan, register, store
        self._attendance = register.attendance
        self._lost_since: dict[str, float] = {}  # Of the aggregators that cannot follow the log.
        self._deposed_at: dict[str, float] = {}
        self._doublings, self._doubled_at = 0, 0.0
        self._asked: Backoff[str] = Backoff()  # The nodes that have had a snapshot or a term made.
        self._lacking = 0  # A bit for each part of a snapshot that a node has lacked.
        self._fading = Fading(register, silence_seconds(state.plan.grace_seconds))
        self._ending_since = math.inf  # The leader has been finished since this time.

    def joining(self, present: Set[str]) -> set[str]:
        """The nodes that have caught up with the log, so that nobody will wait for them."""
        return {name for name in present if self._following(name) == _CAUGHT_UP}

    def keep_aggregators(self, old: pb.Membership, now: float) -> list[str]:
        """The aggregators of `old` that stay, with the leader first if it does."""
        if self._has_invalid_entry(old):
            self._register.bar(old.leader, "it has written an invalid entry", now)
        stayed = [each.name for each in old.members if each.aggregates and self._register.has(each)]
        kept = []
        for name in sorted(stayed, key=lambda name: name != old.leader):
            if fault := self._fault(name, old, now):
                log.warning("%s aggregates no more: %s", name, fault)
                self._deposed_at[name] = now
                self._lost_since.pop(name, None)
            else:
                kept.append(name)
        return kept

    def choose_leader(self, present: Set[str], busy: Collection[str]) -> tuple[str, bool, str]:
        """The next leader and whether it seeds the log, or else what the fleet waits for."""
        able = self._candidates(present)
        if not able:
            allowed = some(self._plan.aggregators or self._plan.nodes)
            return "", False, f"no node that may aggregate is here. Waiting for {allowed}."
        ahead = sum(self._following(name) == _AHEAD for name in present)
        if self._log.head.term and 2 * ahead <= len(present):
            if ready := [name for name in able if self._following(name) in (_CAUGHT_UP, _INVALID)]:
                return min(ready, key=busy.__contains__), False, ""
            if any(self._following(name) in (_BEHIND, _UNKNOWN) for name in able):
                return "", False, "the nodes catch up with the log."
        if why_not := why_not_seed(self._state, set(able), self._attendance):
            return "", False, why_not
        return choose_seed(self._plan, set(able), self._attendance), True, ""

    def reserves(self) -> list[str]:
        """The members that could aggregate, the best first. At a start none has caught up yet."""
        is_start = not self._state.membership.members
        able = self._candidates(self._register.members)
        return [name for name in able if is_start or self._following(name) == _CAUGHT_UP]

    def is_term_stale(self, old: pb.Membership, now: float) -> bool:
        """Whether the plan has changed, or a relay or node knows a later term than this relay."""
        later = self._heed([n for n, term in self._reported_terms().items() if term > old.era], now)
        is_behind = bool(later) or self._log.head.term > old.era
        return is_behind or old.era >> TERM_SHIFT != self._plan.revision

    def begin_term(self, new: pb.Membership, *, seed: bool, is_new: bool) -> None:
        """Gives `new` a term above every one that a relay or a node is known to have."""
        # The epoch is random, so a coordinator that has lost its state repeats no earlier term.
        first = (self._plan.revision << TERM_SHIFT) + new.epoch % _FIRST_TERMS
        known = self._reported_terms().values()
        # A seed that has not opened its last term yet is one still.
        seed |= not is_new and new.leading.seed and self._log.head.term != new.era
        new.era = 1 + max(first, new.era, self._log.head.term, *known)
        new.leading.seed, new.leading.floor = seed, 0 if seed else self._log.head.round
        self._lost_since.clear()

    def instruct(self, old: pb.Membership, new: pb.Membership, layout: Layout, now: float) -> None:
        """Brings `new.leading` up to date: the snapshot that is wanted, and the fading."""
        leading, ticket = new.leading, self._log.ticket
        if ticket == leading.snapshot:
            leading.snapshot, leading.lacking, leading.partial = 0, b"", False
        if not leading.snapshot and self._wants_snapshot(leading, layout, now):
            # Of two snapshots at one position, relays keep the one with the higher ticket.
            leading.snapshot = min(max(next_id(new), ticket + 1), _MOST_TICKET)
        self._fading.instruct(old, new, self._log.head, now)

    def has_finished(self, old: pb.Membership, now: float) -> bool:
        """Whether the run may end. A member that is not there yet can finish by the log."""
        members = self._register.members
        finished = {
            n for n, each in members.items() if self._attendance[n].has_finished(each, old.era)
        }
        is_logged = self._log.head.term == old.era and self._log.head.round >= old.recipe.rounds
        if old.leader not in finished or not is_logged:
            self._ending_since = math.inf
            return False
        self._ending_since = since = min(self._ending_since, now)
        moved = (self._attendance[name].moved_at for name in members.keys() - finished)
        patience = 2 * (self._patience(now) + old.pace)
        waits = [self._plan.patient or now - max(since, each) < patience for each in moved]
        return not any(waits) and not old.leading.snapshot

    # Judging aggregators

    def _following(self, name: str) -> int:
        known = self._attendance[name]
        return known.report.following if known.relays else _UNKNOWN

    def _reported_terms(self) -> dict[str, int]:
        """The term of each node, unless it would leave no room for further terms."""
        most = (self._plan.revision << TERM_SHIFT) + (1 << TERM_SHIFT - 1)
        terms = ((name, known.report.era) for name, known in self._attendance.items())
        return {name: term for name, term in terms if term < most}

    def _candidates(self, names: Collection[str]) -> list[str]:
        """The nodes among `names` that may aggregate, the quick and steady ones first."""
        allowed, attendance = set(self._plan.aggregators), self._attendance

        def rank(name: str) -> tuple[bool, float, float, str]:
            known = attendance[name]
            arrived_at = known.arrived_at if self._log.head.term else 0  # A start goes by names.
            return known.report.health.slow, self._deposed_at.get(name, -1), arrived_at, name

        able = (n for n in names if attendance[n].relays and not attendance[n].never_aggregates)
        return sorted((name for name in able if name in allowed or not allowed), key=rank)

    def _patience(self, now: float) -> float:
        """The seconds that an aggregator's report may take.

        They double with each aggregator that was replaced for being slow.
        """
        if now - self._doubled_at > _FORGIVEN_SECONDS * 2**self._doublings:
            self._doublings = 0
        beat = silence_seconds(self._plan.grace_seconds) / BEATS_PER_SILENCE
        return float((1.2 * beat + 1) * 2**self._doublings)

    def _fault(self, name: str, old: pb.Membership, now: float) -> str:
        """Why an aggregator is to be replaced, if it is."""
        known, plan, patience = self._attendance[name], self._plan, self._patience(now)
        if plan.aggregators and name not in plan.aggregators:
            return "the plan does not allow it"
        if not known.relays:
            may_return = plan.patient or known.restored or now - known.left_at <= _GONE_SECONDS
            return "" if may_return else "it is disconnected"
        if self._following(name) in (_CAUGHT_UP, _BEHIND):
            self._lost_since.pop(name, None)
        elif now - self._lost_since.setdefault(name, now) > _LOST_PATIENCES * patience:
            return "it cannot follow the log"
        report, fault = known.report, ""
        if plan.patient or report.evaluating:
            return ""
        if now - known.heard_at > patience:
            fault = "it is silent"
        elif old.pace and (report.health.slow or report.seconds > 2 * old.pace + patience):
            fault = "it is slow"
        if not fault or not any(self._can_stand_in(each, old) for each in old.members):
            return ""
        self._doublings, self._doubled_at = min(self._doublings + 1, _MOST_DOUBLINGS), now
        return fault

    def _can_stand_in(self, member: pb.Member, old: pb.Membership) -> bool:
        """Whether the member could take the place of an aggregator that is slow."""
        name = member.name
        if member.aggregates or name not in self._register.members or not self._candidates([name]):
            return False
        report = self._attendance[name].report
        is_quick = not report.health.slow and (not old.pace or report.seconds <= 2 * old.pace)
        return report.following == _CAUGHT_UP and is_quick

    def _has_invalid_entry(self, old: pb.Membership) -> bool:
        """Whether most members reject what this leader has written."""
        members = self._register.members
        reports = [self._attendance[name].report for name in members]
        votes = sum((each.following, each.era) == (_INVALID, old.era) for each in reports)
        return old.leader in members and 2 * votes >= len(members)

    def _heed(self, asking: list[str], now: float) -> list[str]:
        """The nodes whose need of a snapshot or a term is met now. Each waits longer every time."""
        heeded = [name for name in asking if name not in self._asked.barred]
        for name in heeded:
            self._asked.strike(name, now, 1)
        return heeded

    def _wants_snapshot(self, leading: pb.Leading, layout: Layout, now: float) -> bool:
        """Whether a node needs a snapshot, the log has none, or its entries outweigh one.

        For nodes that need one, it names in `leading` what they lack, and what others have before.
        """
        plan, store = self._plan, self._log
        self._asked.release(now)
        asking = [name for name in self._attendance if self._following(name) == _STRANDED]
        reports = [self._attendance[name].report for name in asking]
        lacked = _lacked(layout, reports)
        # The first word of what differs cannot wait: after a round, all of the model would travel.
        if self._heed(asking, now) or (lacked and not self._lacking):
            self._lacking |= lacked
            leading.lacking = encode_bits(self._lacking)
            is_enough = all(report.HasField("lacking") for report in reports)
            leading.partial = is_enough and not (store.has_model or plan.eager_deposit)
            return True
        model_bytes = 4 * layout.size()
        is_wanted = plan.eager_deposit or (model_bytes <= LARGE_BYTES and not plan.no_deposit)
        if is_wanted and not store.has_model:
            return True
        since = store.bytes_after(store.manifest.position if store.manifest else None)
        return outweighs_a_snapshot(since, model_bytes)


def _lacked(layout: Layout, reports: list[pb.Report]) -> int:
    """A bit for each piece of the model that one of these nodes lacks."""
    bits = 0
    for report in reports:
        bits |= int.from_bytes(report.lacking, "little")
    return bits and bits % (1 << len(pieces_of(layout)))
