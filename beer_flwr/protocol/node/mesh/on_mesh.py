"""A node on the mesh, for as long as its process is in the run.

    stage      the node
    JOINING    is no member, or cannot follow the log. It applies what comes, all the same
    TRAINING   has applied all that has come, and owes a delta for the next round
    MIXING     has entries to apply, or waits for the one with its delta
    DONE       holds the leader's model of the last round

Every change to the model comes from the log, so members need no agreement among themselves.
A node that aggregates does that beside these stages, and in `cover` while its gradient is late.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from beer_flwr.core.layout import Array, Payload, Role, Vector
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.state import Delta
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.log.entries import TERM_SHIFT, LogEntry, Term
from beer_flwr.protocol.log.snapshots import marks_of, model_digest
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.protocol.node.exchange import Exchange, Gradient, LocalState, Proposer, Round, Stage
from beer_flwr.protocol.node.mesh.aggregating import Aggregating
from beer_flwr.protocol.node.mesh.follower import Follower, Following, Place, Queued
from beer_flwr.protocol.node.mesh.journal import Journal
from beer_flwr.protocol.node.mesh.state import OPTIMIZER, load_state, state_parts, with_tensors
from beer_flwr.protocol.node.mesh.tree_links import TreeLinks
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel

log = logging.getLogger(__name__)

_MANIFEST = "manifest"  # In a checkpoint: the position, and the opening of its term.


class OnMesh(Exchange):
    """Applies the log to the node's model, and turns its gradients into deltas."""

    def __init__(self, local: LocalState, recipe: Recipe, trust: Trust) -> None:
        super().__init__(local, recipe)
        self._trust = trust
        self._proposer = local.optimizer if isinstance(local.optimizer, Proposer) else None
        self._marks: Mapping[str, bytes] | None = None  # They are cached until the model changes.
        self.member = Member(Common(recipe, local.layout, local.model, local.round), self._seed)
        self._journal = Journal(local.files, self.member)
        self.tree = TreeLinks(local, self.member, self._journal, self._seed)
        self.follower = Follower(self._resume(), trust, local.outbox, self.sizes, self._own_marks)
        if local.round >= recipe.rounds:  # A last round is stored only once it has been checked.
            self.follower.checked = self.follower.applied.position
        self._aggregating = Aggregating(local, trust, self.follower, self.tree, self.digest)
        self._has_begun = False  # Rounds count as its own once it has computed a gradient.
        self._must_ask = True  # It owes its relay a Follow.
        if local.collapsed:
            self._journal.rewrite(None)
        else:
            self._journal.restore()

    @property
    def links(self) -> Mapping[int, Channel]:
        return self.tree.links

    @property
    def has_round(self) -> bool:
        return bool(self.local.view.incarnation and self.follower.applied.term)

    @property
    def stage(self) -> Stage:
        follower, view, round_ = self.follower, self.local.view, self.local.round
        if follower.queue:
            return Stage.MIXING
        position = follower.applied.position
        if round_ >= self.recipe.rounds and follower.is_checked and position.term:
            return Stage.DONE if position.term == view.era or view.ended else Stage.MIXING
        # A revoked aggregator could forge a term under its own plan, but none under a later one.
        is_current = position.term >> TERM_SHIFT == view.revision
        if not (self.has_round and follower.is_caught_up and is_current) or view.ended:
            return Stage.JOINING
        has_sent = self.tree.is_delta_pending or round_ < self.tree.delta_round
        return Stage.MIXING if has_sent or round_ >= self.recipe.rounds else Stage.TRAINING

    # From the relay

    def follow(self, old: pb.View, recipe: Recipe) -> None:
        """Takes up the view's links and roles. Its recipe counts only once a term opens with it."""
        view, follower = self.local.view, self.follower
        self._must_ask |= self._aggregating.follow(old)
        if view.ended:
            self._must_ask |= not old.ended
            self.local.collapsed = False
            return
        self.tree.follow(old)
        # A model that has collapsed would only collapse again along the same entries.
        if self.local.collapsed and view.era and not view.paused:
            self.local.collapsed, follower.least = False, pb.Position(term=view.era)
        self._must_ask |= view.era != old.era and follower.state is Following.REJECTING

    def follow_log(self, *, anew: bool) -> None:
        """Asks for the log if a view calls for that. `anew` marks a stream's first view."""
        if anew and (leader := self._aggregating.leader):
            leader.ticket = 0
        if self.local.collapsed:
            self.follower.state = Following.WAITING
        elif anew or self._must_ask:
            self._must_ask = False
            self.follower.ask()

    def greet(self, links: Iterable[int], *, repair: bool) -> None:
        self.tree.greet(links, repair=repair)

    def receive(self, link: int, parcel: Parcel) -> None:
        self.tree.receive(self.tree.links[link], parcel)

    def receive_log(self, frame: pb.LogFrame) -> None:
        leader = self._aggregating.leader
        # A seed has no use for the old log, which its opening will replace.
        if not (leader and self.local.view.leading.seed) or self.follower.leads:
            self.follower.receive(frame)
        if leader and frame.HasField("tip"):
            leader.send_again(frame.tip.head)
        elif leader and frame.HasField("arrived"):
            leader.arrived(frame.arrived)

    # Stepping

    def waits_for(self) -> list[Channel]:
        tree = self.tree
        if tree.summing and (names := tree.summing.awaited(self.follower.next_round)):
            return [link for link in tree.links.values() if link.peer in names]
        return [tree.parent] if tree.parent else []

    def can_step(self, *, held: bool) -> bool:
        """Whether a step is ready. A pause holds back only the leader's sums."""
        return bool(self.follower.queue) or self.stage is Stage.TRAINING

    @property
    def is_urgent(self) -> bool:
        leader = self._aggregating.leader
        return bool(self._aggregating.due or (leader and leader.owes_snapshot))

    def deadline(self) -> float:
        return 0 if self._aggregating.due else math.inf

    def next_round(self) -> Round:
        self._has_begun = True
        return Round(self.local.round + 1, self.member.start(), self.recipe, self.member)

    def step(self) -> bool:
        if self.gradient and self.stage is Stage.TRAINING:
            self._publish(self.gradient)
        elif (leader := self._aggregating.leader) and leader.owes_snapshot:
            leader.send_snapshot(self.member.common, self._own_marks())
        elif self.follower.queue:
            return self._apply(self.follower.queue[0])
        else:
            self._aggregating.work()
        return False

    def cover(self, now: float, *, held: bool) -> None:
        self._aggregating.watch(now)
        self._aggregating.work()

    def compare_models(self) -> None:
        """The leader writes its model's digest before the next round, for all to compare."""
        if leader := self._aggregating.leader:
            leader.wants_check = True

    def checkpoint_parts(self) -> Mapping[str, Array]:
        """What a restart needs, besides the model, to go on by the entries."""
        place = self.follower.applied
        if not place.term or self.follower.is_astray:
            return {}
        manifest = pb.Manifest(position=place.position, opening=place.term.opening)
        encoded = np.frombuffer(manifest.SerializeToString(), np.uint8)
        return state_parts(self.member.common) | {_MANIFEST: encoded}

    def describe(self, report: pb.Report) -> None:
        """Adds the node's place in the log to its report."""
        follower = self.follower
        report.following, report.era = follower.reported, follower.applied.position.term
        if follower.state is Following.STRANDED:
            report.lacking = follower.lacking
        if self._journal.since is not None:
            report.estimate_since = self._journal.since
        if self._aggregating.leader:
            entry = follower.awaits
            report.logged = entry.message.round if entry else follower.tip.position.round
        if self.stage is Stage.DONE:
            report.digest = self.digest()

    def _publish(self, gradient: Gradient) -> None:
        journal, summing, self.gradient = self._journal, self.tree.summing, None
        if journal.since is None or journal.began != self.member.common.began:
            journal.since, journal.began = self.local.round, self.member.common.began
        if journal.is_long:
            journal.rewrite(summing.aggregator.E if summing else None)
        missed = max(0, self.local.round + 1 - gradient.round.number)
        buffers = gradient.round.model.buffers
        delta = self.member.publish(gradient.values, buffers, gradient.weight, missed)
        # With several local steps, a slow node keeps up by taking fewer of them.
        is_slow = self.local.pace.slow and self.recipe.local_steps == 1
        self.tree.publish(replace(delta, proposal=self._proposal(delta)), slow=is_slow)

    def _proposal(self, delta: Delta) -> Proposal:
        if not self._proposer:
            return Proposal()
        if delta.is_pass:
            return Proposal(idle=(1 << len(self.local.layout.select(Role.TRAINED))) - 1)
        return self._proposer.propose(
            self.recipe, delta.round, self.member.common.decision.settings
        )

    # Applying the log

    def _apply(self, queued: Queued) -> bool:
        """Applies an entry or a snapshot. Returns whether that was a round of its training."""
        follower, term, entry = self.follower, queued.place.term, queued.entry
        assert term
        try:
            if entry:
                self._apply_entry(entry, term)
            else:
                self._restore(queued.place, term, queued.parts or {})
        except PayloadError as error:
            follower.reject(error)
            return False
        self._fade()
        follower.done()
        if entry and entry.message.digest and entry.message.digest != self.digest():
            follower.go_astray()
        elif not entry or entry.message.digest:
            follower.checked = queued.place.position
        is_round = bool(entry and entry.message.sealed) and self._has_begun
        self.local.health.rounds += is_round and bool(self.local.view.incarnation)
        return is_round

    def _apply_entry(self, entry: LogEntry, term: Term) -> None:
        common = self.member.common
        if entry.message.sealed:
            total = term.unseal(entry, self.follower.applied.position.hash, self.sizes)
            common.apply(total, self._descend_as_decided)
            self.local.round, self._marks = common.round, None
        elif opening := entry.opening:
            self._enter(term)
            self._journal.note_opening(opening.term, common.round)
            if opening.restarts:
                self.member.common = Common(self.recipe, common.layout, common.model, common.round)
                self.member.common.began = opening.term

    def _restore(self, place: Place, term: Term, parts: Mapping[str, Payload]) -> None:
        local, round_, follower = self.local, place.position.round, self.follower
        model = with_tensors(local.layout, local.model, parts)
        common = Common(term.recipe, local.layout, model, round_)
        load_state(common, parts)
        if local.optimizer and OPTIMIZER in parts:
            local.optimizer.adopt_state(parts[OPTIMIZER])
        log.info("%s takes the fleet's snapshot of round %d", local.name, round_)
        local.adopt(round_, model)
        if follower.was_forked and self._journal.since is not None and not follower.is_astray:
            self._journal.since = round_  # `G` lacks some of its deltas, so all must fade.
        follower.is_astray = follower.was_forked = False
        self.member.common, self._marks = common, None
        self._enter(term)

    def _enter(self, term: Term) -> None:
        """Takes up a term's recipe, after its opening or from a stored state."""
        self.recipe = self.member.common.recipe = self.member.guard.recipe = term.recipe
        if self.tree.summing:
            self.tree.summing.aggregator.recipe = term.recipe
        self.tree.begin_term(self.local.round)

    def _fade(self) -> None:
        """Does to the node's estimate what the log has done to `G`."""
        member, journal, summing = self.member, self._journal, self.tree.summing
        if member.common.began > journal.began:
            journal.began, member.fades = member.common.began, member.common.fades
            if journal.since is not None:
                member.g.fill(0)
                member.e.fill(0)
                self.tree.drop_pending()
                journal.since = None
                journal.rewrite(None)
        elif member.common.began == journal.began and member.common.fades > member.fades:
            if summing:
                summing.aggregator.fade(member.common.fades - member.fades)
            member.fade()

    def _descend_as_decided(self, x: Vector, v: Vector, factor: float) -> None:
        common = self.member.common
        if self._proposer and self.recipe.own_optimizer:
            self._proposer.follow(self.recipe, common.round + 1, common.decision)
        self._descend(x, v, factor)

    def _resume(self) -> Place:
        """The place of the node's checkpoint, or else the one that its model alone stands for."""
        parts, self.local.stored = self.local.stored, {}
        if _MANIFEST not in parts:
            return Place(pb.Position(hash=self.digest(), round=self.local.round))
        manifest = pb.Manifest.FromString(parts[_MANIFEST].tobytes())
        term = self._trust.term(manifest.opening)
        load_state(self.member.common, parts)
        self.member.fade()
        self._journal.began = self.member.common.began
        self._enter(term)
        return Place(manifest.position, term)

    def _own_marks(self) -> Mapping[str, bytes]:
        local, salt = self.local, self._trust.salt
        self._marks = self._marks or marks_of(local.layout, local.model, local.marks, salt)
        return self._marks

    def digest(self) -> bytes:
        """The digest of the node's present model, as the log's checks have it."""
        return model_digest(self.local.round, self._own_marks())
