"""A member of the mesh. Within an era the members are fixed, and a round takes a delta from each.

    JOINING --+
              +--all offers, and the agreed model--> TRAINING <--> MIXING --last round--> CLOSING
    MEETING --+                                  `--> DONE, if the agreed round is the last
       ^---- any new era

So rounds need no coordinator. Whenever the members change, it starts a new era, and each member
offers its round and the digest of its model to all. Everyone reads the same offers, and so agrees
on the furthest. One that is behind replays the deltas that it has missed, or else takes the model
itself. After the last round the coordinator starts one more era, so all end with one model even
if their optimizers round differently.

While its gradient is late, a member passes each round and queues the others' deltas. It takes
those rounds once the gradient is there, since the task and its optimizer are busy until then.
"""

import hashlib
import logging
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from beer_flwr.core.compressors import Compressor
from beer_flwr.core.compressors.packing import unpack
from beer_flwr.core.layout import Model, Role, Vector
from beer_flwr.core.step.clipping import audit
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.guard import CLIPPED_NEWS
from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.state import NOT_FINITE, Delta
from beer_flwr.errors import DivergedError, PayloadError, payload_number
from beer_flwr.protocol.channel import Channel
from beer_flwr.protocol.exchange import Exchange, Gradient, Proposer, Round, Seat, Stage
from beer_flwr.protocol.past_rounds import PastRounds
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, digest
from beer_flwr.wire.parcels import (
    CHECKSUM_ROUNDS,
    Parcel,
    decode_delta,
    decode_replay,
    encode_delta,
)

log = logging.getLogger(__name__)

_QUEUED_MODELS, _LEAST_QUEUE_BYTES = 4, 1 << 20  # what a late member may hold of others' deltas


