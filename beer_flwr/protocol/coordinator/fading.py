"""When the mesh lets its gradient estimates fade, so that `G` is again the sum of the nodes' `g`.

Fading also silences the estimates that speak for absent members. So it begins at once only if an
estimate is lost or stale. The small error that the loss of an aggregator may leave waits
until nobody has been away for a while.
"""

from beer_flwr.core.step.mesh import FADE_ROUNDS, stale_rounds
from beer_flwr.protocol.coordinator.register import Register
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe

_INSTALMENT = 10  # The rounds of fading that are ordered at a time, while nobody is away.


class Fading:
    def __init__(self, register: Register) -> None:
        self._register = register
        self._heard_in: dict[str, int] = {}  # The last round of each node whose estimate counts.
        self._began_in: dict[str, int] = {}  # The round at which each node's estimate began.
        self._owed = self._calm_from = 0  # In rounds.

    def instruct(self, old: pb.Membership, new: pb.Membership, head: pb.Position) -> None:
        """Sets `new.leading.fade_until`. `head` is the log's."""
        leading, stale = new.leading, stale_rounds(decode_recipe(new.recipe))
        is_lost = self._is_an_estimate_lost(since=head.round - stale)
        if leading.seed and head.term != new.era:  # All estimates begin anew.
            self._began_in.clear()
            return
        # What a lost aggregator was summing may be in `G` twice, or not at all.
        if not old.leader or _aggregators(old) - _aggregators(new):
            self._owed = FADE_ROUNDS
        if not all(map(self._is_here, self._heard_in)):
            self._calm_from = head.round + stale // 2
        is_calm = head.round >= self._calm_from
        if is_lost:
            leading.fade_until, self._owed = head.round + FADE_ROUNDS, 0
        elif self._owed and is_calm and leading.fade_until <= head.round + 1:
            leading.fade_until = max(leading.fade_until, head.round) + _INSTALMENT
            self._owed -= _INSTALMENT

    def _is_here(self, name: str) -> bool:
        """A slow member is away in most rounds."""
        known = self._register.attendance[name]
        is_slow = known.report and known.report.health.slow
        return name in self._register.members and bool(known.relays) and not is_slow

    def _is_an_estimate_lost(self, since: int) -> bool:
        """Whether a node has come back without its estimate, or was last heard before `since`."""
        is_lost = False
        for name in self._register.members:
            report = self._register.attendance[name].report or pb.Report()
            if report.round >= since:
                self._heard_in[name] = report.round
            if report.HasField("estimate_since"):
                is_lost |= report.estimate_since > self._began_in.get(name, report.estimate_since)
                self._began_in[name] = report.estimate_since
        known = self._register.attendance  # A node that was revoked is not, and will not return.
        stale = [n for n, last in self._heard_in.items() if last < since or n not in known]
        for name in stale:
            del self._heard_in[name]
        return is_lost or bool(stale)


def _aggregators(membership: pb.Membership) -> set[int]:
    return {member.incarnation for member in membership.members if member.aggregates}
