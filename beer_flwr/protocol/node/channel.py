"""One end of a link, on a graph or on the mesh. It limits floods, and holds any complaint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import Collector

log = logging.getLogger(__name__)

# An honest peer repeats itself a few times per reconnect. This many times in a row is a flood.
MAX_PARCELS_WITHOUT_PROGRESS = 200


class Channel:
    """The part of a link that a graph and the mesh share."""

    def __init__(self, entry: pb.Neighbour) -> None:
        self.id = entry.link
        self.peer = entry.name
        self.complaint: pb.Complaint | None = None
        self.incoming = Collector()
        self.missing_key: int | None = None  # The peer was last asked for this key.
        self._without_progress = self._unproven = 0.0

    def charge(self, parcels: float = 1) -> None:
        """Counts parcels that the peer sends, or has us send again, since its last delta."""
        self._without_progress += parcels
        if self._without_progress > MAX_PARCELS_WITHOUT_PROGRESS:
            raise PayloadError("a flood of parcels that were not due")

    def charge_unproven(self, parcels: float) -> None:
        """Counts parcels that did not open. The peer is not accused, as a relay may lie."""
        self._unproven += parcels
        if self._unproven > MAX_PARCELS_WITHOUT_PROGRESS:
            self.ask_to_reopen("a flood of parcels that cannot be opened")

    def progressed(self) -> None:
        self._without_progress = self._unproven = 0

    def accuse(self, fault: PayloadError) -> None:
        log.warning("reporting %s, which sent %s", self.peer, fault)
        self.complaint = pb.Complaint(link=self.id, violation=True, reason=f"it sent {fault}")

    def ask_to_reopen(self, reason: str) -> None:
        self.complaint = pb.Complaint(link=self.id, reason=reason)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Turns a PayloadError into a complaint of the peer."""
        try:
            yield
        except PayloadError as error:
            self.accuse(error)
