"""A record of every change to a node's estimate, so that the estimate outlasts a crash.

The fleet's `G` is the sum of each node's `g - beta * E`. A node that came back without its part
would pull the model off the optimum. The journal has that vector as of some moment, and the small
payloads that were added to it since.
"""

import logging
import struct
from collections.abc import Iterable

import numpy as np

from beer_flwr.core.layout import Payload, Vector
from beer_flwr.core.step.mesh import FADE, Member
from beer_flwr.errors import PayloadError, StorageError
from beer_flwr.protocol.files import Files, read_records, record
from beer_flwr.wire.codec import decode_vector, encode_vector

log = logging.getLogger(__name__)

_NAME, _PARTIAL = "estimate-1", "estimate.partial"  # The number is that of the format.
# A payload's factor, or 0 for the whole vector. Then the member's weight, its count of fades, and
# the term and the round in which its estimate began.
_HEAD = struct.Struct("<ddQQQ")
_MOST_RECORDS, _MOST_VECTORS = 256, 4  # Beyond these, a restart would take long.


class Journal:
    """Records the changes in a file. Without one, or once writing fails, it does nothing."""

    def __init__(self, files: Files | None, member: Member) -> None:
        self.began = member.common.began
        self.since: int | None = None  # The round at which the estimate began from zero.
        self._files, self._member = files if member.common.recipe.beta else None, member
        self._records = self._bytes = 0

    @property
    def is_long(self) -> bool:
        return self._records > _MOST_RECORDS or self._bytes > _MOST_VECTORS * self._member.g.nbytes

    def restore(self) -> None:
        """Gives a new member the estimate that the node's last process had."""
        member = self._member
        try:
            for data in read_records(self._files, _NAME) if self._files else ():
                factor, member.weight, fades, self.began, self.since = _HEAD.unpack_from(data)
                if fades != member.fades:
                    member.g *= np.float32(FADE ** max(0, fades - member.fades))
                    member.fades = fades
                body = np.frombuffer(data, np.uint8, offset=_HEAD.size).copy()
                if factor:
                    member.common.codec.add_all(member.g, [body], [factor])
                    self._records, self._bytes = self._records + 1, self._bytes + len(data)
                else:
                    member.g[...] = decode_vector(body)
        except (PayloadError, StorageError) as error:
            self._give_up(error)

    def add(self, payloads: Iterable[Payload], times: float) -> None:
        """Records that the estimate has changed by `beta * times` of each payload."""
        if self._files and times:
            head = self._head(self._member.common.recipe.beta * times)
            records = [record(head + each.tobytes()) for each in payloads if each.size]
            self._records += len(records)
            self._bytes += sum(map(len, records))
            try:
                self._files.append(_NAME, b"".join(records))
            except StorageError as error:
                self._give_up(error)

    def rewrite(self, backlog: Vector | None) -> None:
        """Replaces the records by the estimate as it is. `backlog` is an aggregator's `E`."""
        member, self._records, self._bytes = self._member, 0, 0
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

    def _head(self, factor: float) -> bytes:
        member = self._member
        return _HEAD.pack(factor, member.weight, member.fades, self.began, self.since or 0)

    def _give_up(self, error: Exception) -> None:
        log.warning("the node's gradient estimate will not outlast a restart: %s", error)
        self._files = None
