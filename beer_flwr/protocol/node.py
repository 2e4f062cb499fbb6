"""A node in one run: its round, its links, and what it says to its neighbours and its relay."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from beer_flwr.core.layout import Layout, Model, Role, Vector
from beer_flwr.core.links import Neighbours, checksum
from beer_flwr.core.random import node_seed
from beer_flwr.core.recipe import Recipe
from beer_flwr.core.step import Delta, Descend, Learner
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.link import Link
from beer_flwr.protocol.outbox import Outbox
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING, decode_recipe, decode_vector, digest, encode_vector
from beer_flwr.wire.parcels import Parcel, Sizes, encode_delta

log = logging.getLogger(__name__)

CHECKSUM_ROUNDS = 16


class Node:
    """Feed it what the relay sends, step it when it is `ready`, and send its `next_frame`.

    It has a round while it has a `learner`. Without one it still holds its last model.
    """

    def __init__(
        self,
        name: str,
        index: int,
        layout: Layout,
        model: Model,
        *,
        checkpoint: int = 0,
        examples: int = 0,
        momentum: float | None = None,
    ) -> None:
        self.name = name
        self.model = model
        self.view = pb.View()
        self.recipe: Recipe | None = None
        self.learner: Learner | None = None
        self.links: dict[int, Link] = {}  # in the order of the neighbours' names
        self.outbox = Outbox()
        self.bytes_received = 0
        # The driver keeps these four up to date.
        self.checkpoint = checkpoint
        self.computing = False
        self.finished = False
        self.loss: float | None = None

        self._index = index
        self._layout = layout
        self._examples = examples
        self._momentum = momentum
        self._held_round = checkpoint
        self._sizes: Sizes | None = None
        self._published: deque[Parcel] = deque(maxlen=2)  # neighbours are at most a round apart
        self._donor: Link | None = None
        self._frozen_digest: bytes | None = None
        self._past_epochs: dict[int, int] = {}  # the last version seen of each
        self._relayed: set[int] | None = None  # the links that our relay knows; None if offline

    @property
    def round(self) -> int:
        """The round of `model`."""
        return self.learner.round if self.learner else self._held_round

    @property
    def weight(self) -> float:
        """What this node's gradient is multiplied by."""
        weighted = self.recipe and self.recipe.weigh_examples and self.view.mean_examples
        return self._examples / self.view.mean_examples if weighted else 1.0

    # From and to the relay

    def receive_view(self, view: pb.View) -> None:
        if not self._is_stale(view):
            self._follow(view)
        known = set() if view.epoch != self.view.epoch else {n.link for n in view.neighbours}
        newly_known = known - (self._relayed or set())
        self._relayed = known
        self.resync(newly_known)
        self._choose_donor()

    def resync(self, links: Iterable[int]) -> None:
        """Parcels may have been lost on these links: say where we stand, and ask the same."""
        for link in map(self.links.get, sorted(links)):
            if link:
                self._send_sync(link, ask=True)

    def receive_chunk(self, chunk: pb.Chunk, frame_bytes: int) -> None:
        self.bytes_received += frame_bytes
        link = self.links.get(chunk.links[0]) if chunk.links else None
        if link is None or link.complaint or self._sizes is None:
            return
        with self._blaming(link):
            parcel = link.assemble(chunk, self._sizes)
            if parcel is None:
                return
            match parcel.header.WhichOneof("kind"):
                case "sync":
                    self._receive_sync(link, parcel.header.sync)
                case "model" if link is self._donor:
                    self._receive_model(link, parcel)
                case "snapshot" if self.learner:
                    link.accept_snapshot(parcel, self.learner)
                case "delta":
                    link.accept_delta(parcel, self.round)

    def disconnected(self) -> None:
        self._relayed = None
        self.outbox.clear()

    def next_frame(self) -> bytes | None:
        return self.outbox.next_frame(self.links)

    def report(self) -> pb.Report:
        activity = pb.Report.ACTIVITY_WAITING if self.learner else pb.Report.ACTIVITY_JOINING
        if self.computing:
            activity = pb.Report.ACTIVITY_COMPUTING
        elif self.finished:
            activity = pb.Report.ACTIVITY_FINISHED
        blocked = not (self.computing or self.finished)
        links = self.links.values()
        return pb.Report(
            run=self.view.run,
            incarnation=self.view.incarnation,
            activity=activity,
            has_round=self.learner is not None,
            round=self.round,
            checkpoint=self.checkpoint,
            waiting_for=[link.peer for link in links if blocked and self._waits_on(link)],
            complaints=[link.complaint for link in links if link.complaint],
            loss=self.loss,
            examples=self._examples,
            bytes_sent=self.outbox.bytes_sent,
            bytes_received=self.bytes_received,
        )

    def news(self) -> object:
        """When this changes, the coordinator should get a report at once."""
        return (
            self.view.incarnation,
            self.learner is not None,
            self.computing and not self.learner,
            self.finished,
            self.checkpoint,
            [link.id for link in self.links.values() if link.complaint],
        )

    # Stepping

    def ready(self) -> bool:
        """Whether the next round can be taken now."""
        if not self.learner or self.view.paused or self.round >= self.learner.recipe.last_round:
            return False
        if not self.links:
            return self._relayed is not None  # else nothing would tell it that it is evicted
        return all(link.allows(self.round + 1) for link in self.links.values())

    def train(self, gradient: Vector, descend: Descend) -> bool:
        """Takes a training round. False, with nothing used up, if a neighbour's delta was bad."""
        return self._step(lambda learner, links: learner.train(links, gradient, descend))

    def gossip(self) -> bool:
        return self._step(Learner.gossip)

    def _step(self, take: Callable[[Learner, Neighbours], Delta]) -> bool:
        learner = self.learner
        assert learner and self.ready()
        counting = [link for link in self.links.values() if link.counts_in(self.round + 1)]
        for link in counting:
            with self._blaming(link):
                link.catch_up(learner)
        if not self.ready():
            return False
        try:
            delta = take(learner, Neighbours(link.neighbour for link in counting if link.neighbour))
        except BaseException:
            self._drop_round()  # half a step must never reach a neighbour
            raise
        if delta.round < learner.recipe.last_round:  # nobody has a use for the last one
            due = delta.round % CHECKSUM_ROUNDS == 0
            crc = checksum(learner.h, learner.g) if due else None
            parcel = encode_delta(delta, crc, pack_as=learner.compressors[delta.round])
            self._published.append(parcel)
            self._send(parcel, *counting)
            self._take_snapshots(self.links.values())
        return True

    # Membership

    def _is_stale(self, view: pb.View) -> bool:
        if view.epoch == self.view.epoch:
            return view.version < self.view.version
        # A lagging relay may have lured us out of the live epoch. If that admits us, it is alive.
        news = view.version if view.ended else view.incarnation
        return news <= self._past_epochs.get(view.epoch, -1)

    def _follow(self, view: pb.View) -> None:
        if view.epoch != self.view.epoch:
            self._past_epochs[self.view.epoch] = self.view.version
        reborn = (view.epoch, view.incarnation) != (self.view.epoch, self.view.incarnation)
        if reborn:
            self._drop_round()
            self.recipe = None
        if view.HasField("recipe") and (view.incarnation or view.ended) and not self.recipe:
            self.recipe = decode_recipe(view.recipe)
            self._sizes = Sizes(self._layout, self.recipe)
        self.view = view
        self.links = {
            entry.link: self.links.get(entry.link) or Link(entry)
            for entry in sorted(view.neighbours, key=lambda entry: entry.name)
        }
        if reborn and view.seed:
            log.info("%s seeds the fleet with its model of round %d", self.name, self.round)
            self._take_round(self.round)
        self._make_offers()

    def _take_round(self, round_: int) -> None:
        assert self.recipe
        self.learner = Learner(
            self.recipe,
            self._layout,
            self.model,
            momentum=self.recipe.node_momentum(self._momentum),
            seeds=node_seed(self.recipe.seed, self._index),
            round_=round_,
        )
        self._donor = None

    def _drop_round(self) -> None:
        self._held_round = self.round
        self.learner = self._donor = None
        self.finished = False
        self.links = {}
        self._published.clear()

    # Joining

    def _choose_donor(self, told: Link | None = None) -> None:
        """Without a round, ask one neighbour that has offered for its model."""
        usable = [link for link in self.links.values() if link.peer_offer and not link.complaint]
        if not self.learner and self._donor not in usable:
            self._donor = usable[0] if usable else None
            if self._donor and self._donor is not told:
                self._send_sync(self._donor)

    def _holdings(self) -> pb.Holdings:
        return pb.Holdings(trained=digest([self.model.x]), frozen=self._digest_of_frozen())

    def _digest_of_frozen(self) -> bytes:
        if self._frozen_digest is None:
            tensors = self._layout.select(Role.FROZEN)
            self._frozen_digest = digest(self.model.frozen[tensor.name] for tensor in tensors)
        return self._frozen_digest

    def _send_model(self, link: Link, held: pb.Holdings) -> None:
        if not self.learner or not link.offer or link.peer_offer:
            return
        # An unanswered offer holds this node at its round, so `h` is still the offered one.
        h = NOTHING if held.trained == link.offer.digest else encode_vector(self.learner.h.copy())
        frozen = NOTHING
        if held.frozen != self._digest_of_frozen():
            frozen = encode_vector(self._layout.flatten(self.model.frozen, Role.FROZEN))
        header = pb.Header(model=pb.Model(round=self.round))
        self._send(Parcel.of(header, h, encode_vector(self.learner.public_buffers), frozen), link)

    def _receive_model(self, link: Link, parcel: Parcel) -> None:
        assert link.peer_offer
        round_ = parcel.header.model.round
        x, buffers, frozen = map(decode_vector, parcel.parts)
        x = x if x.size else self.model.x
        if (round_, digest([x])) != (link.peer_offer.round, link.peer_offer.digest):
            raise PayloadError("a model that is not the one it offered")
        self.model = Model(x, buffers, self.model.frozen)
        if frozen.size:
            self.model.frozen = self._layout.views(frozen, Role.FROZEN)
            self._frozen_digest = None
        log.info("%s joins at round %d with the model of %s", self.name, round_, link.peer)
        self._take_round(round_)
        self._make_offers()
        for each in self.links.values():
            self._send_sync(each)

    # Opening and repairing links

    def _make_offers(self) -> None:
        new = [link for link in self.links.values() if link.offer is None]
        if self.learner and new:
            offer = pb.Offer(round=self.round, digest=digest([self.learner.h]))
            for link in new:
                link.offer = offer
            self._take_snapshots(new)

    def _take_snapshots(self, links: Iterable[Link]) -> None:
        """For those of `links` that start at the present round. Called once for each."""
        due = [link for link in links if link.start == self.round]
        if not due or not self.learner or self.round == self.learner.recipe.last_round:
            return
        same = all(link.same_h for link in due)
        h = NOTHING if same else encode_vector(self.learner.h.copy())
        g = encode_vector(self.learner.g.copy()) if self.learner.g.any() else NOTHING
        buffers = encode_vector(self.learner.public_buffers)
        for link in due:
            header = pb.Header(snapshot=pb.Snapshot(round=self.round))
            link.snapshot = Parcel.of(header, NOTHING if link.same_h else h, g, buffers)
            if link.snapshot_wanted:
                self._send(link.snapshot, link)

    def _receive_sync(self, link: Link, sync: pb.Sync) -> None:
        assert self.recipe
        first_offer = sync.HasField("offer") and link.peer_offer is None
        if first_offer:
            link.accept_offer(sync.offer, self.recipe.last_round)
            self._take_snapshots([link])
            self._choose_donor(told=link)
        if sync.ask or (first_offer and (self.learner or link is self._donor)):
            self._send_sync(link)
        match sync.WhichOneof("need"):
            case "model":
                self._send_model(link, sync.model)
            case "snapshot":
                link.snapshot_wanted = True
                if link.snapshot:
                    self._send(link.snapshot, link)
                    self._resend_deltas(link, 0)
            case "delta":
                self._resend_deltas(link, sync.delta)

    def _send_sync(self, link: Link, *, ask: bool = False) -> None:
        sync = pb.Sync(offer=link.offer, ask=ask)
        if link is self._donor:
            sync.model.CopyFrom(self._holdings())
        elif link.next_delta:
            sync.delta = link.next_delta
        elif link.start is not None:
            sync.snapshot = True
        self._send(Parcel.of(pb.Header(sync=sync)), link)

    def _resend_deltas(self, link: Link, first: int) -> None:
        for parcel in self._published:
            round_ = parcel.header.delta.round
            if round_ >= first and link.counts_in(round_):
                self._send(parcel, link)

    def _send(self, parcel: Parcel, *links: Link) -> None:
        """What cannot be sent now is asked for once the relay knows the link."""
        assert self.recipe
        if ids := [link.id for link in links if link.id in (self._relayed or ())]:
            self.outbox.put(parcel, ids, closing=parcel.header.delta.round > self.recipe.rounds)

    def _waits_on(self, link: Link) -> bool:
        if self.learner:
            return not link.allows(self.round + 1)
        return self._donor in (None, link)

    @contextmanager
    def _blaming(self, link: Link) -> Iterator[None]:
        try:
            yield
        except PayloadError as error:
            log.warning("%s reports %s, which sent %s", self.name, link.peer, error)
            link.complaint = pb.Complaint(link=link.id, violation=True, reason=f"sent {error}")
            self._choose_donor()
