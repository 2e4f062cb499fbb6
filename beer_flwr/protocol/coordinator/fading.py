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
    """Watches whose estimates count, and tells the leader until which round to fade."""

    def __init__(self, register: Register, silence: float) -> None:
        self._register, self._silence = register, silence
        self._behind_since: dict[tuple[str, int], float] = {}  # By a node and its reported round.
        self._heard_in: dict[str, int] = {}  # The last round of each node whose estimate counts.
        self._began_in: dict[str, int] = {}  # The round at which each node's estimate began.
        self._owed = self._calm_from = 0  # In rounds.

    def instruct(
        self, old: pb.Membership, new: pb.Membership, head: pb.Position, now: float
    ) -> None:
        """Sets `new.leading.fade_until`. `head` is the log's."""
        leading, stale = new.leading, stale_rounds(decode_recipe(new.recipe))
        is_lost = self._is_an_estimate_lost(head.round - stale, now)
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
        """Whether the node is a member and connected. A slow one misses most rounds, and is not."""
        if name not in self._register.members:
            return False
        known = self._register.attendance[name]
        return bool(known.relays) and not known.report.health.slow

    def _is_an_estimate_lost(self, since: int, now: float) -> bool:
        """Whether a node has come back without its estimate, or was last heard before `since`."""
        is_lost = False
        for name in self._register.members:
            report = self._register.attendance[name].report
            if report.round >= since:
                self._heard_in[name] = report.round
            if report.HasField("estimate_since"):
                is_lost |= report.estimate_since > self._began_in.get(name, report.estimate_since)
                self._began_in[name] = report.estimate_since
        stale = self._stale(since, now)
        for name in stale:
            del self._heard_in[name]
        return is_lost or bool(stale)

    def _stale(self, since: int, now: float) -> set[str]:
        """The nodes whose estimates count, but that have taken no round from `since` on."""
        known = self._register.attendance  # A node that was revoked is not, and will not return.
        stale = {n for n, last in self._heard_in.items() if last < since or n not in known}
        # A quick fleet takes many rounds between two reports, so a member gets time to send one.
        behind = ((name, known[name].report.round) for name in stale if self._is_here(name))
        self._behind_since = {each: self._behind_since.get(each, now) for each in behind}
        return stale - {n for (n, _), at in self._behind_since.items() if now - at < self._silence}


def _aggregators(membership: pb.Membership) -> set[int]:
    return {member.incarnation for member in membership.members if member.aggregates}
