"""A BEER client that follows docs/protocol.md and imports nothing from beer_flwr.

Usage: python client.py BUNDLE. Comments name the rules of the specification.
"""

import contextlib
import hashlib
import itertools
import json
import math
import queue
import secrets
import sys
import threading
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, message_factory

f32 = np.float32
CHUNK = 32768

_schema = Path(__file__).with_name("beer.binpb").read_bytes()  # beer.proto, compiled
_classes = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(_schema).file)
pb = SimpleNamespace(**{name.split(".")[-1]: kind for name, kind in _classes.items()})


class Violation(Exception):
    """A neighbour broke a rule (L14)."""


def digest(vector):  # M2
    return hashlib.sha256(vector.tobytes()).digest()


def checksum(h, g):  # M3
    return zlib.crc32(h.tobytes() + g.tobytes())


def finite(vector):
    if not np.isfinite(vector).all():
        raise Violation("a value that is not finite")
    return vector


def floats(data):
    return finite(np.frombuffer(data, "<f4"))


class Task:
    """Section 17. Put your own model and data here."""

    def __init__(self, node):
        size = node["options"].get("size", 70)
        tensors = [("bias", [5], False), ("table", [3, 40], True), ("weight", [size], False)]
        self.layout = pb.Layout()
        for name, shape, by_row in tensors:  # M1
            self.layout.tensors.add(name=name, shape=shape, role="ROLE_TRAINED", by_row=by_row)
        i = np.arange(125 + size)
        self.initial = (((7 * i) % 17 - 8) / 8).astype(f32)
        self.target = (((5 * i + 11 * node["index"]) % 23 - 11) / 4).astype(f32)

    def gradient(self, x):
        return x - self.target


