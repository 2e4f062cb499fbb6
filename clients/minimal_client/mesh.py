"""A member of the mesh: sections 15 and 16. `state` has the names of the tables there."""

import hashlib
import sys

import numpy as np
from exchange import Channel, Exchange
from google.protobuf.message import DecodeError
from wire import Violation, checksum, digest, f32, finite, floats, pb, split, weight_of


def offer_of(t, x, joining=False):  # E1. This client has no buffers and no marks
    return pb.Offer(round=t, digest=hashlib.sha256(digest(x)).digest(), joining=joining)


class Mesh(Exchange):
    def __init__(self, node):
        super().__init__(node)
        self.own = None  # the delta and the payload of a round that is not complete yet

    @property
    def activity(self):
        return self.state.upper() if self.state in ("trained", "finished") else "WAITING"

    def take_up(self, t, x):
        super().take_up(t, x)
        self.G = self.g = self.e = np.zeros_like(x)
        self.shares, self.own, self.last_deltas = None, None, []

    # Meeting

    def follow(self, view):
        if view.era != self.era:
            entries = sorted(view.neighbours, key=lambda entry: entry.name)
            self.era, self.links = view.era, {entry.link: Channel(entry) for entry in entries}
            self.offer = offer_of(self.node.round, self.node.x, joining=not self.has_round)
            self.state, self.agreed, self.donor, self.published = "meeting", None, None, []
            self.read_offers()

    def greet(self, ids, repair):  # E1, E8
        if repair:
            for each in ids:
                self.sync(self.links[each], ask=True)
        elif ids:
            self.node.send([self.era], sync=pb.Sync(offer=self.offer))

    def read_offers(self):  # E2
        offers = {link.name: link.their_offer for link in self.links.values()}
        if any(offer is None for offer in offers.values()):
            return
        offers[self.node.name] = self.offer
        votes = [offer for _, offer in sorted(offers.items()) if not offer.joining]
        if votes:
            self.agreed = max(votes, key=lambda vote: (vote.round, votes.count(vote)))
            for link in self.links.values():  # E7
                link.deltas = [d for d in link.deltas if d[0].round == self.agreed.round + 1]
            self.fetch()

    def fetch(self):  # E3
        if offer_of(self.node.round, self.node.x) == self.agreed:
            self.state, self.donor = "beginning", None
            return
        donors = [link for link in self.links.values() if link.their_offer == self.agreed]
        self.state, self.donor = "fetching", donors[self.node.index % len(donors)]
        self.sync(self.donor)

    def need(self):
        return "replay" if self.own and self.own[0].round == self.agreed.round else "model"

    def needed(self, link):
        return (self.agreed.round if self.donor else self.node.round) + len(link.deltas) + 1

    def sync(self, link, ask=False):
        if link is self.donor:
            self.send_request(link, self.need(), offer=self.offer, ask=ask)
        else:
            delta = self.needed(link) if self.agreed else None
            self.send([link], sync=pb.Sync(offer=self.offer, ask=ask, delta=delta))

    # Receiving

    def on_sync(self, link, sync, *_marks):
        if self.take_offer(link, sync):
            self.read_offers()
        if sync.ask:
            self.sync(link)
        need = sync.WhichOneof("need")
        may_give = not self.offer.joining and self.node.round == self.offer.round
        if need in ("model", "replay") and may_give:
            self.give(link, need)
        for delta, q in self.published:  # E8
            if delta.round >= sync.delta:
                self.send([link], (q, b"", b""), delta=delta)

    def give(self, link, need):  # E4
        deltas = pb.Deltas()
        for delta, q in self.last_deltas:
            deltas.deltas.add(header=pb.Header(sizes=[len(q), 0, 0], delta=delta), data=q)
        if need == "replay" and 0 < deltas.ByteSize() <= 4 * self.node.x.size:
            self.send([link], [deltas.SerializeToString()], replay=pb.Replay(round=self.node.round))
        else:
            self.send_model(link, self.node.x)

    def on_model(self, link, model, values, *_rest):  # E6
        if link is self.donor:
            x = floats(values) if values else self.node.x
            if offer_of(model.round, x) != self.agreed:
                raise Violation("a model that is not the agreed one")
            self.take_up(model.round, x)
            self.fetch()

    def on_replay(self, link, replay, body):  # E5
        if link is not self.donor or self.need() != "replay":
            return
        try:
            chunks = pb.Deltas.FromString(body).deltas
        except DecodeError:
            chunks = []
        whole = chunks and all(len(c.data) == sum(c.header.sizes) for c in chunks)
        rounds = {replay.round, *(chunk.header.delta.round for chunk in chunks)}
        if not whole or rounds != {self.agreed.round}:
            raise Violation("a replay that does not hold its round")
        for chunk in chunks:
            self.check_sizes(chunk.header)
        deltas = [(chunk.header.delta, split(chunk.header, chunk.data)[0]) for chunk in chunks]
        if self.complete(deltas, [link] * len(deltas)):
            self.fetch()

    def on_delta(self, link, delta, q, *_rest):  # E7
        weight_of(delta)
        if not self.agreed:
            link.deltas = link.deltas or [(delta, q)]
        elif delta.round == self.needed(link):
            if len(link.deltas) > (self.state == "completing"):
                raise Violation("a delta that comes too early")
            link.deltas.append((delta, q))

    # The step

    def ready(self):
        links = self.links.values()
        if any(link.complaint for link in links):  # L15
            return False
        if self.state == "completing":
            return all(link.deltas for link in links)
        return self.state in ("beginning", "publishing")

    def phi(self, t):
        return 1 if self.recipe.own_optimizer else self.factor(t)

    def step(self):
        {"beginning": self.begin, "publishing": self.train, "completing": self.hear}[self.state]()

    def begin(self):  # A18
        if not self.has_round:
            self.take_up(self.node.round, self.node.x)
        if self.own:
            self.e = self.e + f32(self.phi(self.node.round + 1)) * self.g
        self.G = self.g = np.zeros_like(self.e)
        self.shares, self.state = None, "publishing"
        if self.own:
            self.publish(self.e)
        elif self.node.round == self.recipe.rounds:  # E10
            self.node.save()
            self.state = "finished"

    def train(self):  # lines 1 to 5
        recipe, x, t = self.recipe, self.node.x, self.node.round + 1
        start = x - f32(recipe.ahead * recipe.lr) * self.e if recipe.ahead else x
        new = self.gradient(t, start, (self.G - self.g) / f32(recipe.local_steps))
        new = f32(self.phi(t)) * (new - self.g)
        self.e = self.e + new
        self.publish(f32(1 - recipe.kappa) * new + f32(recipe.kappa) * self.e)

    def publish(self, z):
        t, q = self.node.round + 1, self.codec.encode(finite(z))
        delta = pb.Delta(round=t, checksum=checksum(self.G), weight=self.weight)  # A19
        self.own, self.state = (delta, q), "completing"
        self.published = [*self.published[-1:], self.own]
        self.node.send([self.era] if self.links else [], (q, b"", b""), delta=delta)

    def hear(self):
        senders = {link.name: link for link in self.links.values()}
        for link in senders.values():
            head = link.deltas[0][0]
            if head.HasField("checksum") and head.checksum != checksum(self.G):  # A19
                self.complain(link, "the checksum of G differs", violation=False)
                return
        links = [senders.get(name) for name in sorted([*senders, self.node.name])]
        if self.complete([link.deltas[0] if link else self.own for link in links], links):
            for link in senders.values():
                link.deltas.pop(0)
            self.state = "publishing" if self.node.round < self.recipe.rounds else "trained"

    def complete(self, deltas, senders):  # lines 7 to 15
        """False if one of the deltas is invalid. Nothing has then changed (E9)."""
        node, recipe, t, total = self.node, self.recipe, self.node.round + 1, 0
        for delta, _ in deltas:
            total += weight_of(delta)
        shares = [weight_of(delta) / total if total else 0 for delta, _ in deltas]
        Q = zeros = np.zeros_like(self.G)
        for (_, q), share, link in zip(deltas, shares, senders, strict=True):
            try:
                Q = self.codec.apply(q, Q, share)
            except Violation as error:
                if link is None:
                    raise
                self.complain(link, f"sent {error}")
                return False
        v = f32(self.phi(t) if total else 0) * self.G + Q
        lr = recipe.lr * self.factor(t) if recipe.own_optimizer else recipe.lr
        node.x, node.round = node.x - f32(lr) * v, t
        q = self.codec.apply(self.own[1], zeros)
        self.e = self.e - q if self.weight else zeros
        if self.shares in (None, shares):
            self.G, self.g = self.G + f32(recipe.beta) * Q, self.g + f32(recipe.beta) * q
            self.shares = shares
        else:
            self.G, self.g, self.shares = zeros, zeros, None
        self.own, self.last_deltas = None, deltas
        if not np.isfinite(node.x).all():
            sys.exit("its model is no longer finite")  # A11
        return True
