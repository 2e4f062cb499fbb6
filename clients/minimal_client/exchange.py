"""What a member does both on a graph and on the mesh: sections 1.6 and 1.8."""

import contextlib
import operator
import time

import numpy as np
from compressors import Compressor
from lowrank import LowRank
from seal import unseal
from wire import Violation, f32, pb, size_of, split


class Channel:
    """One end of a link."""

    def __init__(self, entry):
        self.id, self.name = entry.link, entry.name
        self.complaint, self.has_synced = None, False
        self.first, self.body = None, b""  # of the parcel that is coming
        self.missing_key = None


class Exchange:
    """The model and its round are the node's."""

    def __init__(self, node):
        self.node, self.links, self.m = node, {}, None
        self.most_bytes = 12 * node.x.size + 2**17  # any parcel fits
        self.use(node.view.recipe)

    def use(self, recipe):
        self.recipe, name, task = recipe, recipe.compressor, self.node.task
        is_lowrank = name.startswith("lowrank")
        self.codec = LowRank(task.layout) if is_lowrank else Compressor(name, task.layout)
        self.weight = float(f32(task.examples)) if recipe.weigh_examples else 1  # A10

    def factor(self, t):  # A6
        recipe = self.recipe
        phases = recipe.phases or [pb.Phase(scale=1, horizon=recipe.rounds * recipe.decay)]
        phase = [each for each in phases if each.after < t][-1]
        left = max(0, phase.horizon - t + 1)
        return phase.scale * (min(1, 2 * left / phase.horizon) if phase.horizon else 1)

    def gradient(self, t, start, correction=None):  # A9, A13
        recipe, task, began = self.recipe, self.node.task, time.monotonic()
        lr, grad = recipe.lr * self.factor(t), task.gradient(start)
        for k in range(1, recipe.local_steps):
            at = start - f32(lr) * grad
            if correction is not None:
                at = at - f32(lr * k) * correction
            grad = grad + task.gradient(at)
        self.node.seconds = time.monotonic() - began  # N15
        self.size = size_of(grad) if recipe.guard else 0  # G1
        grad = f32(recipe.outer_lr) * grad
        if self.m is None and recipe.damping:
            self.m = np.zeros_like(grad)
        if self.m is not None and recipe.momentum:
            grad = f32(recipe.momentum) * self.m + f32(1 - recipe.momentum) * grad
        self.m = grad
        return grad

    def send(self, links, parts=(), **kind):
        self.node.send([link.id for link in links], parts, **kind)

    def complain(self, link, reason, violation=True):  # L15
        link.complaint = pb.Complaint(link=link.id, violation=violation, reason=reason)

    @contextlib.contextmanager
    def blaming(self, link):  # L14
        try:
            yield
        except Violation as error:
            self.complain(link, f"it sent {error}")

    def on_chunk(self, chunk):
        link = self.links.get(chunk.links[0])
        if link and not link.complaint:  # P6, L15
            with self.blaming(link):
                self.assemble(link, self.node.peers[link.name], chunk)

    def assemble(self, link, peer, chunk):  # P4, P5
        if chunk.HasField("grant"):
            self.node.keys.accept(peer, chunk.grant)
            return
        if not chunk.offset and chunk.serial > peer.serial:  # Q7
            if chunk.key != peer.number:  # Q8
                if chunk.key != link.missing_key:
                    link.missing_key = chunk.key
                    self.node.greet([link.id])
                return
            link.first, link.body = chunk, b""
        first = link.first
        if first is None or (chunk.serial, chunk.offset) != (first.serial, len(link.body)):
            return
        link.body += chunk.data
        if first.size > self.most_bytes:
            link.first = None
            self.node.greet([link.id])  # Q8
        elif len(link.body) >= first.size:
            link.first = None
            self.open(link, peer, first.serial)

    def open(self, link, peer, serial):  # Q6
        header, body = unseal(peer.key, link.body, serial) if peer.key else (None, None)
        kind = header is not None and header.WhichOneof("kind")
        if header is None or (kind != "delta" and link.id not in header.links):
            self.node.greet([link.id])  # Q8
            return
        peer.serial = serial
        self.check_sizes(header)
        if header.sync.ask:  # Q4
            self.node.owed.add(link.name)
        getattr(self, f"on_{kind}")(link, getattr(header, kind), *split(header, body))

    def check_sizes(self, header):  # P3
        allowed = self.part_sizes(header)
        fits = allowed is not None and len(allowed) == len(header.sizes)
        if not fits or not all(map(operator.contains, allowed, header.sizes)):
            raise Violation("a parcel of the wrong kind or size")
