"""The coordinator's part in keeping the fleet's pace: what that is, and who holds up the mesh."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median_low

from beer_flwr.protocol.attendance import Attendance
from beer_flwr.wire import beer_pb2 as pb

_LEAST_PACE = 0.001
_SAME_PACE_SHARE, _SAME_PACE_SECONDS = 0.15, 0.01  # each change costs every node a view
_STILL_SECONDS = 1  # a member that moves a model reports more often than this
_MOST_DOUBLINGS = 4
_FORGIVEN_SECONDS = 120


def next_pace(old: float, reports: list[pb.Report | None]) -> float:
    """The median of the members' seconds, as soon as half of them have any."""
    seconds = [
        r.seconds if r and r.HasField("seconds") and r.seconds >= 0 else math.inf for r in reports
    ]
    new = max(_LEAST_PACE, median_low(seconds)) if seconds else math.inf
    same = old and abs(new - old) <= _SAME_PACE_SHARE * old + _SAME_PACE_SECONDS
    return old if same or new == math.inf else new


class Laggards:
    """A member that is set aside again and again is on a slow link, and is waited for longer."""

    def __init__(self) -> None:
        self._overdue_since: dict[str, float] = {}
        self._set_aside: dict[str, tuple[int, float]] = {}  # how often, and when last

    def due(self, members: Mapping[str, Attendance], era: int, now: float) -> Iterator[str]:
        """Those that half of the members have waited for, and that show no progress."""
        votes = Counter(
            name
            for known in members.values()
            if known.relays and known.report and known.report.era == era
            for name in set(known.report.overdue)
        )
        self._overdue_since = {
            name: self._overdue_since.get(name, now)
            for name in sorted(votes.keys() & members.keys())
            if 2 * votes[name] >= len(members)
            and now - members[name].moved_at >= _STILL_SECONDS
            and not members[name].is_evaluating
        }
        for name, since in self._overdue_since.items():
            times, last = self._set_aside.get(name, (0, now))
            times *= now - last < _FORGIVEN_SECONDS
            if now - since >= 2 ** min(times // 2, _MOST_DOUBLINGS) - 1:
                self._set_aside[name] = times + 1, now
                yield name
