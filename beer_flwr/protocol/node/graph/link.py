"""One end of a link in a graph.

    state     it lacks                 ends with
    JOINING   our offer                `offer`, once the node has a round
    OFFERED   the peer's offer         `accept_offer`
    STARTED   the peer's snapshot      `accept_snapshot`
    RUNNING   the peer's next delta    the link's closing

The larger round of the two offers is the link's start. Both ends take a snapshot there, and the
link counts from the next round on. A complaint stops the link in any state.
"""

from collections import deque
from enum import Enum, auto

from beer_flwr.core.step.links import Learner, Neighbour
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, decode_snapshot, follow_delta


class LinkState(Enum):
    JOINING = auto()
    OFFERED = auto()
    STARTED = auto()
    RUNNING = auto()


class Link(Channel):
    """The node's end of a link: both offers, and what it knows of the neighbour."""

    def __init__(self, entry: pb.Neighbour) -> None:
        super().__init__(entry)
        self.weight = entry.weight
        self.kin = entry.kin
        self.own_offer: pb.Offer | None = None
        self.peer_offer: pb.Offer | None = None
        self.plain = False  # The peer has said with its offer that it cannot read packed payloads.
        self.deltas: deque[Parcel] = deque()
        self.start: int | None = None
        self.neighbour: Neighbour | None = None
        self.snapshot: Parcel | None = None  # Ours is kept until the peer's next delta confirms it.
        self.snapshot_wanted = False
        self.probe: float | None = None  # This is the size of the peer's first gradient.
        self.mean: Parcel | None = None  # This is the newest that the peer has sent in closing.

    @property
    def state(self) -> LinkState:
        if self.start is None:
            return LinkState.OFFERED if self.own_offer else LinkState.JOINING
        return LinkState.RUNNING if self.neighbour else LinkState.STARTED

    @property
    def next_delta(self) -> int | None:
        """The first round that it has not received. None until the peer's snapshot has come."""
        return self.neighbour.public.round + len(self.deltas) + 1 if self.neighbour else None

    @property
    def same_h(self) -> bool:
        """Whether both ends start from one `h`, which then need not travel."""
        return self.own_offer == self.peer_offer

    @property
    def knows_size(self) -> bool:
        """Whether the peer has told how large its gradients are, or has gone on without one."""
        published = self.neighbour and self.neighbour.public.size is not None
        return bool(published or self.deltas) or self.probe is not None

    def counts_in(self, round_: int) -> bool:
        """Whether that round mixes in the neighbour's state."""
        return self.start is not None and self.start < round_

    def allows(self, round_: int) -> bool:
        """Whether all that `round_` needs from this link is here."""
        if self.complaint or self.start is None:
            return False
        return not self.counts_in(round_) or (self.next_delta or 0) >= round_

    def offer(self, offer: pb.Offer) -> None:
        self.own_offer = offer
        self._start_if_offered()

    def accept_offer(self, sync: pb.Sync, rounds: int) -> bool:
        """Returns whether this is the peer's first offer, which alone counts."""
        if self.peer_offer is not None or not sync.HasField("offer"):
            return False
        if (round_ := sync.offer.round) > rounds:
            raise PayloadError(f"an offer of round {round_}, which is past the run's end")
        self.peer_offer, self.plain = pb.Offer(round=round_, digest=sync.offer.digest), sync.plain
        self._start_if_offered()
        return True

    def accept_snapshot(self, parcel: Parcel, learner: Learner) -> None:
        if self.state is not LinkState.STARTED or parcel.header.snapshot.round != self.start:
            return
        if not parcel.parts[0].size and not self.same_h:
            raise PayloadError("a snapshot without h, although the offers differ")
        self.neighbour = Neighbour(self.weight, decode_snapshot(parcel, learner.public))

    def accept_delta(self, parcel: Parcel, published: int) -> None:
        """Queues the delta if it is the next one. `published` is this node's last round."""
        if (round_ := parcel.header.delta.round) != self.next_delta:
            return
        if round_ > published + 1:
            raise PayloadError(f"round {round_} before it could have heard round {round_ - 1}")
        self.deltas.append(parcel)
        self.snapshot = None
        self.progressed()

    def accept_mean(self, parcel: Parcel) -> None:
        if not self.mean or parcel.header.mean.era > self.mean.header.mean.era:
            self.mean = parcel

    def catch_up(self, learner: Learner) -> None:
        """Brings the copy of the neighbour to the learner's round."""
        assert self.neighbour
        copy, self.neighbour.probe = self.neighbour.public, self.probe or 0
        with self.blaming():
            if copy.round < learner.public.round and not follow_delta(
                copy, self.deltas.popleft(), learner.compressors
            ):
                self.ask_to_reopen(f"the checksum of round {copy.round} does not match")

    def _start_if_offered(self) -> None:
        if self.own_offer and self.peer_offer:
            self.start = max(self.own_offer.round, self.peer_offer.round)
