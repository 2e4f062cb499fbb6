"""A member of a graph: Part 2."""

import numpy as np
from closing import Closing
from compressors import Compressor
from exchange import Channel, Exchange
from wire import (
    Violation,
    check_numbers,
    checksum,
    digest,
    f32,
    finite,
    floats,
    pb,
    valid_weight,
    value_of,
    weight_of,
)

PARENT, CHILD = pb.Neighbour.KIN_PARENT, pb.Neighbour.KIN_CHILD


class Link(Channel):
    def __init__(self, entry):
        super().__init__(entry)
        self.weight, self.kin = entry.weight, entry.kin
        self.offer = self.their_offer = self.snapshot = self.mean = None
        self.deltas = []
        self.snapshot_needed = self.told_size = False
        self.round = self.h = self.g = self.n = self.flow = None  # from its snapshot on

    @property
    def start(self):  # L5
        both = self.offer is not None and self.their_offer is not None
        return max(self.offer.round, self.their_offer.round) if both else None

    @property
    def needed(self):
        return None if self.round is None else self.round + len(self.deltas) + 1

    def counts(self, t):
        return self.start is not None and self.start < t


class Graph(Exchange):
    def __init__(self, node):
        super().__init__(node)
        self.closing, tracker = Closing(node.task.layout), self.recipe.tracker_compressor
        self.tracker_codec = Compressor(tracker, node.task.layout) if tracker else self.codec  # A20
        self.era, self.has_round, self.donor = 0, False, None
        self.published = []  # its last two deltas
        self.means = {}  # those that it has sent in this era, by their receivers' kin
        self.activity = "WAITING"
        self.probe = self.first_gradient = self.published_size = None

    def take_up(self, t, x):
        self.node.round, self.node.x, self.has_round, self.donor = t, x, True, None
        self.round, self.first, self.unmixed = t, t + 1, False
        self.h, self.g = x, np.zeros(x.size * self.recipe.tracking, f32)
        self.n = self.weight if t < self.recipe.rounds else 0

    # Views

    def describe(self):
        activity = self.activity if self.has_round else "JOINING"
        return {"activity": f"ACTIVITY_{activity}", "has_round": self.has_round, "era": self.era}

    def follow(self, view):
        self.recipe = view.recipe  # N18
        entries = sorted(view.neighbours, key=lambda entry: entry.name)
        self.links = {n.link: self.links.get(n.link) or Link(n) for n in entries}
        for entry in entries:
            self.links[entry.link].kin = entry.kin
        if view.era != self.era:  # F4
            self.era, self.means, self.activity = view.era, {}, "WAITING"
        self.make_offers()

    def greet(self, ids):  # L3
        for each in ids:
            self.sync(self.links[each], ask=True)
        self.choose_donor()

    def complain(self, link, reason, violation=True):
        super().complain(link, reason, violation)
        self.choose_donor()

    def choose_donor(self):  # J1, J4
        offered = [n for n in self.links.values() if n.their_offer and not n.complaint]
        if not self.has_round and self.donor not in offered:
            self.donor = offered[0] if offered else None
            if self.donor:
                self.sync(self.donor)

    def make_offers(self):  # L1
        for link in self.links.values():
            if self.has_round and link.offer is None:
                link.offer = pb.Offer(round=self.round, digest=digest(self.h))
                self.take_snapshot(link)

    def take_snapshot(self, link):  # L6
        if self.has_round and link.start == self.round:
            head = pb.Snapshot(round=self.round, weight=self.n, size=self.published_size)
            link.snapshot = head, (self.h.tobytes(), self.g.tobytes(), b"")
            self.send_snapshot(link)

    # Sending

    def sync(self, link, ask=False):  # L2
        if link is self.donor:
            holdings = pb.Holdings(trained=digest(self.node.x))  # J1. It has no marks
            self.send([link], [b""], sync=pb.Sync(model=holdings, ask=ask))
            return
        need = {}
        if link.needed:
            need["delta"] = link.needed
        elif link.start is not None:
            need["snapshot"] = True
        self.send([link], sync=pb.Sync(offer=link.offer, ask=ask, **need))

    def send_snapshot(self, link):
        if link.snapshot and link.snapshot_needed:
            head, parts = link.snapshot
            self.send([link], parts, snapshot=head)
            self.resend(link, 0)

    def resend(self, link, first):  # L11
        for delta, parts in self.published:
            if delta.round >= first and link.counts(delta.round):
                self.send([link], parts, delta=delta)
        if link.kin in self.means:
            self.send_mean([link], link.kin)

    def send_mean(self, links, kin):
        payload, total = self.means[kin]
        self.send(links, (payload, b""), mean=pb.Mean(era=self.era, weight=total))

    # Receiving

    def part_sizes(self, header):  # P3
        dense, tracking = 4 * self.node.x.size, self.recipe.tracking
        closing = range(1, len(self.node.task.layout.tensors) + dense + 1)
        q, q_g = range(1, self.codec.size + 1), range(self.tracker_codec.size * tracking + 1)
        return {
            "sync": [(0,)] * header.sync.HasField("model"),
            "model": [(0, dense), (0,), (0,)],
            "delta": [q, q_g, (0,)],
            "probe": [],
            "snapshot": [(0, dense), (0, dense * tracking), (0,)],
            "mean": [closing, (0,)] if self.recipe.closes else None,
        }.get(header.WhichOneof("kind"))

    def take_offer(self, link, sync):
        """Whether it is the first."""
        if not sync.HasField("offer") or link.their_offer is not None:
            return False
        if sync.offer.round > self.recipe.rounds:
            raise Violation("an offer past the last round")
        link.their_offer = sync.offer
        return True

    def on_sync(self, link, sync, *_marks):
        if first := self.take_offer(link, sync):
            self.take_snapshot(link)
            self.choose_donor()
        if sync.ask or (first and self.has_round):  # L4
            self.sync(link)
        if self.probe is not None and self.round <= self.first:  # G3
            self.send([link], probe=self.probe)
        need = sync.WhichOneof("need")
        if need == "model" and link.offer and not link.their_offer:  # J2
            self.send([link], (self.h.tobytes(), b"", b""), model=pb.Model(round=self.node.round))
        elif need == "snapshot":
            link.snapshot_needed = True
            self.send_snapshot(link)
        elif need == "delta":
            self.resend(link, sync.delta)

    def on_model(self, link, model, h, *_rest):  # J3, J5
        if link is self.donor:
            x = floats(h) if h else self.node.x
            if (model.round, digest(x)) != (link.their_offer.round, link.their_offer.digest):
                raise Violation("a model that it did not offer")
            self.take_up(model.round, x)
            self.make_offers()
            for each in self.links.values():
                self.sync(each)

    def on_snapshot(self, link, snapshot, h, g, _buffers):  # L7, L9
        if link.round is None and snapshot.round == link.start:
            ours, theirs = link.offer, link.their_offer
            if not h and (ours.round, ours.digest) != (theirs.round, theirs.digest):
                raise Violation("a snapshot without h")
            link.flow = np.zeros_like(self.g)
            link.h, link.g = floats(h) if h else self.h, floats(g) if g else link.flow
            link.round, link.n = snapshot.round, weight_of(snapshot)
            if snapshot.HasField("size"):
                self.on_probe(link, snapshot)

    def on_probe(self, link, head):  # this client does not limit its gradient, so it keeps no size
        value_of(head.size)
        link.told_size = True

    def on_delta(self, link, delta, q, q_g, _buffers):  # L9
        if delta.round == link.needed:
            if delta.round > self.round + 1:
                raise Violation("a delta from the future")
            check_numbers(delta)
            link.deltas.append((delta, q, q_g))
            link.snapshot, link.told_size = None, True

    def on_mean(self, link, mean, payload, _buffers):  # F4
        if link.mean is None or mean.era > link.mean[0]:
            link.mean = mean.era, valid_weight(mean.weight), payload

    # The step

    def kin(self, kin):
        return [link for link in self.links.values() if link.kin == kin]

    def must_probe(self):  # G3
        return self.recipe.guard and self.probe is None and self.round < self.recipe.rounds

    def ready(self):
        if not self.has_round or self.activity == "FINISHED" or self.node.view.paused:  # N4
            return False
        if self.must_probe():
            return True
        t = self.round + 1
        untold = any(n.counts(t) and not n.told_size for n in self.links.values())
        if untold and self.first_gradient is not None:  # G4
            return False
        if t > self.recipe.rounds and not self.unmixed:
            senders = self.kin(PARENT if PARENT in self.means else CHILD)
            if not all(n.mean and n.mean[0] == self.era for n in senders):
                return False
        return all(  # L5, L8, L15
            n.start is not None and not n.complaint and (not n.counts(t) or (n.needed or 0) >= t)
            for n in self.links.values()
        )

    def hear(self, link):
        delta, q, q_g = link.deltas.pop(0)
        with self.blaming(link):
            link.h, link.g = self.codec.apply(q, link.h), self.tracker_codec.apply(q_g, link.g)
            link.round, link.n = delta.round, weight_of(delta)
            if delta.HasField("checksum") and delta.checksum != checksum(link.h, link.g):  # L13
                self.complain(link, "a checksum differs", violation=False)

    def step(self):
        if self.must_probe():
            self.first_gradient = self.gradient(self.first, self.node.x)
            self.probe = pb.Probe(size=self.size)
            self.send(self.links.values(), probe=self.probe)
            return
        links = [link for link in self.links.values() if link.counts(self.round + 1)]
        for link in links:
            if link.round < self.round:
                self.hear(link)
        if not self.ready():
            return
        if self.unmixed:  # A15
            self.mix(links)
            self.unmixed = False
        elif self.round < self.recipe.rounds:
            self.train(links)
        elif self.recipe.closes:
            self.close()
        else:  # F6
            self.finish()

    def ratio(self, link):
        return link.n / self.n if link.n < self.n else 1

    def sends(self, t):  # A12
        return self.recipe.tracking and (t - 2) % self.recipe.tracker_interval == 0

    def mix(self, links):
        pulls = sum(f32(self.ratio(n) * n.weight) * (n.h - self.h) for n in links)
        self.node.x = self.node.x + f32(self.recipe.gamma) * pulls

    def train(self, links):  # section 2.4
        node, recipe, t, q_g = self.node, self.recipe, self.round + 1, b""
        v = self.gradient(t, node.x) if self.first_gradient is None else self.first_gradient
        self.first_gradient, self.published_size = None, self.size
        for n in links if self.sends(t - 1) else ():
            n.flow = n.flow + f32(recipe.tracker_gamma * n.weight) * (n.g - self.g)
        if recipe.tracking:
            v = v + sum(f32(self.ratio(n)) * n.flow for n in links)
        if self.sends(t) and t > self.first:
            q_g = self.tracker_codec.encode(finite(v - self.g))
        if self.sends(t - 1) and recipe.damping:
            lean = sum(f32(self.ratio(n) * n.weight) * (n.g - self.g) for n in links)
            v = v + f32(recipe.damping * recipe.tracker_gamma) * lean
        node.x = node.x - f32(recipe.lr * self.factor(t)) * v
        if not recipe.mix_after:
            self.mix(links)
        q = self.codec.encode(finite(node.x - self.h))
        self.h, self.g = self.codec.apply(q, self.h), self.tracker_codec.apply(q_g, self.g)
        self.n, self.unmixed = self.weight, recipe.mix_after
        self.round = node.round = t
        crc = None if t % 16 else checksum(self.h, self.g)  # L12
        delta = pb.Delta(round=t, checksum=crc, weight=self.n, size=self.size)
        self.published = [*self.published[-1:], (delta, (q, q_g, b""))]
        self.send(links, (q, q_g, b""), delta=delta)  # L10
        for link in self.links.values():
            self.take_snapshot(link)

    def close(self):  # section 2.6
        going_up, closing = PARENT not in self.means, self.closing
        senders, heard = self.kin(CHILD if going_up else PARENT), []
        for link in senders:
            with self.blaming(link):
                heard.append((*closing.decode(link.mean[2], link.h), link.mean[1]))
        if len(heard) < len(senders):
            return
        if going_up:
            y, total = self.node.x, self.n
            for theirs, _, weight in heard:
                total += weight
                y = y + f32(weight / total if total else 0) * (theirs - y)
            k = closing.choose(finite(y), [self.h, *(link.h for link in senders)])
            self.means[PARENT] = closing.encode(y, self.h, k), total
            self.send_mean(self.kin(PARENT), PARENT)
            if self.kin(PARENT):
                return
            heard = [(*closing.decode(self.means[PARENT][0], self.h), total)]
        [(self.node.x, k, total)] = heard
        self.means[CHILD] = closing.encode(self.node.x, self.h, k), total
        self.send_mean(self.kin(CHILD), CHILD)
        self.node.round = self.recipe.rounds + 1  # F5
        self.finish()

    def finish(self):
        self.node.save()
        self.activity = "FINISHED"
