"""The mesh's last rounds, kept for a member that has missed them."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

from beer_flwr.wire.parcels import Parcel, encode_past_round, encode_replay


class PastRounds:
    """As many as take fewer bytes than the model does."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._rounds: deque[bytes] = deque()
        self._bytes = 0

    def add(self, deltas: Sequence[Parcel], *, restarted: bool) -> None:
        if sum(sum(delta.header.sizes) for delta in deltas) > self._most_bytes:
            self.clear()
            return
        self._rounds.append(encode_past_round(deltas, restarted=restarted))
        self._bytes += len(self._rounds[-1])
        while self._bytes > self._most_bytes:
            self._bytes -= len(self._rounds.popleft())

    def clear(self) -> None:
        self._rounds.clear()
        self._bytes = 0

    def replay(self, after: int, until: int) -> Parcel | None:
        """`until` is the last round that was added."""
        if not 0 < until - after <= len(self._rounds):
            return None
        return encode_replay(until, islice(self._rounds, len(self._rounds) - (until - after), None))
