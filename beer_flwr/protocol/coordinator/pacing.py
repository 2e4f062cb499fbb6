"""The fleet's pace, which the coordinator takes from its typical member."""

import math
from statistics import median_low

from beer_flwr.wire import beer_pb2 as pb

_LEAST_PACE = 0.001
_SAME_PACE_SHARE, _SAME_PACE_SECONDS = 0.15, 0.01  # Each change costs every node a view.


def next_pace(old: float, reports: list[pb.Report]) -> float:
    """The median of the members' seconds, as soon as half of them have any."""
    seconds = [r.seconds if r.HasField("seconds") and r.seconds >= 0 else math.inf for r in reports]
    new = max(_LEAST_PACE, median_low(seconds)) if seconds else math.inf
    same = old and abs(new - old) <= _SAME_PACE_SHARE * old + _SAME_PACE_SECONDS
    return old if same or new == math.inf else new
