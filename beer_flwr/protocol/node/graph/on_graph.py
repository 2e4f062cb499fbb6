"""A member of a graph: it opens links one by one, trains with those that count, and closes.

    JOINING --model--> TRAINING --last round--> CLOSING --final model--> DONE
                        |    ^                     ^                      |
                        v    |                     +------ new era -------+
                        MIXING  (in long rounds)

Nothing is acknowledged and nothing is sent on a timer. A parcel can be lost only along with a
stream or a route, and then a Sync says what its sender needs next.
"""

import logging
import math
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from beer_flwr.core.compressors.packing import unpack
from beer_flwr.core.layout import Model
from beer_flwr.core.step.closing import Closing, Mean
from beer_flwr.core.step.guard import Standing, size_of
from beer_flwr.core.step.links import Learner, Links
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.state import Delta, PublicCopy
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.protocol.node.exchange import Exchange, Gradient, LocalState, Round, Stage
from beer_flwr.protocol.node.graph.link import Link, LinkState
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, decode_vector, digest, encode_vector
from beer_flwr.wire.frozen import decode_frozen, encode_frozen
from beer_flwr.wire.parcels import (
    CHECKSUM_ROUNDS,
    Parcel,
    decode_mean,
    decode_size,
    encode_delta,
    encode_mean,
    encode_size,
    encode_snapshot,
)

log = logging.getLogger(__name__)

_PARENT, _CHILD = pb.Neighbour.KIN_PARENT, pb.Neighbour.KIN_CHILD


