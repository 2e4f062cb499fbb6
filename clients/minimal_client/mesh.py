"""A member of the mesh that never aggregates: sections 1.10 and 1.11."""

import itertools
import math
import sys

import numpy as np
from exchange import Channel, Exchange
from log import Log, require
from wire import Violation, f32, finite, floats, pb

FADE, PIECE = 0.96875, 2**18


class Mesh(Exchange):
    """It follows the log for the life of the process, member or not."""

    def __init__(self, node):
        super().__init__(node)
        sizes = [math.prod(tensor.shape) for tensor in node.task.layout.tensors]
        self.ends, self.zeros = np.cumsum(sizes), np.zeros_like(node.x)
        self.serials, self.w, self.awaited_round = itertools.count(1), 0, 0
        self.restart(0)
        self.log = Log(node, self)

    def tensors(self, vector):
        return np.split(vector, self.ends[:-1])

    def pieces(self, x):
        return {
            f"tensor{start // PIECE or ''}/{tensor.name}": values[start : start + PIECE]
            for tensor, values in zip(self.node.task.layout.tensors, self.tensors(x), strict=True)
            for start in range(0, max(values.size, 1), PIECE)
        }

    def follow(self, view):
        self.links = {n.link: self.links.get(n.link) or Channel(n) for n in view.neighbours}

    def describe(self):  # H8
        log, is_final = self.log, self.node.final and self.log.is_at_the_end
        activity = "FINISHED" if is_final else "WAITING" if self.has_round else "JOINING"
        return {
            "activity": f"ACTIVITY_{activity}",
            "has_round": self.has_round,
            "following": f"FOLLOWING_{log.following}",
            "era": log.position.term,
            "estimate_since": self.since,
            "digest": log.digest() if is_final else b"",
        }

    @property
    def has_round(self):
        is_current = self.log.position.term >> 32 == self.node.trust.charter.revision
        return bool(self.node.view.incarnation) and self.log.following == "CAUGHT_UP" and is_current

    # What the log brings

    def restart(self, term):
        self.G = self.g = self.e = self.withheld = self.zeros
        self.W = self.peak = self.N = self.idle = self.fades = 0
        self.began, self.since, self.pending = term, None, None

    def enter(self, opening):  # H5
        self.use(opening.recipe)
        self.awaited_round = 0  # Y2
        if opening.restarts:
            self.restart(opening.term)

    def restore(self, manifest, parts):
        x = floats(b"".join(parts.get(name, b"") for name in self.pieces(self.node.x)))
        require(x.size == self.zeros.size and "state" in parts)
        state = pb.CommonState.FromString(parts["state"])
        self.use(manifest.opening.recipe)
        if state.began > self.began:
            self.restart(state.began)
        self.node.x, self.node.round, self.awaited_round = x, manifest.position.round, 0
        self.G = floats(parts["estimate"]) if "estimate" in parts else self.zeros
        self.withheld = self.zeros.copy()
        for n, values in enumerate(self.tensors(self.withheld)):
            values[:] = floats(parts[f"withheld/{n}"]) if f"withheld/{n}" in parts else 0
        self.peak = state.peak_weight
        self.note(state.last)
        self.fade(state.fades)

    def note(self, total):
        self.W, self.N = total.weight, total.typical_weight
        bits = int.from_bytes(total.idle, "little")
        flags = [bits >> n & 1 for n in range(len(self.ends))]
        self.idle = np.repeat(flags, np.diff(self.ends, prepend=0))  # for each value

    def fade(self, fades):  # A22
        self.g, self.fades = f32(FADE ** max(0, fades - self.fades)) * self.g, fades

    def phi(self, t):
        return 1 if self.recipe.own_optimizer else self.factor(t)

    def advance(self, total, payloads):  # A17
        node, recipe, t, Q = self.node, self.recipe, self.node.round + 1, self.zeros
        require(0 <= total.weight < math.inf and all(payloads))
        for payload in payloads:
            Q = self.codec.apply(payload, Q)
        self.note(total)
        self.peak, v = max(self.peak, self.W), Q.copy()
        if self.W:
            v = (Q + f32(self.phi(t) * (self.W / max(self.W, self.peak / 2))) * self.G) / f32(
                self.W
            )
            self.G = self.G + f32(recipe.beta) * Q
        for part, withheld in zip(self.tensors(v), self.tensors(self.withheld), strict=True):
            if withheld.any():
                part += withheld
        self.withheld = np.where(self.idle, v, 0)
        for part, withheld in zip(self.tensors(v), self.tensors(self.withheld), strict=True):
            if withheld.any():
                part[:] = 0
        lr = recipe.lr * self.factor(t) if recipe.own_optimizer else recipe.lr
        node.x, node.round = node.x - f32(lr) * v, t
        if not np.isfinite(node.x).all():
            sys.exit("its model is no longer finite")  # A11
        if total.fades:
            self.G, self.peak = f32(FADE) * self.G, float(f32(FADE * self.peak))
            self.fade(self.fades + 1)

    # Its own deltas

    def ready(self):  # Y2, L15
        if any(link.complaint for link in self.links.values()) or self.pending:
            return False
        return self.has_round and self.awaited_round <= self.node.round < self.recipe.rounds

    def step(self):  # A16
        recipe, start, t, correction = self.recipe, self.node.x, self.node.round + 1, None
        if self.w:
            start = np.where(
                self.idle, start, start - f32(recipe.ahead * recipe.lr / self.w) * self.e
            )
        if self.w and self.W:
            correction = self.G / f32(recipe.local_steps * max(self.W, self.peak / 2))
            correction = correction - f32(1 / (recipe.local_steps * self.w)) * self.g
        self.w = float(f32(min(self.weight, 1000 * self.N or math.inf)))
        new = f32(self.phi(t)) * (f32(self.w) * self.gradient(t, start, correction) - self.g)
        self.e = self.e + new
        is_last = t == recipe.rounds and recipe.long_rounds and not recipe.own_optimizer
        k = recipe.ahead if is_last and recipe.ahead else recipe.kappa
        payload = self.codec.encode(finite(f32(1 - k) * new + f32(k) * self.e))
        q = self.codec.apply(payload, self.zeros)
        self.e, self.g = self.e - q, self.g + f32(recipe.beta) * q
        self.since = self.node.round if self.since is None else self.since  # A22
        delta = pb.Delta(round=t, serial=next(self.serials), weight=self.w, size=self.size)
        self.pending = delta, payload, q
        self.send_delta()

    def send_delta(self):  # Y1
        delta, payload, _ = self.pending
        synced = [link for link in self.links.values() if link.has_synced]
        self.send(synced, (payload, b"", b""), delta=delta)

    def greet(self, ids):  # Y1
        for each in ids:
            self.send([self.links[each]], sync=pb.Sync(ask=True))

    def part_sizes(self, header):  # P3
        return [] if header.WhichOneof("kind") in ("sync", "receipt") else None

    def on_sync(self, link, sync):  # Y3
        link.has_synced = True
        if self.pending and self.pending[0].serial != sync.holds:
            self.send_delta()

    def on_receipt(self, _link, receipt):  # Y4
        if not self.pending or self.pending[0].serial != receipt.serial:
            return
        if receipt.HasField("kept"):
            if not 0 <= receipt.kept <= 1:
                raise Violation("a receipt whose share is out of range")
            self.g = self.g + f32(self.recipe.beta * (receipt.kept - 1)) * self.pending[2]
            self.e = f32(receipt.kept) * self.e
        self.pending, self.awaited_round = None, receipt.round