class Compressor:
    """none, sign and quant:B (Z1 to Z3)."""

    def __init__(self, name, layout):
        self.kind, _, width = name.partition(":")
        if self.kind not in ("none", "sign", "quant"):
            sys.exit(f"this client lacks the compressor {name!r}")  # N11
        lengths = []
        for tensor in layout.tensors:  # section 6
            size = math.prod(tensor.shape)
            run = tensor.shape[-1] if tensor.by_row else size
            lengths += [min(32, run - start) for start in range(0, run, 32)] * (size // max(1, run))
        self.lengths, self.d, self.width = lengths, sum(lengths), int(width or 1)
        self.starts = np.cumsum([0, *lengths[:-1]])
        self.head = len(lengths) * (2 if self.kind == "quant" else 1)
        self.size = 4 * self.d if name == "none" else self.head + (self.d * self.width + 7) // 8

    def decode(self, payload):
        if self.kind == "none":
            return np.frombuffer(payload, "<f4")
        head = np.frombuffer(payload[: self.head], "u1" if self.kind == "sign" else "<u2")
        words = np.repeat(head, self.lengths).astype(np.uint32)
        bits = np.unpackbits(np.frombuffer(payload[self.head :], "u1"), bitorder="little")
        planes = bits[: self.d * self.width].reshape(self.width, self.d).astype(np.uint32)
        if self.kind == "sign":
            return (planes[0] << 31 | words << 23).view(f32)
        places = 2 ** np.arange(self.width)
        places[-1] *= -1
        return (words << 16).view(f32) * (places @ planes).astype(f32)

    def encode(self, z):
        if self.kind == "none":
            return z.tobytes()
        if self.kind == "sign":
            means = (np.add.reduceat(np.abs(z).astype(float), self.starts) / self.lengths).astype(
                f32
            )
            head = np.minimum((means.view(np.uint32) + 0x400000) >> 23, 254).astype("u1")
            planes = z < 0
        else:
            top = 2 ** (self.width - 1)
            high, low = np.maximum.reduceat(z, self.starts), np.minimum.reduceat(z, self.starts)
            steps = np.maximum(np.maximum(high, -low) / f32(top), f32(2**-126))
            largest = (np.finfo(f32).max / f32(top)).view(np.uint32) >> 16
            words = np.minimum((steps.view(np.uint32) + 0xFFFF) >> 16, largest)
            words[high > -low] |= 0x8000
            levels = np.rint(z / np.repeat((words << 16).view(f32), self.lengths))
            levels = np.clip(levels, -top, top - 1).astype(int)
            head, planes = words.astype("<u2"), (levels >> np.arange(self.width)[:, None]) & 1
        return head.tobytes() + np.packbits(planes, bitorder="little").tobytes()

    def apply(self, payload, vector):  # C1, C2
        return finite(vector + self.decode(payload)) if payload else vector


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
        size = self.compressor(t).size
        allowed = {
            "sync": [],
            "model": [(0, dense), (0,), (0,)],
            "snapshot": [(0, dense), (0, dense * tracking), (0,)],
            "delta": [(size,), (0, size * (tracking and t <= self.recipe.rounds)), (0,)],
        }.get(header.WhichOneof("kind"))
        if allowed is None or tuple(header.sizes) not in itertools.product(*allowed):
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
            lr = recipe.lr if recipe.HasField("lr") else 0.3
            momentum = recipe.momentum if recipe.HasField("momentum") else 0.9
            if not first and momentum:
                gradient = f32(momentum) * self.m + f32(1 - momentum) * gradient
            v = self.m = gradient
            if recipe.tracking:
                for n in links:
                    n.flow = n.flow + f32(gamma * n.weight) * (n.g - self.g)
                v = sum(n.flow for n in links) + self.m
                if not first:
                    q_g = compressor.encode(finite(v - self.g))
                    self.g = compressor.apply(q_g, self.g)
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


class Client:
    def __init__(self, bundle):
        self.manifest = manifest = json.loads((bundle / "bundle.json").read_bytes())
        if manifest["format"] > 1:
            sys.exit("this bundle is of a later format")  # B1
        files = [(bundle / name).read_bytes() for name in ("ca.pem", "key.pem", "cert.pem")]
        self.credentials = grpc.ssl_channel_credentials(*files)  # T1
        self.node = node = Node(Task(manifest["node"]))
        session = 1 + secrets.randbelow(2**64 - 1)
        self.hello = pb.Hello(
            versions=[1], name=manifest["name"], session=session, layout=node.task.layout
        )
        self.silence, self.duplicate_since = 10.0, None

    def run(self):
        relays = itertools.cycle(self.manifest["relays"])
        while True:  # S7, S8
            relay = next(relays)
            options = [
                ("grpc.ssl_target_name_override", f"{relay['name']}.relay.beer"),
                ("grpc.use_local_subchannel_pool", 1),  # or gRPC's own backoff outlasts `grace`
                ("grpc.enable_http_proxy", 0),
            ]
            with grpc.secure_channel(relay["address"], self.credentials, options) as channel:
                try:
                    self.converse(channel)
                finally:
                    self.node.outbox.put(None)
                    self.node.disconnect()
            if self.node.view.ended:
                return self.node.round == self.node.last  # N8, N9
            time.sleep(0.2)

    def converse(self, channel):
        node, inbox = self.node, queue.SimpleQueue()
        join = channel.stream_stream(
            "/beer.v1.RelayService/Join", pb.NodeFrame.SerializeToString, pb.RelayFrame.FromString
        )
        node.outbox.put(pb.NodeFrame(hello=self.hello))  # S1
        call = join(iter(node.outbox.get, None))
        threading.Thread(target=read, args=(call, inbox), daemon=True).start()
        received, heard, beaten = 0, time.monotonic(), time.monotonic()
        while not node.view.ended:
            try:
                frame = inbox.get(timeout=0 if node.ready() else 0.1)
            except queue.Empty:
                if time.monotonic() - heard > self.silence:  # S5
                    return
            else:
                received, heard = received + 1, time.monotonic()
                if frame is None or not self.on_frame(frame):
                    return
            if node.ready():
                node.step()  # short here. A long gradient would need a thread of its own (S4)
            if due := received and time.monotonic() - beaten >= self.silence / 4:  # S4
                node.outbox.put(pb.NodeFrame(heartbeat=pb.Heartbeat(received=received)))
                beaten = time.monotonic()
            node.report(due)

    def on_frame(self, frame):
        """Whether the stream goes on."""
        match frame.WhichOneof("kind"):  # V3
            case "welcome":
                self.silence = frame.welcome.silence_seconds
            case "heartbeat":
                self.duplicate_since = None
            case "view":
                self.node.on_view(frame.view)
            case "chunk":
                self.node.on_chunk(frame.chunk)
            case "resync":
                self.node.resync(frame.resync.links)
            case "refusal":  # S7, S9
                code = frame.refusal.code
                if code == pb.Refusal.CODE_DUPLICATE:
                    self.duplicate_since = self.duplicate_since or time.monotonic()
                    if time.monotonic() - self.duplicate_since < 1.5 * self.silence:
                        return False
                if code != pb.Refusal.CODE_UNAVAILABLE:
                    sys.exit(f"refused: {frame.refusal.reason!r}")
                return False
        return True


def read(call, inbox):
    with contextlib.suppress(grpc.RpcError):
        for frame in call:
            inbox.put(frame)
    inbox.put(None)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python client.py BUNDLE")
    np.seterr(all="ignore")  # `finite` checks instead
    try:
        finished = Client(Path(sys.argv[1])).run()
    except Violation:  # in its own state
        sys.exit("it diverged")  # A11
    sys.exit(0 if finished else "the run ended without this node")
