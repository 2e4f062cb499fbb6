"""A node's work as an aggregator, none of which has to wait for the node's own gradient.

task    who does it       once
open    the leader        it has applied the whole log, or seeds a new one
check   the leader        the last round is in the log, or a comparison has been asked for
sum     any aggregator    its last sum has been passed on, and its children have delivered
"""

from collections.abc import Callable

from beer_flwr.protocol.node.exchange import LocalState
from beer_flwr.protocol.node.mesh.follower import Follower
from beer_flwr.protocol.node.mesh.leader import Leader, Leading
from beer_flwr.protocol.node.mesh.tree_links import TreeLinks
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb


class Aggregating:
    """Decides which task is due, and does it. `digest` returns the digest of the node's model."""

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
        self._digest = digest

    @property
    def due(self) -> Callable[[], None] | None:
        """The task that can be done now, if there is one."""
        leader, summing, view = self.leader, self._tree.summing, self._local.view
        if not summing or view.ended or view.revision != self._trust.charter.revision:
            return None
        if leader and leader.can_open:
            return leader.open
        if leader and leader.can_check:
            return leader.check
        is_complete = self._is_next_sum_open and not summing.awaited(self._follower.next_round)
        return self._sum if is_complete else None

    def follow(self, old_view: pb.View) -> bool:
        """Takes up or gives up the leader's role. Returns whether the node has given it up."""
        view, old, follower = self._local.view, self.leader, self._follower
        leads = view.HasField("leading")
        if old and leads and old_view.era == view.era:
            return False
        if old and old.unlogged and follower.awaits:
            self._tree.take_back(old.unlogged)
        self.leader, follower.awaits, follower.leads = None, None, False
        if leads and not view.ended:
            self.leader = Leader(self._local, self._trust, follower, self._digest)
        return bool(old)

    def watch(self, now: float) -> None:
        """Stops waiting for the children that are late. Without a pace, nobody is."""
        summing, links, pace = self._tree.summing, self._tree.links.values(), self._local.pace
        if not (summing and pace.typical):
            return
        if self._is_next_sum_open and not self._local.view.paused:
            # The aggregators below have their own deadlines to wait for first.
            is_above = any(link.aggregates and not link.is_parent for link in links)
            summing.watch(now, (1 + is_above) * pace.patience)
        else:
            summing.wait_anew()

    def work(self) -> None:
        """Does the tasks that are due."""
        while task := self.due:
            task()

    @property
    def _is_next_sum_open(self) -> bool:
        """Whether the log's next round wants a sum, and the last one has been passed on."""
        term, round_ = self._follower.tip.term, self._follower.next_round
        if not term or round_ > term.recipe.rounds:
            return False
        if self.leader:
            return self.leader.state is Leading.READY and not self._local.view.paused
        return not self._tree.is_sum_pending and self._tree.sum_round < round_

    def _sum(self) -> None:
        round_, tree = self._follower.next_round, self._tree
        pass_on = self.leader.append if self.leader else tree.send_up
        tree.sum(round_, pass_on, fades=round_ <= self._local.view.leading.fade_until)