class OnGraph(Exchange):
    """One admission to a graph, which begins with the node's present view."""

    stage = Stage.JOINING
    links: Mapping[int, Link] = {}

    def __init__(self, local: LocalState, recipe: Recipe) -> None:
        super().__init__(local, recipe)
        self.learner: Learner | None = None
        self._donor: Link | None = None
        self._published: deque[Parcel] = deque(maxlen=2)  # Neighbours are at most a round apart.
        self._probe: Parcel | None = None
        self._means: dict[int, Parcel] = {}  # It has sent these in closing this era, by kin.
        if local.view.seed:
            local.round -= bool(local.view.reopens and local.round)  # Closing was no training.
            log.info("%s seeds the fleet with its model of round %d", local.name, local.round)
            self._start(min(local.round, recipe.rounds))

    @property
    def has_round(self) -> bool:
        return bool(self.learner)

    def follow(self, old: pb.View, recipe: Recipe) -> None:
        # The recipe differs only in rounds that no member has begun.
        view, self.recipe = self.local.view, recipe
        if self.learner:
            self.learner.recipe = self.learner.guard.recipe = recipe
        if view.ended:  # The node's results name the links that it ended with.
            return
        entries = sorted(view.neighbours, key=lambda entry: entry.name)
        self.links = {entry.link: self.links.get(entry.link) or Link(entry) for entry in entries}
        for entry in entries:
            self.links[entry.link].kin = entry.kin
        if view.era != old.era:
            self._means = {}
            if self.stage is Stage.DONE and self.recipe.closes:
                self.stage = Stage.CLOSING
        self._make_offers()

    def greet(self, links: Iterable[int], *, repair: bool) -> None:
        for link in sorted(links):
            self._send_sync(self.links[link], ask=True)
        self._choose_donor()

    def complained(self) -> None:
        self._choose_donor()

    def receive(self, link: int, parcel: Parcel) -> None:
        end = self.links[link]
        match parcel.header.WhichOneof("kind"):
            case "sync":
                self._receive_sync(end, parcel)
            case "model" if end is self._donor:
                self._receive_model(end, parcel)
            case "snapshot" if self.learner:
                end.accept_snapshot(parcel, self.learner)
            case "delta" if self.learner:
                end.accept_delta(parcel, self.learner.public.round)
            case "probe":
                end.probe = decode_size(parcel.header.probe.size)
            case "mean":
                end.accept_mean(parcel)

    # Stepping

    def waits_for(self) -> list[Channel]:
        if not self.learner:
            return [link for link in self.links.values() if self._donor in (None, link)]
        round_, era = self.learner.public.round + 1, self.local.view.era
        probing = self._probe and round_ == self.learner.first_round
        due = (_PARENT if _PARENT in self._means else _CHILD) if self.stage is Stage.CLOSING else -1
        return [
            link
            for link in self.links.values()
            if not link.allows(round_)
            or (probing and link.counts_in(round_) and not link.knows_size)
            or (link.kin == due and not (link.mean and link.mean.header.mean.era == era))
        ]

    def next_round(self) -> Round:
        assert self.learner
        model = replace(self.local.model, buffers=self.local.model.buffers.copy())
        return Round(self.learner.public.round + 1, model, self.recipe)

    def submit(self, gradient: Gradient) -> None:
        """Takes a gradient, and tells the neighbours' guards the size of the first one."""
        super().submit(gradient)
        if self.recipe.guard and self.learner and self.local.round < self.learner.first_round:
            probe = pb.Probe(size=encode_size(size_of(gradient.values)))
            self._probe = Parcel.of(pb.Header(probe=probe))
            self._send(self._probe, *self.links.values())

    def can_step(self, *, held: bool) -> bool:
        # With no links and no stream, nothing would tell it that it is evicted.
        cut_off = not self.links and self.local.outbox.routes is None
        return not (
            held or cut_off or self.stage in (Stage.JOINING, Stage.DONE) or self.waits_for()
        )

    def deadline(self) -> float:
        takes_steps = self.recipe.local_steps > 1
        return self.local.pace.deadline(takes_steps=takes_steps) if self.computing else math.inf

    def cover(self, now: float, *, held: bool) -> None:
        if not (late := self.computing) or now < self.deadline():
            return
        while self.can_step(held=held) and (self.stage is not Stage.TRAINING or self._is_awaited()):
            if self.local.model.x is late.model.x:  # The task still reads that one.
                self.local.model.x = late.model.x.copy()
            self.step()

    def _is_awaited(self) -> bool:
        """Whether a neighbour has gone ahead, and so waits for this node's next delta."""
        is_first = self.learner and self.local.round < self.learner.first_round
        return any(
            (link.next_delta or 0) > self.local.round + 1 or (is_first and link.probe is not None)
            for link in self.links.values()
        )

    def step(self) -> bool:
        learner = self.learner
        assert learner
        counting = [n for n in self.links.values() if n.counts_in(learner.public.round + 1)]
        for link in counting:
            link.catch_up(learner)
        if any(link.complaint for link in counting):
            return False
        neighbours = [link.neighbour for link in counting if link.neighbour]
        if self.stage is Stage.CLOSING:
            learner.end(neighbours)
            return self._close(learner)
        links = Links.of(learner.public, neighbours)
        if self.stage is Stage.MIXING:
            learner.mix(links)
        else:
            self._publish(learner, self._train(learner, links), counting)
            if self.recipe.mix_after:
                self.stage = Stage.MIXING
                return False
        self._go_on(learner)
        return True

    def _train(self, learner: Learner, links: Links) -> Delta:
        """Takes a round with the gradient, or else without it, since it is late."""
        self.local.health.rounds += 1
        gradient, self.gradient = self.gradient, None
        begun = gradient.round if gradient else self.computing
        missed = self.local.round + 1 - begun.number if begun else 0
        if gradient is None:
            # A user's optimizer is busy, and a whole local training must not be applied twice.
            only_mix = self.recipe.long_rounds or self.local.optimizer
            return learner.cover(links, (lambda *_: None) if only_mix else self._descend, missed)
        learner.model.buffers[...] = gradient.round.model.buffers
        delta = learner.train(links, gradient.values, gradient.weight, self._descend, missed)
        self.local.note(learner.guard.standings.get(0, Standing.NORMAL))
        return delta

    def _publish(self, learner: Learner, delta: Delta, to: list[Link]) -> None:
        self.local.round = delta.round
        checksum = None if delta.round % CHECKSUM_ROUNDS else learner.public.checksum()
        pack_as = None if any(link.plain for link in to) else learner.compressors
        self._published.append(encode_delta(delta, checksum, pack_as=pack_as))
        self._send(self._published[-1], *to)
        self._take_snapshots(self.links.values())

    def _go_on(self, learner: Learner) -> None:
        """Enters the stage that follows a completed round."""
        self.stage = Stage.TRAINING
        if learner.public.round == self.recipe.rounds:
            self.stage = Stage.CLOSING if self.recipe.closes else Stage.DONE

    # Closing

    def _close(self, learner: Learner) -> bool:
        """Sends the mean up the tree once the children's have come, and down after the parent's."""
        closing, local, own = Closing(self.local.layout), self.local, learner.public
        parents, children = self._kin(_PARENT), self._kin(_CHILD)
        going_up = _PARENT not in self._means
        senders, heard = children if going_up else parents, []
        for link in senders:
            assert link.mean and link.neighbour
            with link.blaming():
                heard.append((decode_mean(link.mean), link.neighbour.public.h))
        if len(heard) < len(senders):
            return False
        try:
            if going_up:
                heard = [(closing.gather(local.model, float(own.weight), own.h, heard), own.h)]
            if going_up and parents:
                self._send_mean(heard[0][0], _PARENT)
                return False
            final, drift = closing.adopt(local.model, *heard[0], own.h if children else None)
        except PayloadError as error:
            senders[error.index].accuse(error)
            return False
        self._send_mean(final, _CHILD)
        first = local.round < self.recipe.last_round
        local.round, local.drift = self.recipe.last_round, max(drift, local.drift or 0)
        self.stage = Stage.DONE
        return first

    def _kin(self, kin: int) -> list[Link]:
        return [link for link in self.links.values() if link.kin == kin]

    def _send_mean(self, mean: Mean, kin: int) -> None:
        if any(link.plain for link in self._kin(kin)):
            mean = replace(mean, payload=unpack(mean.payload, Closing(self.local.layout).size))
        self._means[kin] = encode_mean(mean, self.local.view.era)
        self._send(self._means[kin], *self._kin(kin))

    # Joining

    def _start(self, round_: int) -> None:
        local, recipe = self.local, self.recipe
        # A node that comes after the last round has added nothing to the mean.
        weight = 0 if round_ == recipe.rounds else recipe.weight(local.name, local.examples or 0)
        self.learner = Learner(
            recipe,
            local.layout,
            local.model,
            seeds=self._seed,
            round_=round_,
            weight=float(np.float32(weight)),
        )
        local.round, self._donor = round_, None
        self._go_on(self.learner)

    def _choose_donor(self, told: Link | None = None) -> None:
        """Asks one neighbour that has made an offer for its model, if the node has none."""
        usable = [link for link in self.links.values() if link.peer_offer and not link.complaint]
        if not self.learner and self._donor not in usable:
            self._donor = usable[0] if usable else None
            if self._donor and self._donor is not told:
                self._send_sync(self._donor)

    def _send_model(self, own: PublicCopy, link: Link, request: Parcel) -> None:
        """Sends a joiner the model, less what its request says that it holds already."""
        local, is_held = self.local, request.header.sync.model.trained == digest([own.h])
        parcel = Parcel.of(
            pb.Header(model=pb.Model(round=own.round)),
            NOTHING if is_held else encode_vector(own.h.copy()),
            encode_vector(own.buffers.copy()),
            encode_frozen(local.layout, local.model.frozen, local.marks, request.parts[0]),
        )
        self._send(parcel, link)

    def _receive_model(self, link: Link, parcel: Parcel) -> None:
        assert link.peer_offer
        round_, own = parcel.header.model.round, self.local.model
        x, buffers = (decode_vector(part.copy()) for part in parcel.parts[:2])
        model = Model(x if x.size else own.x, buffers, own.frozen)
        if parcel.parts[2].size:
            theirs: Any = decode_frozen(self.local.layout, parcel.parts[2])
            model.frozen = ChainMap(theirs, cast(Any, own.frozen))  # It copies none of our own.
        if (round_, digest([model.x])) != (link.peer_offer.round, link.peer_offer.digest):
            raise PayloadError("a model that is not the one it offered")
        log.info("%s joins at round %d with the model of %s", self.local.name, round_, link.peer)
        self.local.adopt(round_, model)
        self._start(round_)
        self._make_offers()
        for each in self.links.values():
            self._send_sync(each)

    # Opening and repairing links

    def _make_offers(self) -> None:
        new = [link for link in self.links.values() if link.state is LinkState.JOINING]
        if self.learner and new:
            own = self.learner.public
            offer = pb.Offer(round=own.round, digest=digest([own.h]))
            for link in new:
                link.offer(offer)
            self._take_snapshots(new)

    def _take_snapshots(self, links: Iterable[Link]) -> None:
        """Copies the public state, once for each of `links` that starts at this round."""
        own = self.learner.public if self.learner else None
        due = [link for link in links if own and link.start == own.round]
        if not own or not due:
            return
        # Only what travels is copied. After the last round, nobody has a use for the tracker.
        h = own.h[:0] if all(link.same_h for link in due) else own.h
        g = own.g if own.round < self.recipe.rounds and own.g.any() else own.g[:0]
        copy = replace(own, h=h, g=g).snapshot()
        for link in due:
            link.snapshot = encode_snapshot(copy, with_h=not link.same_h)
            if link.snapshot_wanted:
                self._send(link.snapshot, link)

    def _receive_sync(self, link: Link, parcel: Parcel) -> None:
        sync = parcel.header.sync
        if first_offer := link.accept_offer(sync, self.recipe.rounds):
            self._take_snapshots([link])
            self._choose_donor(told=link)
        if sync.ask or (first_offer and (self.learner or link is self._donor)):
            self._send_sync(link)
        if self._probe and self.learner and self.local.round <= self.learner.first_round:
            self._send(self._probe, link)
        match sync.WhichOneof("need"):
            # An unanswered offer holds this node at its round, so `h` is still the offered one.
            case "model" if self.learner and link.state is LinkState.OFFERED:
                link.charge()
                self._send_model(self.learner.public, link, parcel)
            case "snapshot":
                link.snapshot_wanted = True
                if link.snapshot:
                    link.charge()
                    self._send(link.snapshot, link)
                    self._resend(link, 0)
            case "delta":
                self._resend(link, sync.delta)

    def _send_sync(self, link: Link, *, ask: bool = False) -> None:
        """Tells the peer our offer, and what we need next."""
        sync, parts = pb.Sync(offer=link.own_offer, ask=ask), []
        if link is self._donor:
            sync.model.trained = digest([self.local.model.x])
            parts = [np.frombuffer(self.local.marks, np.uint8)]
        elif link.next_delta:
            sync.delta = link.next_delta
        elif link.state is LinkState.STARTED:
            sync.snapshot = True
        self._send(Parcel.of(pb.Header(sync=sync), *parts), link)

    def _resend(self, link: Link, first: int) -> None:
        """Sends again the deltas from round `first` on, and any mean."""
        for parcel in self._published:
            round_ = parcel.header.delta.round
            if round_ >= first and link.counts_in(round_):
                link.charge()
                self._send(parcel, link)
        if link.kin in self._means:
            link.charge(0.1)  # No Sync says whether it has arrived.
            self._send(self._means[link.kin], link)

    def _send(self, parcel: Parcel, *links: Link) -> None:
        self.local.outbox.put(parcel, [link.id for link in links])
