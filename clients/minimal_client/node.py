"""A node's views and reports, with no I/O: section 1.5."""

import itertools
import json
import queue
import sys

from graph import Graph
from log import unwrap
from mesh import Mesh
from wire import pb

CHUNK = 32768


def cut(body, key=0, **address):  # P1. This client leaves out neither links nor serial
    yield pb.Chunk(size=len(body) * (len(body) > CHUNK), key=key, data=body[:CHUNK], **address)
    for at in range(CHUNK, len(body), CHUNK):
        yield pb.Chunk(offset=at, data=body[at : at + CHUNK], **address)


class Node:
    def __init__(self, manifest, task, trust, keys):
        self.name, self.index = manifest["name"], manifest["node"]["index"]
        self.task, self.trust, self.keys = task, trust, keys
        self.peers, self.owed = {}, set()  # its neighbours' processes, and those that lack its key
        self.x, self.round, self.final = task.initial, 0, False
        self.view, self.past_epochs = pb.View(), {}
        self.exchange = None  # a Graph while it is a member, or a Mesh for the whole run
        self.log = self.log_key = None  # on the mesh
        self.seconds = None
        self.serials = itertools.count(1)
        self.bytes_sent = self.bytes_received = 0
        self.disconnect()

    def disconnect(self):
        self.outbox = queue.SimpleQueue()
        self.named = None  # the links that this stream's last view has named
        self.reported = None

    @property
    def outdated(self):  # W7
        return self.view.revision != self.trust.charter.revision

    @property
    def is_over(self):  # N8, N9, H9
        return self.view.ended and (self.final or not (self.log and self.log.expects_more))

    def ready(self):
        if not self.exchange or self.outdated:
            return False
        cut_off = not self.exchange.links and self.named is None  # N6
        return not cut_off and self.exchange.ready()

    def save(self):  # N8: this client's way to save its model
        self.final = True
        print(json.dumps(self.x.tolist()), flush=True)

    def send(self, ids, parts=(), **kind):
        if ids := [each for each in ids if each in (self.named or ())]:
            self.grant()
            header, serial = pb.Header(sizes=map(len, parts), links=ids, **kind), next(self.serials)
            if "sync" in kind:
                header.sync.plain = True  # P9: so it needs no DEFLATE
            sealed = self.keys.seal(header, parts, serial)
            for chunk in cut(sealed, links=ids, serial=serial, key=self.keys.number):
                self.put(chunk)

    def grant(self):  # Q4
        for link in self.exchange.links.values():
            if link.name in self.owed and link.id in self.named:
                self.owed.remove(link.name)
                self.put(pb.Chunk(links=[link.id], grant=self.keys.grant(self.peers[link.name])))

    def put(self, chunk):
        self.bytes_sent += chunk.ByteSize()  # N14
        self.outbox.put(pb.NodeFrame(chunk=chunk))

    def export(self, wanted):  # N13
        if self.view.run:
            head = pb.Export(round=self.round, run=self.view.run, name=self.name)
            head.challenge = wanted.challenge
            body = self.keys.export(head, self.task.file(self.x), self.trust.charter.admin_key)
            for chunk in cut(body, pull=wanted.pull, serial=next(self.serials)):
                self.outbox.put(pb.NodeFrame(chunk=chunk))

    def report(self, due):  # N7
        view, exchange = self.view, self.exchange
        links = exchange.links.values() if exchange else ()
        news = {
            "run": view.run,
            "incarnation": view.incarnation,
            "version": view.version,  # N17
            "activity": "ACTIVITY_JOINING",
            "complaints": [link.complaint for link in links if link.complaint],
        } | (exchange.describe() if exchange else {})
        if view.run and (due or (self.named is not None and news != self.reported)):
            self.reported = None if self.named is None else news
            report = pb.Report(
                round=self.round, examples=self.task.examples, seconds=self.seconds, **news
            )
            report.bytes_sent, report.bytes_received = self.bytes_sent, self.bytes_received
            self.outbox.put(pb.NodeFrame(report=report))

    def on_plan(self, signed):
        ahead = self.trust.offer(signed)
        if ahead < 0:  # W3
            self.outbox.put(pb.NodeFrame(plan=self.trust.signed))
        if ahead > 0:  # W7
            self.named, self.log_key = self.named and set(), None
            for peer in self.trust.peers.values():
                peer.number, peer.key = -1, None
        self.log_key = self.log_key or unwrap(signed.log_key, self.trust, self.keys.signer)
        if self.view.run not in ("", self.trust.charter.run):
            sys.exit("another run has begun")  # N10

    def on_view(self, view):
        old, peers = self.view, self.trust.neighbours(view)
        if peers is None or (view.recipe.mesh and view.incarnation and not self.log_key):  # H1
            self.named = self.named and set()
            return
        if view.epoch == old.epoch:  # N1
            stale = view.version < old.version
        else:
            sign_of_life = view.version if view.ended else view.incarnation
            stale = sign_of_life <= self.past_epochs.get(view.epoch, -1)
        if not stale:
            self.peers = peers
            if self.keys.renew(set(peers.values()), view.revision):
                self.owed = set(peers)
            self.follow(view)
        named = {n.link for n in view.neighbours}
        current = (view.epoch, view.revision) == (self.view.epoch, self.view.revision)
        before, self.named = self.named, named if current else set()
        if self.log:
            self.log.on_view(anew=before is None)
        if self.exchange:
            new = self.exchange.links.keys() & self.named - (before or set())
            self.greet(new, repair=not before or view.version == old.version)

    def greet(self, ids, repair=True):
        if repair:  # Q4
            self.owed |= {self.exchange.links[each].name for each in ids}
        self.exchange.greet(ids)

    def follow(self, view):
        old, self.view = self.view, view
        self.final &= view.recipe.rounds == old.recipe.rounds  # N18
        if view.epoch != old.epoch:
            self.past_epochs[old.epoch] = old.version
        is_new = (view.epoch, view.incarnation) != (old.epoch, old.incarnation)  # N2
        if view.recipe.mesh or self.log:
            if not self.log and self.log_key:
                self.exchange = Mesh(self)
                self.log = self.exchange.log
            if self.log and is_new:
                self.exchange.links = {}
        elif is_new:  # N3
            self.exchange = Graph(self) if view.incarnation else None
            if view.seed:
                self.exchange.take_up(min(self.round - view.reopens, view.recipe.rounds), self.x)
        if self.exchange:
            self.exchange.follow(view)

    def resync(self, ids):
        if self.exchange:
            self.greet(self.exchange.links.keys() & set(ids))

    def on_log(self, frame):
        self.bytes_received += frame.ByteSize()
        if self.log:
            self.log.on_frame(frame)

    def on_chunk(self, chunk):
        self.bytes_received += chunk.ByteSize()
        if self.exchange and not self.outdated:
            self.exchange.on_chunk(chunk)
