"""A node's views and reports, with no I/O: section 10."""

import itertools
import json
import queue
import sys

from graph import Graph
from mesh import Mesh
from wire import pb

CHUNK = 32768


class Node:
    def __init__(self, name, index, task):
        self.name, self.index, self.task = name, index, task
        self.x, self.round, self.final = task.initial, 0, False
        self.view, self.past_epochs = pb.View(), {}
        self.exchange = None  # a Graph or a Mesh, while it is a member
        self.mesh = None  # which outlasts an incarnation
        self.seconds = None
        self.serials = itertools.count(1)
        self.bytes_sent = self.bytes_received = 0
        self.disconnect()

    def disconnect(self):
        self.outbox = queue.SimpleQueue()
        self.named = None  # the links and the era that this stream's last view has named
        self.reported = None

    def ready(self):
        if not self.exchange or self.view.paused:  # N4
            return False
        cut_off = not self.exchange.links and self.named is None  # N6
        return not cut_off and self.exchange.ready()

    def save(self):  # N8: this client's way to save its model
        self.final = True
        print(json.dumps(self.x.tolist()), flush=True)

    def send(self, ids, parts=(), **kind):  # P1, P2
        ids = [each for each in ids if each in (self.named or ())]
        header, body = pb.Header(sizes=map(len, parts), **kind), b"".join(parts)
        serial = next(self.serials)
        for at in range(0, max(1, len(body)), CHUNK) if ids else ():
            chunk = pb.Chunk(links=ids, serial=serial, offset=at, data=body[at : at + CHUNK])
            if not at:
                chunk.header.CopyFrom(header)
            self.bytes_sent += chunk.ByteSize()  # N14
            self.outbox.put(pb.NodeFrame(chunk=chunk))

    def report(self, due):  # N7
        view, exchange = self.view, self.exchange
        has_round = bool(exchange and exchange.has_round)
        links = exchange.links.values() if exchange else ()
        news = {
            "run": view.run,
            "incarnation": view.incarnation,
            "era": view.era,
            "activity": f"ACTIVITY_{exchange.activity if has_round else 'JOINING'}",
            "has_round": has_round,
            "complaints": [link.complaint for link in links if link.complaint],
        }
        if view.run and (due or (self.named is not None and news != self.reported)):
            self.reported = None if self.named is None else news
            report = pb.Report(
                round=self.round, examples=self.task.examples, seconds=self.seconds, **news
            )
            report.bytes_sent, report.bytes_received = self.bytes_sent, self.bytes_received
            self.outbox.put(pb.NodeFrame(report=report))

    def on_view(self, view):
        old = self.view
        if old.run not in ("", view.run):
            sys.exit("another run has begun")  # N10
        if view.epoch == old.epoch:  # N1
            stale = view.version < old.version
        else:
            sign_of_life = view.version if view.ended else view.incarnation
            stale = sign_of_life <= self.past_epochs.get(view.epoch, -1)
        if not stale:
            self.follow(view)
        named = {view.era, *(n.link for n in view.neighbours)}
        before, self.named = self.named, named if view.epoch == self.view.epoch else set()
        if self.exchange:
            new = self.exchange.links.keys() & self.named - (before or set())
            self.exchange.greet(new, repair=before is None or view.era == old.era)

    def follow(self, view):
        old, self.view = self.view, view
        if view.epoch != old.epoch:
            self.past_epochs[old.epoch] = old.version
        if (view.epoch, view.incarnation) != (old.epoch, old.incarnation):  # N2
            self.exchange = None
            if view.incarnation:
                self.exchange = self.mesh or (Mesh if view.recipe.mesh else Graph)(self)
                self.mesh = self.exchange if view.recipe.mesh else None
                self.exchange.admit()
            if view.seed:  # N3
                self.exchange.take_up(min(self.round, view.recipe.rounds), self.x)
        if self.exchange:
            self.exchange.follow(view)

    def resync(self, ids):
        if self.exchange:
            self.exchange.greet(self.exchange.links.keys() & set(ids), repair=True)

    def on_chunk(self, chunk):
        self.bytes_received += chunk.ByteSize()
        if self.exchange:
            self.exchange.on_chunk(chunk)
