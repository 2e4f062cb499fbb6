"""A node's work as an aggregator, none of which has to wait for the node's own gradient.

task    who does it       once
OPEN    the leader        it has applied the whole log, or seeds a new one
CHECK   the leader        the last round is in the log, or a comparison has been asked for
SUM     any aggregator    its last sum has been passed on, and its children have delivered
"""

from collections.abc import Callable
from enum import Enum, auto

from beer_flwr.protocol.node.exchange import LocalState
from beer_flwr.protocol.node.mesh.follower import Follower, Following, Place
from beer_flwr.protocol.node.mesh.leader import Leader
from beer_flwr.protocol.node.mesh.tree_links import TreeLinks
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb


class Task(Enum):
    OPEN = auto()
    CHECK = auto()
    SUM = auto()


class Aggregating:
    """Decides which task is due, and does it. `digest` gives that of the node's present model."""

    def __init__(
        self,
        local: LocalState,
        trust: Trust,
        follower: Follower,
        tree: TreeLinks,
        digest: Callable[[], bytes],
    ) -> None:
        self.leader: Leader | None = None
        self._local, self._trust, self._follower, self._tree = local, trust, follower, tree
        self._digest, self._view = digest, pb.View()

    @property
    def due(self) -> Task | None:
        summing = self._tree.summing
        if not summing or self._view.ended or self._view.revision != self._trust.charter.revision:
            return None
        if self.leader and self._can_open(self.leader):
            return Task.OPEN
        if self.leader and self._can_check(self.leader):
            return Task.CHECK
        is_complete = self._is_next_sum_open and not summing.awaited(self._follower.next_round)
        return Task.SUM if is_complete else None

    @property
    def owes_snapshot(self) -> bool:
        leader, follower, ticket = self.leader, self._follower, self._view.leading.snapshot
        if not leader or ticket in (0, leader.ticket) or follower.state is not Following.FED:
            return False
        return leader.has_opened and follower.applied.position.term == leader.term

    def follow(self, view: pb.View) -> bool:
        """Takes up or gives up the leader's role. Returns whether the node has given it up."""
        self._view, old, follower = view, self.leader, self._follower
        leads = view.HasField("leading")
        if old and leads and old.term == view.era:
            return False
        if old and old.unlogged and follower.awaits:
            self._tree.take_back(old.unlogged)
        follower.awaits, follower.leads = None, False
        opens = leads and not view.ended
        self.leader = Leader(view.era, self._local, self._trust, follower) if opens else None
        return bool(old)

    def watch(self, now: float, patience: float) -> None:
        """Stops waiting for the children that are late."""
        if not (summing := self._tree.summing):
            return
        if self._view.paused or not self._is_next_sum_open:
            summing.wait_anew()
            return
        # The aggregators below have their own deadlines to wait for first.
        is_above = any(link.aggregates and not link.is_parent for link in self._tree.links.values())
        summing.watch(now, (1 + is_above) * patience)

    def work(self) -> None:
        """Does the tasks that are due."""
        while task := self.due:
            if task is Task.SUM:
                self._sum()
            elif self.leader and task is Task.OPEN:
                self._open(self.leader)
            elif self.leader:
                self.leader.check(self._digest())

    def _can_open(self, leader: Leader) -> bool:
        follower, leading = self._follower, self._view.leading
        if leader.has_opened or follower.queue or not self._trust.own_proof:
            return False
        if leading.seed or follower.is_astray:
            return leading.seed
        if follower.state is Following.REJECTING:  # The valid log ends here.
            return True
        is_fed = follower.state in (Following.FED, Following.WAITING)
        return is_fed and not follower.expects_more and self._local.round >= leading.floor

    def _can_check(self, leader: Leader) -> bool:
        follower = self._follower
        is_wanted = leader.wants_check or self._local.round >= self._view.recipe.rounds
        return is_wanted and leader.can_write and not (follower.queue or follower.is_checked)

    @property
    def _is_next_sum_open(self) -> bool:
        term, round_ = self._follower.tip.term, self._follower.next_round
        if not term or round_ > term.recipe.rounds:
            return False
        if self.leader:
            return self.leader.can_write and not self._view.paused
        return not self._tree.is_sum_pending and self._tree.sum_round < round_

    def _open(self, leader: Leader) -> None:
        follower, view = self._follower, self._view
        if follower.is_astray:  # It seeds the log, so its own model is the right one.
            position = pb.Position(hash=self._digest(), round=self._local.round)
            follower.is_astray = False
            follower.applied = follower.tip = Place(position)
        leader.open(view.recipe, self._digest(), restarts=view.leading.seed)

    def _sum(self) -> None:
        round_ = self._follower.next_round
        if summed := self._tree.sum(round_, fades=round_ <= self._view.leading.fade_until):
            total, senders = summed
            (self.leader.append if self.leader else self._tree.send_up)(total)
            self._tree.send_receipts(senders)
