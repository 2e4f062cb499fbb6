"""A node's links and its step, with no I/O: sections 8 to 12."""

import itertools
import json
import operator
import queue
import sys

import numpy as np
from compressors import Compressor
from wire import Violation, checksum, digest, f32, finite, floats, pb

CHUNK = 32768


class Link:
    def __init__(self, entry):
        self.id, self.name, self.weight = entry.link, entry.name, entry.weight
        self.offer = self.their_offer = self.snapshot = self.complaint = None
        self.snapshot_needed = False
        self.round = self.h = self.g = self.flow = None  # the neighbour's, from its snapshot on
        self.deltas = []
        self.serial, self.header, self.body = 0, None, b""

    @property
    def start(self):  # L5
        both = self.offer is not None and self.their_offer is not None
        return max(self.offer.round, self.their_offer.round) if both else None

    @property
    def needed(self):
        return None if self.round is None else self.round + len(self.deltas) + 1

    def counts(self, t):
        return self.start is not None and self.start < t


class Node:
    def __init__(self, task):
        self.task, self.x, self.round, self.has_round = task, task.initial, 0, False
        self.view, self.past_epochs = pb.View(), set()
        self.links, self.donor, self.published = {}, None, []
        self.serials = itertools.count(1)
        self.disconnect()

    def disconnect(self):
        self.outbox = queue.SimpleQueue()
        self.named = None  # the links that this stream's last view has named
        self.reported = None

    # Sending

    def send(self, links, parts=(), **kind):  # P1, P2
        ids = [link.id for link in links if link.id in (self.named or ())]
        header, body = pb.Header(sizes=map(len, parts), **kind), b"".join(parts)
        serial = next(self.serials)
        for at in range(0, max(1, len(body)), CHUNK) if ids else ():
            chunk = pb.Chunk(links=ids, serial=serial, offset=at, data=body[at : at + CHUNK])
            if not at:
                chunk.header.CopyFrom(header)
            self.outbox.put(pb.NodeFrame(chunk=chunk))

    def sync(self, link, ask=False):  # L2
        need = {}
        if link is self.donor:
            need["model"] = pb.Holdings(trained=digest(self.x), frozen=digest(self.x[:0]))
        elif link.needed:
            need["delta"] = link.needed
        elif link.start is not None:
            need["snapshot"] = True
        self.send([link], sync=pb.Sync(offer=link.offer, ask=ask, **need))

    def send_snapshot(self, link):
        if link.snapshot and link.snapshot_needed:
            self.send([link], link.snapshot, snapshot=pb.Snapshot(round=link.start))
            self.resend(link, 0)

    def resend(self, link, first):  # L11
        for delta, parts in self.published:
            if delta.round >= first and link.counts(delta.round):
                self.send([link], parts, delta=delta)

    def report(self, due):  # N7
        activity = "WAITING" if self.has_round else "JOINING"
        if self.has_round and self.round == self.last:
            activity = "FINISHED"
        report = pb.Report(
            run=self.view.run,
            incarnation=self.view.incarnation,
            activity=f"ACTIVITY_{activity}",
            has_round=self.has_round,
            complaints=[link.complaint for link in self.links.values() if link.complaint],
        )
        if self.named is not None and (due or report != self.reported):
            self.reported = pb.Report.FromString(report.SerializeToString())
            report.round = self.round
            self.outbox.put(pb.NodeFrame(report=report))

    # Views

    def on_view(self, view):
        old = self.view
        if old.run not in ("", view.run):
            sys.exit("another run has begun")  # N10
        behind = view.epoch == old.epoch and view.version < old.version
        if not behind and view.epoch not in self.past_epochs:  # N1
            self.follow(view)
        named = {n.link for n in view.neighbours} if view.epoch == self.view.epoch else set()
        new, self.named = named - (self.named or set()), named
        self.resync(new)
        self.choose_donor()

    def follow(self, view):
        old, self.view = self.view, view
        self.past_epochs |= {old.epoch} - {view.epoch}
        if view.HasField("recipe"):
            self.recipe = recipe = view.recipe
            self.last = recipe.rounds + recipe.consensus_rounds
            if recipe.local_steps > 1 or recipe.weigh_examples:
                sys.exit("this client lacks local steps and weighting")  # N11
            names = (recipe.compressor, recipe.closing_compressor)
            self.compressors = [Compressor(name, self.task.layout) for name in names]
        if (view.epoch, view.incarnation) != (old.epoch, old.incarnation):  # N2
            self.has_round, self.links, self.donor, self.published = False, {}, None, []
            if view.seed:  # N3
                self.take_round(self.round, self.x)
        entries = sorted(view.neighbours, key=lambda entry: entry.name)
        self.links = {n.link: self.links.get(n.link) or Link(n) for n in entries}
        self.make_offers()

    def resync(self, ids):  # L3
        for link in self.links.values():
            if link.id in ids:
                self.sync(link, ask=True)

    def compressor(self, t):
        return self.compressors[t > self.recipe.rounds]

    def take_round(self, t, x):
        self.has_round, self.round, self.donor = True, t, None
        self.x, self.h, self.m, self.g = x, x, None, np.zeros(x.size * self.recipe.tracking, f32)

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
        if link.start == self.round < self.last:
            link.snapshot = (self.h.tobytes(), self.g.tobytes(), b"")
            self.send_snapshot(link)

    # Parcels

    def on_chunk(self, chunk):
        link = self.links.get(chunk.links[0])
        if link and not link.complaint:  # P6, L15
            try:
                self.assemble(link, chunk)
            except Violation as error:
                self.complain(link, f"sent {error}")

    def complain(self, link, reason, violation=True):
        link.complaint = pb.Complaint(link=link.id, violation=violation, reason=reason)
        self.choose_donor()

    def assemble(self, link, chunk):  # P4, P5
        if chunk.HasField("header"):
            if chunk.serial <= link.serial:
                return
            self.check_sizes(chunk.header)
            link.serial, link.header, link.body = chunk.serial, chunk.header, b""
        if link.header is None or (chunk.serial, chunk.offset) != (link.serial, len(link.body)):
            return
        header, link.body = link.header, link.body + chunk.data
        if len(link.body) > sum(header.sizes):
            raise Violation("a parcel longer than its header says")
        if len(link.body) == sum(header.sizes):
            ends = [0, *itertools.accumulate(header.sizes)]
            parts = [link.body[a:b] for a, b in itertools.pairwise(ends)]
            kind, link.header = header.WhichOneof("kind"), None
            getattr(self, f"on_{kind}")(link, getattr(header, kind), *parts[:2])

    def check_sizes(self, header):  # P3
        dense, t, tracking = 4 * self.x.size, header.delta.round, self.recipe.tracking
        size, training = self.compressor(t).size, t <= self.recipe.rounds
        allowed = {
            "sync": [],
            "model": [(0, dense), (0,), (0,)],
            "snapshot": [(0, dense), (0, dense * tracking), (0,)],
            "delta": [range(1, size + 1), range(size * (tracking and training) + 1), (0,)],
        }.get(header.WhichOneof("kind"))
        fits = allowed is not None and len(allowed) == len(header.sizes)
        if not fits or not all(map(operator.contains, allowed, header.sizes)):
            raise Violation("a parcel of the wrong kind or size")

    def on_sync(self, link, sync):
        first = sync.HasField("offer") and link.their_offer is None
        if first:
            if sync.offer.round > self.last:
                raise Violation("an offer past the last round")
            link.their_offer = sync.offer
            self.take_snapshot(link)
            self.choose_donor()
        if sync.ask or (first and self.has_round):  # L4
            self.sync(link)
        need = sync.WhichOneof("need")
        if need == "model" and link.offer and not link.their_offer:  # J2
            self.send([link], (self.h.tobytes(), b"", b""), model=pb.Model(round=self.round))
        elif need == "snapshot":
            link.snapshot_needed = True
            self.send_snapshot(link)
        elif need == "delta":
            self.resend(link, sync.delta)

    def on_model(self, link, model, h, _buffers):  # J3, J5
        if link is self.donor:
            x = floats(h) if h else self.x
            if (model.round, digest(x)) != (link.their_offer.round, link.their_offer.digest):
                raise Violation("a model that it did not offer")
            self.take_round(model.round, x)
            self.make_offers()
            for each in self.links.values():
                self.sync(each)

    def on_snapshot(self, link, snapshot, h, g):  # L7, L9
        if link.round is None and snapshot.round == link.start:
            ours, theirs = link.offer, link.their_offer
            if not h and (ours.round, ours.digest) != (theirs.round, theirs.digest):
                raise Violation("a snapshot without h")
            link.flow = np.zeros_like(self.g)
            link.h, link.g = floats(h) if h else self.h, floats(g) if g else link.flow
            link.round = snapshot.round

    def on_delta(self, link, delta, q_h, q_g):  # L9
        if delta.round == link.needed:
            if delta.round > self.round + 1:
                raise Violation("a delta from the future")
            link.deltas.append((delta, q_h, q_g))
            link.snapshot = None

    # The step

    def ready(self):
        if not self.has_round or self.view.paused or self.round == self.last:  # N4
            return False
        if not self.links:
            return self.named is not None  # N5, N6
        t = self.round + 1
        return all(  # L5, L8, L15
            n.start is not None and not n.complaint and (not n.counts(t) or (n.needed or 0) >= t)
            for n in self.links.values()
        )

    def catch_up(self, link):
        delta, q_h, q_g = link.deltas.pop(0)
        apply = self.compressor(delta.round).apply
        try:
            link.round, link.h, link.g = delta.round, apply(q_h, link.h), apply(q_g, link.g)
        except Violation as error:
            self.complain(link, f"sent {error}")
        else:
            if delta.HasField("checksum") and delta.checksum != checksum(link.h, link.g):  # L13
                self.complain(link, "a checksum differs", violation=False)

    def step(self):  # section 8
        recipe, t = self.recipe, self.round + 1
        links = [link for link in self.links.values() if link.counts(t)]
        for link in links:
            if link.round < self.round:
                self.catch_up(link)
        if not self.ready():
            return
        gamma, q_g, compressor = 0.8, b"", self.compressor(t)
        if t <= recipe.rounds:
            gamma, first, gradient = recipe.gamma, self.m is None, self.task.gradient(self.x)
            gradient = gradient * f32(recipe.outer_lr or 1)  # A13
            lr = recipe.lr if recipe.HasField("lr") else 0.3
            momentum = recipe.momentum if recipe.HasField("momentum") else 0.9
            damping = (
                recipe.damping * recipe.tracking
            )  # A14. Where it is absent, this client takes 0
            if first and damping:
                self.m = np.zeros_like(gradient)
            if self.m is not None and momentum:
                gradient = f32(momentum) * self.m + f32(1 - momentum) * gradient
            v = self.m = gradient
            if recipe.tracking:
                k = recipe.tracker_interval or 1  # A12
                heard = links if (t - 3) % k == 0 else ()
                for n in heard:
                    n.flow = n.flow + f32(gamma * n.weight) * (n.g - self.g)
                v = sum(n.flow for n in links) + self.m
                lean = sum(f32(n.weight) * (n.g - self.g) for n in heard)
                if not first and (t - 2) % k == 0:
                    q_g = compressor.encode(finite(v - self.g))
                    self.g = compressor.apply(q_g, self.g)
                if damping:
                    v = v + f32(damping * gamma) * lean
            factor = min(1, 2 * (recipe.rounds - t + 1) / recipe.rounds) if recipe.decay else 1
            self.x = self.x - f32(lr * factor) * v
        self.x = self.x + f32(gamma) * sum(f32(n.weight) * (n.h - self.h) for n in links)
        q_h = compressor.encode(finite(self.x - self.h))
        self.h, self.round = compressor.apply(q_h, self.h), t
        if t == self.last:
            print(json.dumps(self.x.tolist()), flush=True)  # N8: this is how it saves its model
            return
        delta = pb.Delta(round=t, checksum=None if t % 16 else checksum(self.h, self.g))  # L12
        self.published = [*self.published[-1:], (delta, (q_h, q_g, b""))]
        self.send(links, (q_h, q_g, b""), delta=delta)  # L10
        for link in self.links.values():
            self.take_snapshot(link)