class OnMesh(Exchange):
    links: dict[int, Channel]

    def __init__(self, seat: Seat, recipe: Recipe) -> None:
        super().__init__(seat, recipe)
        self.links = {}
        self.member: Member | None = None  # the seat's, once it has the fleet's round
        self._past = PastRounds(self.sizes.replay_bytes)
        self._replay_failed = False
        self._proposer = seat.optimizer if isinstance(seat.optimizer, Proposer) else None
        # Of the present era:
        self._offer = pb.Offer()
        self._agreed: pb.Offer | None = None  # once every offer is here
        self._donor: Channel | None = None  # while our model is not the agreed one
        self._gift: Parcel | None = None  # what the donor has sent
        self._published: deque[Parcel] = deque(maxlen=2)  # members are at most a round apart
        self._unmixed: deque[Parcel] = deque()  # our deltas of the rounds that are still to take
        self._queued_bytes = 0
        self.reschedule(recipe)  # the seat's member may be of an earlier admission

    @property
    def owner(self) -> object:
        return self.member

    def seed(self) -> None:
        self._start(min(self.seat.round, self.recipe.rounds))

    def reschedule(self, recipe: Recipe) -> None:
        super().reschedule(recipe)
        if member := self.seat.member:
            member.common.recipe = member.guard.recipe = recipe

    def follow(self, view: pb.View) -> None:
        if view.era == self.era:
            return
        entries = sorted(view.neighbours, key=lambda entry: entry.name)
        self.era, self.links = view.era, {entry.link: Channel(entry) for entry in entries}
        self.stage = Stage.MEETING if self.member else Stage.JOINING
        self._offer = self._own_offer()
        self._agreed = self._donor = self._gift = None
        self._published.clear()
        self._unmixed.clear()
        self._read_offers()

    def greet(self, links: Iterable[int], *, repair: bool) -> None:
        if repair:
            for link in sorted(links):
                self._send_sync(self.links[link], ask=True)
        elif links:
            self._broadcast(Parcel.of(pb.Header(sync=self._sync())))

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
                end.queue_delta(parcel, self._agreed_round() + len(self._unmixed))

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
        member, self._queued_bytes = self.member, 0
        assert member
        return Round(self.seat.round + 1, member.start(), self.recipe, member, member.correction())

    def cover(self, late: Round) -> bool:
        """It passes once half of the members have had their say, so late ones use up no rounds."""
        if not self._agreed or (self._donor and not self._gift) or not self.member:
            return False
        ahead, queues = len(self._unmixed), [link.deltas for link in self.links.values()]
        heads = [queue[ahead].header for queue in queues if len(queue) > ahead]
        on_time = [head for head in heads if head.sizes[0] or _rests(head.delta)]
        size = max((sum(head.sizes) for head in heads), default=0)
        room = max(_QUEUED_MODELS * self.sizes.replay_bytes, _LEAST_QUEUE_BYTES)
        if not size or 2 * len(on_time) <= len(queues) or self._queued_bytes > room:
            return False
        if any(len(queue) < ahead for queue in queues):
            return False
        self._queued_bytes += size * len(queues)
        self._publish(Delta.passing(self._agreed_round() + ahead + 1, self.member.weight))
        return True

    def step(self, gradient: Gradient | None) -> bool:
        if self.stage in (Stage.JOINING, Stage.MEETING):
            return self._meet()
        member = self.member
        assert member
        if self.stage is Stage.MIXING:
            return self._mix(member)
        assert gradient
        buffers, missed = gradient.round.model.buffers, self.seat.round + 1 - gradient.round.number
        self._publish(member.publish(gradient.values, buffers, gradient.weight, missed))
        return False

    def _publish(self, delta: Delta) -> None:
        assert self.member
        due = not delta.is_pass and delta.round % CHECKSUM_ROUNDS == 0
        if not delta.is_pass and any(map(self._must_not_pack, self.links.values())):
            delta = replace(delta, q=unpack(delta.q, self.member.common.codec.size))
        delta = replace(delta, proposal=self._proposal(delta, self.member.common))
        parcel = encode_delta(delta, self.member.common.checksum() if due else None)
        self._published.append(parcel)
        self._unmixed.append(parcel)
        self._broadcast(parcel)
        if self.stage is Stage.TRAINING:
            self.stage = Stage.MIXING

    def _proposal(self, delta: Delta, common: Common) -> Proposal:
        if not self._proposer:
            return Proposal()
        if delta.is_pass:  # it has no gradient at all, and its optimizer may be busy
            return Proposal(idle=(1 << len(self.seat.layout.select(Role.TRAINED))) - 1)
        return self._proposer.propose(self.recipe, delta.round, common.decision.settings)

    def _descend_as_decided(self, x: Vector, v: Vector, factor: float) -> None:
        assert self.seat.member
        common = self.seat.member.common
        if self._proposer and self.recipe.own_optimizer:
            self._proposer.follow(self.recipe, common.round + 1, common.decision)
        self._descend(x, v, factor)

    def _must_not_pack(self, link: Channel) -> bool:
        assert self.member
        return link.plain and isinstance(self.member.common.codec, Compressor)

    def _mix(self, member: Member) -> bool:
        assert self._agreed
        senders = list(self.links.values())
        checksum = cache(member.common.checksum)  # a member may send one in any round
        for link in senders:
            head = link.deltas[0].header.delta
            if head.HasField("checksum") and head.checksum != checksum():
                link.ask_to_reopen(f"the checksum of round {head.round} does not match")
                return False
        if self.recipe.guard and senders and not self._audit(member, senders):
            return False
        parcels = [link.deltas[0] for link in senders]
        place = sum(link.peer < self.seat.name for link in senders)
        parcels.insert(place, self._unmixed[0])
        try:
            kept = self._apply(member, parcels, self.seat.round == self._agreed.round)
        except PayloadError as error:
            if error.index == place:
                raise DivergedError(NOT_FINITE) from None
            senders[error.index - (error.index > place)].accuse(error)
            return False
        self._settle(member, kept.pop(place))
        self._name_clipped(link for link, part in zip(senders, kept, strict=True) if part < 1)
        for queue in (self._unmixed, *(link.deltas for link in senders)):
            queue.popleft()
        self._go_on(at_the_end=Stage.CLOSING)
        return True

    def _audit(self, member: Member, senders: list[Channel]) -> bool:
        """Each member checks another, so that every delta of a round is checked once."""
        place = sum(link.peer < self.seat.name for link in senders)
        link = senders[(place + self.seat.round % len(senders)) % len(senders)]
        with link.blaming():
            audit(member.common.codec, decode_delta(link.deltas[0]), member.common.scratch())
        return not link.complaint

    def _apply(self, member: Member, parcels: list[Parcel], restarted: bool) -> list[float]:
        deltas = []
        for index, parcel in enumerate(parcels):
            with payload_number(index):
                deltas.append(decode_delta(parcel))
        kept = member.common.apply(deltas, self._descend_as_decided)
        self.seat.round = member.common.round
        self._past.add(parcels, restarted=restarted)
        return kept

    def _settle(self, member: Member, kept: float) -> None:
        self.seat.health.rounds += 1
        if member.published:
            self.seat.note(member.standing_after(kept))
        member.settle(kept)

    def _name_clipped(self, links: Iterable[Channel]) -> None:
        names = self.seat.health.clipped_members
        before, names[:] = set(names), [link.peer for link in links]
        for name in sorted(set(names) - before - self.seat.named):
            log.warning("%s %s", name, CLIPPED_NEWS)
            self.seat.named.add(name)

    def _go_on(self, at_the_end: Stage) -> None:
        self.stage = Stage.TRAINING if self.seat.round < self.recipe.rounds else at_the_end
        if self._unmixed:
            self.stage = Stage.MIXING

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
        assert self._agreed
        behind = self.seat.member and self.seat.round < self._agreed.round
        return bool(behind) and not self._replay_failed

    def _meet(self) -> bool:
        """Takes the donor's gift, or else begins the era's rounds."""
        assert self._agreed
        if self._donor and self._gift:
            gift, self._gift = self._gift, None
            with self._donor.blaming():
                if gift.header.HasField("replay"):
                    self._replay(gift, self._donor)
                    return not self._donor
                self._adopt(gift, self._donor)
            return False
        if not self.member:
            log.info("%s joins at round %d", self.seat.name, self._agreed.round)
            self._start(self._agreed.round, anew=self.seat.member is None)
        assert self.member
        self.member.common.restart()
        unsettled = self.member.restart()
        if unsettled and self.seat.round < self.recipe.rounds:  # a stop may have come before it
            self._publish(unsettled)
        self._go_on(at_the_end=Stage.DONE)
        return False

    def _replay(self, parcel: Parcel, donor: Channel) -> None:
        member = self.seat.member
        assert member
        if parcel.header.replay.round != self._agreed_round():
            raise PayloadError("a replay of other rounds than it offered")
        self._replay_failed = True
        for restarted, parcels in decode_replay(parcel, self.seat.round, self.sizes):
            if restarted:
                member.common.restart()
            self._apply(member, parcels, restarted)
        if self._is_agreed(self._own_offer()):
            self._donor, self._replay_failed = None, False
        elif self._unmixed:  # the donor has gone on, since we have passed a round
            donor.ask_to_reopen("its replay gave another model")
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
        anew = round_ < seat.round or not round_  # else a gradient that is late still counts
        seat.adopt(round_, model, marks)
        self._past.clear()
        self._start(round_, anew=anew)
        self._donor, self._replay_failed = None, False

    def _start(self, round_: int, *, anew: bool = True) -> None:
        seat = self.seat
        common = Common(self.recipe, seat.layout, seat.model, round_)
        if anew or not seat.member:
            seat.member = Member(common, self._seed)
        seat.member.common = common
        self.member, seat.round, self.stage = seat.member, round_, Stage.MEETING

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
                link.charge(0.1)
                self._send(parcel, link)

    def _donate(self, link: Channel, request: Parcel) -> None:
        """No round completes without the asker, so our model is still the offered one."""
        seat = self.seat
        if self._offer.joining or seat.round != self._offer.round:
            return
        link.charge()
        sync, parcel = request.header.sync, None
        if sync.HasField("replay") and not self._must_not_pack(link):
            parcel = self._past.replay(sync.offer.round, seat.round)
        if not parcel:
            shares = seat.optimizer and self.recipe.own_optimizer
            state = seat.optimizer.shared_state() if seat.optimizer and shares else NOTHING
            parcel = seat.model_parcel(seat.round, seat.model.x, seat.model.buffers, request, state)
        self._send(parcel, link)

    def _sync(self, *, ask: bool = False) -> pb.Sync:
        return pb.Sync(offer=self._offer, ask=ask)

    def _send_sync(self, link: Channel, *, ask: bool = False) -> None:
        sync = self._sync(ask=ask)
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


def _rests(delta: pb.Delta) -> bool:
    return delta.HasField("weight") and not delta.weight


def _digest(model: Model, marks: bytes) -> bytes:
    return hashlib.sha256(digest([model.x, model.buffers]) + marks).digest()
