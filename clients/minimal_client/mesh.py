"""A member of the mesh: sections 17 and 18. `state` has the names of the tables there."""

import hashlib
import sys

import numpy as np
from exchange import Channel, Exchange
from google.protobuf.message import DecodeError
from weighing import weigh
from wire import (
    Violation,
    check_numbers,
    checksum,
    digest,
    f32,
    finite,
    floats,
    pb,
    size_of,
    split,
    value_of,
)


def offer_of(t, x, joining=False):  # E1. This client has no buffers and no marks
    return pb.Offer(round=t, digest=hashlib.sha256(digest(x)).digest(), joining=joining)


class Mesh(Exchange):
    def __init__(self, node):
        super().__init__(node)
        self.has_state = False  # that of section 17, which outlasts an incarnation

    @property
    def activity(self):
        return self.state.upper() if self.state in ("trained", "finished") else "WAITING"

    def take_up(self, t, x):
        super().take_up(t, x)
        self.G = self.g = self.e = np.zeros_like(x)
        self.shares, self.memory, self.has_state = None, None, True  # memory: that of `weigh`
        self.own = None  # the delta and the payload of a round that is not complete yet
        self.past = []  # its last rounds, each as an encoded PastRounds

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
        return "replay" if self.has_state and self.node.round < self.agreed.round else "model"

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
            self.give(link, need, self.node.round - sync.offer.round)
        for delta, q in self.published:  # E8
            if delta.round >= sync.delta:
                self.send([link], (q, b"", b""), delta=delta)

    def give(self, link, need, missed):  # E4
        may_be_packed = link.plain and not self.recipe.compressor.startswith("lowrank")
        if need == "replay" and not may_be_packed and 0 < missed <= len(self.past):
            body = b"".join(self.past[-missed:])
            self.send([link], [body], replay=pb.Replay(round=self.node.round))
        else:
            self.send_model(link, self.node.x)

    def on_model(self, link, model, values, *_rest):  # E6
        if link is self.donor:
            x = floats(values) if values else self.node.x
            if offer_of(model.round, x) != self.agreed:
                raise Violation("a model that is not the agreed one")
            self.has_state &= model.round >= max(1, self.node.round)
            self.node.round, self.node.x, self.past = model.round, x, []
            self.fetch()

    def on_replay(self, link, replay, body):  # E5
        if link is not self.donor or self.need() != "replay":
            return
        try:
            rounds = pb.PastRounds.FromString(body).rounds
        except DecodeError:
            rounds = []
        if not self.node.round + len(rounds) == replay.round == self.agreed.round:
            raise Violation("a replay that does not hold the rounds that were missed")
        for past in rounds:
            for each in past.deltas:
                self.check_sizes(each.header)
                check_numbers(each.header.delta)
            whole = all(len(c.data) == sum(c.header.sizes) for c in past.deltas)
            if not whole or {c.header.delta.round for c in past.deltas} != {self.node.round + 1}:
                raise Violation("a replay with other than the deltas of a round")
            deltas = [(c.header.delta, split(c.header, c.data)[0]) for c in past.deltas]
            if not self.advance(deltas, [link] * len(deltas), past.restarted):
                return
        self.fetch()

    def on_delta(self, link, delta, q, *_rest):  # E7
        check_numbers(delta)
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
        if not self.has_state:
            self.take_up(self.node.round, self.node.x)
        if self.own and not self.node.round < self.own[0].round <= self.recipe.rounds:
            self.own = None
        if self.own:
            phi = self.phi(self.node.round + 1)
            self.e = self.e + f32(1 - phi * self.recipe.beta) * self.q + f32(phi) * self.g
        self.G = self.g = np.zeros_like(self.e)
        self.shares, self.memory, self.has_round, self.state = None, None, True, "publishing"
        if self.own:
            self.publish(self.e)
        elif self.node.round == self.recipe.rounds:  # E10
            self.node.save()
            self.state = "finished"

    def train(self):  # `publish` in section 17
        recipe, x, t = self.recipe, self.node.x, self.node.round + 1
        start = x - f32(recipe.ahead * recipe.lr) * self.e if recipe.ahead else x
        new = self.gradient(t, start, (self.G - self.g) / f32(recipe.local_steps))
        new = f32(self.phi(t)) * (new - self.g)
        self.e = self.e + new
        self.publish(f32(1 - recipe.kappa) * new + f32(recipe.kappa) * self.e)

    def publish(self, z):
        t, q = self.node.round + 1, self.codec.encode(finite(z))
        self.q = self.decode(q)
        self.e, self.g = self.e - self.q, self.g + f32(self.recipe.beta) * self.q
        delta = pb.Delta(round=t, checksum=checksum(self.G), weight=self.weight)  # A19
        if self.recipe.guard:  # G1, G5
            delta.size, delta.length = self.size, size_of(self.q)
        self.own, self.state = (delta, q), "completing"
        self.published = [*self.published[-1:], self.own]
        self.node.send([self.era] if self.links else [], (q, b"", b""), delta=delta)

    def decode(self, q):
        return self.codec.apply(q, np.zeros_like(self.e))

    def check(self, link):
        head, q = link.deltas[0]
        if head.HasField("checksum") and head.checksum != checksum(self.G):  # A19
            self.complain(link, "the checksum of G differs", violation=False)
        audited = self.recipe.guard and q  # G6. To audit every delta is simplest
        if audited and value_of(size_of(self.decode(q))) > 1.15 * value_of(head.length):
            raise Violation("a delta that is longer than it says")

    def hear(self):  # `complete` in section 17
        senders = {link.name: link for link in self.links.values()}
        for link in senders.values():
            with self.blaming(link):
                self.check(link)
        links = [senders.get(name) for name in sorted([*senders, self.node.name])]
        deltas = [link.deltas[0] if link else self.own for link in links]
        kept = self.ready() and self.advance(deltas, links, self.node.round == self.agreed.round)
        if not kept:
            return
        if (part := kept[links.index(None)]) < 1:
            self.g = self.g + f32(self.recipe.beta * (part - 1)) * self.q
            self.e = f32(part) * self.e
        if self.shares is None:
            self.g = np.zeros_like(self.g)
        for link in senders.values():
            link.deltas.pop(0)
        self.own = None
        self.state = "publishing" if self.node.round < self.recipe.rounds else "trained"

    def advance(self, deltas, senders, restarted):
        """The part of each delta that is kept. None if one is invalid, and the model stays (E9)."""
        node, recipe, t = self.node, self.recipe, self.node.round + 1
        Q = zeros = np.zeros_like(self.G)
        if restarted:
            self.G, self.shares, self.memory = zeros, None, None
        shares, kept, memory = weigh(recipe, self.phi(t), [d for d, _ in deltas], self.memory)
        for (_, q), share, part, link in zip(deltas, shares, kept, senders, strict=True):
            try:
                Q = self.codec.apply(q, Q, share * part) if q else Q  # A21
            except Violation as error:
                if link is None:
                    raise
                self.complain(link, f"it sent {error}")
                return None
        v = f32(self.phi(t) if any(shares) else 0) * self.G + Q
        lr = recipe.lr * self.factor(t) if recipe.own_optimizer else recipe.lr
        node.x, node.round, self.memory = node.x - f32(lr) * v, t, memory
        if self.shares in (None, shares):
            self.G, self.shares = self.G + f32(recipe.beta) * Q, shares
        else:
            self.G, self.shares = zeros, None
        if not np.isfinite(node.x).all():
            sys.exit("its model is no longer finite")  # A11
        self.remember(deltas, restarted)
        return kept

    def remember(self, deltas, restarted):  # E4
        wholes = [
            pb.Whole(header=pb.Header(sizes=[len(q), 0, 0], delta=d), data=q) for d, q in deltas
        ]
        past = pb.PastRounds(rounds=[pb.PastRound(deltas=wholes, restarted=restarted)])
        self.past.append(past.SerializeToString())
        while sum(map(len, self.past)) > max(4 * self.node.x.size, 4096):
            self.past.pop(0)
