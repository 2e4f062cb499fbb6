"""A member of the mesh. Within an era the members are fixed, and a round takes a delta from each.

    JOINING --+
              +--all offers, and the agreed model--> TRAINING <--> MIXING --last round--> CLOSING
    MEETING --+                                  `--> DONE, if the agreed round is the last
       ^---- any new era

So rounds need no coordinator. Whenever the members change, it starts a new era, and each member
offers its round and the digest of its model to all. Everyone reads the same offers, and so agrees
on the furthest. A member is at most one round behind that, and replays that round's deltas.
Any other difference is mended with the model itself. After the last round the coordinator starts
one more era, so all end with one model even if their optimizers round differently.
"""

import hashlib
import logging
from collections import Counter, deque
from collections.abc import Iterable
from functools import cache

from beer_flwr.core.layout import Model
from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.state import Delta
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.channel import Channel
from beer_flwr.protocol.exchange import Exchange, Gradient, Round, Seat, Stage
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, digest
from beer_flwr.wire.parcels import (
    CHECKSUM_ROUNDS,
    Parcel,
    decode_delta,
    decode_replay,
    encode_delta,
    encode_replay,
)

log = logging.getLogger(__name__)


class OnMesh(Exchange):
    links: dict[int, Channel]

    def __init__(self, seat: Seat, recipe: Recipe) -> None:
        super().__init__(seat, recipe)
        self.links = {}
        self.member: Member | None = None
        self._last_round: list[Parcel] = []  # every delta of it, for a member that is behind
        # Of the present era:
        self._offer = pb.Offer()
        self._agreed: pb.Offer | None = None  # once every offer is here
        self._donor: Channel | None = None  # while our model is not the agreed one
        self._gift: Parcel | None = None  # what the donor has sent
        self._replayed = False
        self._published: deque[Parcel] = deque(maxlen=2)  # members are at most a round apart

    @property
    def owner(self) -> object:
        return self.member

    def seed(self) -> None:
        self._start(min(self.seat.round, self.recipe.rounds))

    def follow(self, view: pb.View) -> None:
        if view.era == self.era:
            return
        entries = sorted(view.neighbours, key=lambda entry: entry.name)
        self.era, self.links = view.era, {entry.link: Channel(entry) for entry in entries}
        self.stage = Stage.MEETING if self.member else Stage.JOINING
        self._offer = self._own_offer()
        self._agreed = self._donor = self._gift = None
        self._replayed = False
        self._published.clear()
        self._read_offers()

    def greet(self, links: Iterable[int], *, repair: bool) -> None:
        if repair:
            for link in sorted(links):
                self._send_sync(self.links[link], ask=True)
        elif links:
            self._broadcast(Parcel.of(pb.Header(sync=pb.Sync(offer=self._offer))))

    def receive(self, link: int, parcel: Parcel) -> None:
        end = self.links[link]
        match parcel.header.WhichOneof("kind"):
            case "sync":
                self._receive_sync(end, parcel)
            case "model" if end is self._donor:
                self._gift = parcel
            case "replay" if end is self._donor and self._may_replay():
                self._gift = self._gift or parcel
            # Before we have every offer, the sender can be only at the era's first round.
            case "delta" if not self._agreed and not end.deltas:
                end.deltas.append(parcel)
            case "delta" if self._agreed and parcel.header.delta.round == self._next_delta(end):
                end.queue_delta(parcel, self._agreed_round() + bool(self.stage is Stage.MIXING))

    # Stepping

    def waits_for(self) -> list[Channel]:
        links = list(self.links.values())
        if complaints := [link for link in links if link.complaint]:
            return complaints
        if not self._agreed:
            return [link for link in links if not link.peer_offer] or links
        if self._donor:
            return [] if self._gift else [self._donor]
        return [link for link in links if not link.deltas] if self.stage is Stage.MIXING else []

    def can_step(self) -> bool:
        over = self.stage in (Stage.CLOSING, Stage.DONE)
        return bool(self._agreed) and not over and not self.waits_for()

    def begin_round(self) -> Round:
        member = self.member
        assert member
        return Round(self.seat.round + 1, member.start(), self.recipe, member, member.correction())

    def step(self, gradient: Gradient | None) -> bool:
        if self.stage in (Stage.JOINING, Stage.MEETING):
            return self._meet()
        assert self.member
        if self.stage is Stage.TRAINING:
            assert gradient
            buffers = gradient.round.model.buffers
            self._publish(self.member.publish(gradient.values, buffers, gradient.weight))
            return False
        return self._mix(self.member)

    def _publish(self, delta: Delta) -> None:
        assert self.member
        checksum = None if delta.round % CHECKSUM_ROUNDS else self.member.common.checksum()
        self._published.append(encode_delta(delta, checksum))
        self._broadcast(self._published[-1])
        self.stage = Stage.MIXING

    def _mix(self, member: Member) -> bool:
        own, senders = self._published[-1], list(self.links.values())
        checksum = cache(member.common.checksum)  # a member may send one in any round
        for link in senders:
            head = link.deltas[0].header.delta
            if head.HasField("checksum") and head.checksum != checksum():
                link.ask_to_reopen(f"the checksum of round {head.round} does not match")
                return False
        parcels = [link.deltas[0] for link in senders]
        place = sum(link.peer < self.seat.name for link in senders)
        parcels.insert(place, own)
        try:
            self._apply(member, parcels)
        except PayloadError as error:
            senders[error.index - (error.index > place)].accuse(error)
            return False
        for link in senders:
            link.deltas.popleft()
        self.stage = Stage.TRAINING if self.seat.round < self.recipe.rounds else Stage.CLOSING
        return True

    def _apply(self, member: Member, parcels: list[Parcel]) -> None:
        deltas = []
        for index, parcel in enumerate(parcels):
            try:
                deltas.append(decode_delta(parcel))
            except PayloadError as error:
                error.index = index
                raise
        member.common.apply(deltas, self._descend)
        member.settle()
        self.seat.round, self._last_round = member.common.round, parcels

    # Meeting

    def _own_offer(self) -> pb.Offer:
        seat = self.seat
        round_ = min(seat.round, self.recipe.rounds)
        return pb.Offer(
            round=round_, digest=_digest(seat.model, seat.marks), joining=not self.member
        )

    def _read_offers(self) -> None:
        """The furthest round wins, then the most common model, then the first name."""
        offers = {link.peer: link.peer_offer for link in self.links.values() if link.peer_offer}
        if len(offers) < len(self.links):
            return
        everyone = sorted((offers | {self.seat.name: self._offer}).items())
        votes = Counter((offer.round, offer.digest) for _, offer in everyone if not offer.joining)
        if not votes:
            return  # the coordinator sees that nobody has a round, and names a seed
        round_, model = max(votes, key=lambda vote: (vote[0], votes[vote]))
        self._agreed = pb.Offer(round=round_, digest=model)
        for link in self.links.values():
            if link.deltas and link.deltas[0].header.delta.round != round_ + 1:
                link.deltas.clear()
        if not self._is_agreed(self._offer):
            donors = [link for link in self.links.values() if link.peer_offer == self._agreed]
            self._donor = donors[self.seat.index % len(donors)]
            self._send_sync(self._donor)

    def _is_agreed(self, offer: pb.Offer) -> bool:
        assert self._agreed
        return (offer.round, offer.digest) == (self._agreed.round, self._agreed.digest)

    def _may_replay(self) -> bool:
        """Whoever has completed the round that we published had our delta, and all the others."""
        published = self.member and self.member.published
        return bool(published and published.round == self._agreed_round() and not self._replayed)

    def _meet(self) -> bool:
        """Takes the donor's gift, or else begins the era's rounds."""
        assert self._agreed
        if self._donor and self._gift:
            gift, self._gift = self._gift, None
            with self._donor.blaming():
                if gift.header.HasField("replay"):
                    self._replay(gift, self._donor)
                    return True
                self._adopt(gift, self._donor)
            return False
        if not self.member:
            log.info("%s joins at round %d", self.seat.name, self._agreed.round)
            self._start(self._agreed.round)
        assert self.member
        self.member.common.restart()
        self.stage = Stage.TRAINING if self.seat.round < self.recipe.rounds else Stage.DONE
        if unsettled := self.member.restart():
            self._publish(unsettled)
        return False

    def _replay(self, parcel: Parcel, donor: Channel) -> None:
        assert self.member
        if parcel.header.replay.round != self._agreed_round():
            raise PayloadError("a replay of another round than it offered")
        self._apply(self.member, decode_replay(parcel, self.sizes))
        self._replayed = True
        if self._is_agreed(self._own_offer()):
            self._donor = None
        else:
            self._send_sync(donor)

    def _adopt(self, parcel: Parcel, donor: Channel) -> None:
        seat, round_ = self.seat, parcel.header.model.round
        model, marks = seat.read_model(parcel)
        if not self._is_agreed(pb.Offer(round=round_, digest=_digest(model, marks))):
            raise PayloadError("a model that is not the one it offered")
        if seat.optimizer and parcel.parts[3].size:
            seat.optimizer.adopt_state(parcel.parts[3])
        log.info("%s joins at round %d with the model of %s", seat.name, round_, donor.peer)
        seat.adopt(round_, model, marks)
        self._start(round_)
        self._donor = None

    def _start(self, round_: int) -> None:
        seat = self.seat
        self.member = Member(Common(self.recipe, seat.layout, seat.model, round_), self._seed)
        seat.round, self._last_round, self.stage = round_, [], Stage.MEETING

    # Serving and repairing

    def _receive_sync(self, link: Channel, request: Parcel) -> None:
        sync = request.header.sync
        if link.accept_offer(sync, self.recipe.rounds):
            self._read_offers()
        if sync.ask:
            self._send_sync(link)
        if sync.WhichOneof("need") in ("model", "replay"):
            self._donate(link, request)
        first = sync.delta if sync.HasField("delta") else 0
        for parcel in self._published:
            if parcel.header.delta.round >= first:
                self._send(parcel, link)

    def _donate(self, link: Channel, request: Parcel) -> None:
        """No round completes without the asker, so our model is still the offered one."""
        seat = self.seat
        if self._offer.joining or seat.round != self._offer.round:
            return
        replay = request.header.sync.HasField("replay")
        parcel = encode_replay(self._last_round) if replay and self._last_round else None
        if not parcel or not self.sizes.allow(parcel.header):
            shares = seat.optimizer and self.recipe.own_optimizer
            state = seat.optimizer.shared_state() if seat.optimizer and shares else NOTHING
            parcel = seat.model_parcel(seat.round, seat.model.x, seat.model.buffers, request, state)
        self._send(parcel, link)

    def _send_sync(self, link: Channel, *, ask: bool = False) -> None:
        sync = pb.Sync(offer=self._offer, ask=ask)
        if link is self._donor and not self._gift:
            self._send(
                self.seat.asking(sync, sync.replay if self._may_replay() else sync.model), link
            )
            return
        if self._agreed:
            sync.delta = self._next_delta(link)
        self._send(Parcel.of(pb.Header(sync=sync)), link)

    def _agreed_round(self) -> int:
        """The last round that is complete, once our model has caught up with the era's start."""
        assert self._agreed
        meeting = self.stage in (Stage.JOINING, Stage.MEETING)
        return self._agreed.round if meeting else self.seat.round

    def _next_delta(self, link: Channel) -> int:
        return self._agreed_round() + len(link.deltas) + 1

    def _broadcast(self, parcel: Parcel) -> None:
        if self.links:
            self.seat.outbox.put(parcel, [self.era])


def _digest(model: Model, marks: bytes) -> bytes:
    return hashlib.sha256(digest([model.x, model.buffers]) + marks).digest()
