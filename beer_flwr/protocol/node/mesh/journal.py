"""A record of every change to a node's estimate, so that the estimate outlasts a crash.

The fleet's `G` is the sum of each node's `g - beta * E`. A node that came back without its part
would pull the model off the optimum. The journal has that vector as of some moment, and the small
payloads that were added to it since.

A delta counts from the moment that it is queued to go up. If the node dies before the receipt, the
log later shows whether its aggregator has lived to sum it.
"""

import logging
import struct
from collections.abc import Iterable

import numpy as np

from beer_flwr.core.layout import Payload, Vector
from beer_flwr.core.step.mesh import FADE, Member
from beer_flwr.errors import PayloadError, StorageError
from beer_flwr.protocol.files import Files, read_records, record
from beer_flwr.wire.codec import NOTHING, decode_vector, encode_vector

log = logging.getLogger(__name__)

_NAME, _PARTIAL = "estimate-1", "estimate.partial"  # The number is that of the format.
# A payload's factor, or 0 for the whole vector. Then the member's weight, its count of fades, and
# the term and the round in which its estimate began. Then those of a delta without a receipt.
_HEAD = struct.Struct("<ddQQQQQ")
_MOST_RECORDS, _MOST_VECTORS = 512, 4  # Beyond these, a restart would take long.
_LEAST_BYTES = 64 << 10  # A rewrite waits for the disk, which a small model would do in each round.


class Journal:
    """Records the changes in a file. Without one, or once writing fails, it does nothing."""

    def __init__(self, files: Files | None, member: Member) -> None:
        self.began = member.common.began
        self.since: int | None = None  # The round at which the estimate began from zero.
        self._files, self._member = files if member.common.recipe.beta else None, member
        self._records = self._bytes = 0
        self._due = 0, 0  # The term and the round of the delta that awaits its receipt.
        self._in_doubt: Payload | None = None  # That delta, if the last process has sent it.

    @property
    def is_long(self) -> bool:
        most_bytes = max(_LEAST_BYTES, _MOST_VECTORS * self._member.g.nbytes)
        return self._records > _MOST_RECORDS or self._bytes > most_bytes

    def restore(self) -> None:
        """Gives a new member the estimate that the node's last process had."""
        if not (files := self._files):
            return
        member, size = self._member, files.size(_NAME)
        try:
            for data in read_records(files, _NAME):
                factor, member.weight, fades, self.began, self.since, term, round_ = (
                    _HEAD.unpack_from(data)
                )
                if fades != member.fades:
                    member.g *= np.float32(FADE ** max(0, fades - member.fades))
                    member.fades = fades
                body = np.frombuffer(data, np.uint8, offset=_HEAD.size).copy()
                self._due, self._records = (term, round_), self._records + 1
                if factor and body.size:
                    member.common.codec.add_all(member.g, [body], [factor])
                    self._bytes, self._in_doubt = self._bytes + len(data), body
                elif body.size:
                    member.g[...] = decode_vector(body)
            if files.size(_NAME) < size:  # `G` has more than is left, so all estimates must fade.
                self.since = max((self.since or 0) + 1, member.common.round)
        except (PayloadError, StorageError) as error:
            self._give_up(error)

    def add(self, payloads: Iterable[Payload], times: float) -> None:
        """Records that the estimate has changed by `beta * times` of each payload."""
        if times:
            self._append(times, [each.tobytes() for each in payloads if each.size])

    def expect_receipt(self, term: int, round_: int, q: Payload = NOTHING) -> None:
        """Records that a delta is on its way into that round. Give `q` the first time."""
        self._due, self._in_doubt = (term, round_), None
        self._append(1, [q.tobytes()])

    def settle(self, q: Payload, kept: float) -> None:
        """Records that the delta awaits no receipt any more, and that this share of it counts."""
        self.expect_receipt(0, 0)
        self.add([q], kept - 1)

    def note_opening(self, term: int, round_: int) -> None:
        """Takes back the last process's delta if a later term opens before that delta's round."""
        member, q, (sent_in, due) = self._member, self._in_doubt, self._due
        if q is not None and sent_in < term and round_ < due:
            member.common.codec.add_all(member.g, [q], [-member.common.recipe.beta])
            self.settle(q, 0)

    def rewrite(self, backlog: Vector | None) -> None:
        """Replaces the records by the estimate as it is. `backlog` is an aggregator's `E`."""
        member, self._records, self._bytes = self._member, 0, 0
        self._due, self._in_doubt = (0, 0), None
        if not self._files:
            return
        beta = np.float32(member.common.recipe.beta)
        estimate = member.g if backlog is None else member.g - beta * backlog
        try:
            self._files.truncate(_PARTIAL, 0)
            if estimate.any():
                self._files.append(_PARTIAL, record(self._head(0) + encode_vector(estimate).data))
                self._files.replace(_PARTIAL, _NAME)
            else:
                self._files.truncate(_NAME, 0)
        except StorageError as error:
            self._give_up(error)

    def _append(self, times: float, bodies: list[bytes]) -> None:
        if not self._files:
            return
        head = self._head(self._member.common.recipe.beta * times)
        data = b"".join(record(head + body) for body in bodies)
        self._records, self._bytes = self._records + len(bodies), self._bytes + len(data)
        try:
            self._files.append(_NAME, data)
        except StorageError as error:
            self._give_up(error)

    def _head(self, factor: float) -> bytes:
        member, began = self._member, (self.began, self.since or 0)
        return _HEAD.pack(factor, member.weight, member.fades, *began, *self._due)

    def _give_up(self, error: Exception) -> None:
        log.warning("the node's gradient estimate will not outlast a restart: %s", error)
        self._files = None
