"""What the coordinator does about members' complaints of their links."""

import logging
from dataclasses import dataclass

from beer_flwr.protocol.coordinator.register import Register
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable

log = logging.getLogger(__name__)

_REOPENINGS = 3


@dataclass
class _Failing:
    """A member's complaints of one neighbour, with no round completed in between."""

    round: int
    first_at: float
    last_at: float = 0
    times: int = 0


class Disputes:
    """Bars a node that is accused of a violation, and reopens a link that merely fails."""

    def __init__(self, state: pb.RelayState, register: Register) -> None:
        self.to_reopen: set[int] = set()  # The next membership gives these links new ids.
        self._state, self._register = state, register
        self._failing: dict[tuple[str, str], _Failing] = {}

    def hear(self, name: str, report: pb.Report, now: float) -> None:
        peers = {
            link.id: link.b if link.a == name else link.a
            for link in self._state.membership.links
            if name in (link.a, link.b)
        }
        for complaint in report.complaints:
            peer, reason = peers.get(complaint.link), printable(complaint.reason)
            members = self._register.members
            if peer not in members or name not in members or complaint.link in self.to_reopen:
                continue
            if complaint.violation:
                self._register.bar(peer, f"{name} complains of it: {reason}", now)
            elif self._keeps_failing((name, peer), report.round, now):
                what = f"the link from {peer} to {name} keeps failing: {reason}"
                self._register.bar(self._worse_end(name, peer, now), what, now)
            else:
                log.warning("reopening the link from %s to %s: %s", peer, name, reason)
                self.to_reopen.add(complaint.link)
                self._register.changed = True

    def _keeps_failing(self, ends: tuple[str, str], round_: int, now: float) -> bool:
        """Whether the link has failed for longer than `grace`, reopened or not."""
        failing = self._failing.get(ends)
        if not failing or failing.round != round_:
            failing = self._failing[ends] = _Failing(round_, now)
        failing.last_at, failing.times = now, failing.times + 1
        lasts = now - failing.first_at >= self._state.plan.grace_seconds
        return lasts and failing.times > _REOPENINGS

    def _worse_end(self, name: str, peer: str, now: float) -> str:
        """Picks the end with more failing links, or else the sender, and wipes its record."""
        since = now - self._state.plan.grace_seconds
        recent = [end for ends, f in self._failing.items() if f.last_at >= since for end in ends]
        worse = max(peer, name, key=recent.count)
        self._failing = {ends: f for ends, f in self._failing.items() if worse not in ends}
        return worse
