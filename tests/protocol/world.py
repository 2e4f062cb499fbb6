"""A whole fleet of real state machines on a simulated clock and network. A seed replays a run.

Every step is checked as it happens: copies equal their owners, and flows are opposite.
"""

import heapq
import random
from collections import Counter
from copy import copy
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np

from beer_flwr.core.layout import Layout, Model, Role, Tensor
from beer_flwr.core.step import sgd
from beer_flwr.fleet.config import build_fleet
from beer_flwr.fleet.plan import make_plan, relay_names
from beer_flwr.protocol.identity import Identity, Refuse, dns_name
from beer_flwr.protocol.node import Node
from beer_flwr.protocol.relay import EPOCHS, Relay
from beer_flwr.wire import VERSIONS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout
from tests.support.quadratic import point

SIZE = 20
LAYOUT = Layout.of(
    [Tensor("x", (SIZE,)), Tensor("b", (1,), Role.BUFFER), Tensor("f", (2,), Role.FROZEN)]
)
GRACE, STALL = 6, 15
SILENCE = 3
ADMIN = Identity(dns_name("admin", "admin"), None)


class End:
    """One end of a stream. Frames arrive in order, late, or not at all once it is cut."""

    def __init__(self, world, owner):
        self.world, self.owner = world, owner
        self.other = None
        self.on_frame = self.on_end = None
        self.open = True
        self.severed = False
        self.delay = 0.0
        self._clear_at = 0.0

    def send(self, frame):
        if self.open:
            self._later(self.other._receive, copy(frame))

    def close(self, refusal):
        self.world.refusals[refusal.code] += self.open
        self.hang_up()

    def hang_up(self):
        if self.open:
            self.open = False
            self._later(self.other.notice_end)

    def sever(self, noticed_after):
        if not self.severed:
            self.severed = True
            self.world.after(noticed_after, self.notice_end, noticed_after)

    def notice_end(self, silent=0.0):
        if self.open:
            self.open = False
            self.on_end(silent)

    def _later(self, action, *arguments):
        world = self.world
        self._clear_at = max(self._clear_at, world.now + self.delay + world.latency())
        world.at(self._clear_at, lambda: self.severed or action(*arguments))

    def _receive(self, frame):
        if self.open:
            self.on_frame(frame)


class RelayHost:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.disk = pb.RelayState(plan=world.plan)
        self.relay = None
        self._dialed = {}

    def start(self):
        if not self.relay:
            self.relay = Relay(
                self.name,
                copy(self.disk),
                store=self.disk.CopyFrom,
                draw_epoch=lambda: self.world.rng.choice(EPOCHS),
                now=self.world.now,
            )
            self._dialed = {}

    def stop(self):
        self.relay = None
        self.world.cut(self.name, dead=True)

    def tick(self):
        if not self.relay:
            return
        self.relay.tick(self.world.now)
        for other in self.world.relays.values():
            end = self._dialed.get(other.name)
            if (
                other.name < self.name
                and not (end and end.open)
                and self.world.reaches(self, other)
            ):
                self._dialed[other.name], far = self.world.connect(self.name, other.name)
                self.serve(self._dialed[other.name], other.name, "relay")
                other.serve(far, self.name, "relay")

    def serve(self, end, name, role):
        relay, identity, connection = self.relay, Identity(dns_name(name, role), None), None
        admit, receive, drop = relay.admit_node, relay.from_node, relay.drop_node
        if role == "relay":
            admit, receive, drop = relay.admit_peer, relay.from_peer, relay.drop_peer
            end.send(pb.PeerFrame(hello=pb.PeerHello(versions=VERSIONS)))

        def on_frame(frame):
            nonlocal connection
            try:
                if connection:
                    receive(connection, frame, self.world.now)
                else:
                    connection = admit(end, identity, frame, self.world.now)
            except Refuse as error:
                if connection:
                    drop(connection, self.world.now, refusal=error.refusal)
                end.close(error.refusal)

        def on_end(silent):
            if connection:
                drop(connection, self.world.now, silent=silent)

        end.on_frame, end.on_end = on_frame, on_end


class Device:
    """Drives a Node as the real client does."""

    def __init__(self, world, name, index):
        self.world, self.name, self.index = world, name, index
        self.seconds, self.jitter = 0.2, 0.5  # of a gradient
        self.hung = False
        self.tamper = None  # may change or drop each chunk that it sends
        self.layout = LAYOUT
        self.disk = None
        self.node = self.end = self.outcome = self.result = None
        self.target = point(index, SIZE)
        self._session = self._gradient = None

    def start(self):
        if self.node:
            return
        world = self.world
        # Each process starts from other values, as if its author had forgotten to seed it.
        values = np.float32([world.rng.random() if world.unseeded else 0] * 2)
        initial = Model(np.full(SIZE, values[0]), np.ones(1, np.float32), {"f": values})
        round_, model = self.disk or (0, initial)
        self.node = Node(self.name, self.index, LAYOUT, model.copy(), checkpoint=round_)
        self._session = world.rng.getrandbits(63) + 1
        self._gradient = self._news = self.outcome = None
        self.hung = False
        self._attempts = count(self.index)
        self._dial(self.node)

    def stop(self, *, politely=False):
        if self.node and politely:
            self._checkpoint()
            self.report()
            self.end.send(pb.NodeFrame(goodbye=pb.Goodbye(reason="stopped")))
            self.end.hang_up()
        elif self.node:
            self.world.cut(self.name, dead=True)
        self.node = None

    def report(self):
        if self.node and self.node.view.run:
            self.end.send(pb.NodeFrame(report=self.node.report()))

    def _dial(self, node):
        world = self.world
        if node is not self.node:
            return
        host = list(world.relays.values())[next(self._attempts) % len(world.relays)]
        self.end, far = world.connect(self.name, host.name)
        self.end.on_frame, self.end.on_end = self._on_frame, lambda _: self._on_end(node)
        if not world.reaches(self, host):
            self.end.severed = far.severed = True
            far.open = False
            self.end.notice_end()
            return
        host.serve(far, self.name, "node")
        layout = encode_layout(self.layout)
        hello = pb.Hello(versions=VERSIONS, name=self.name, session=self._session, layout=layout)
        self.end.send(pb.NodeFrame(hello=hello))

    def _on_end(self, node):
        node.disconnected()
        self._news = None
        self.world.after(self.world.rng.uniform(0.05, 0.4), self._dial, node)

    def _on_frame(self, frame):
        match frame.WhichOneof("kind"):
            case "view":
                self.node.receive_view(frame.view)
            case "resync":
                self.node.resync(frame.resync.links)
            case "chunk":
                self.world.note_chunk(self.node, frame.chunk)
                self.node.receive_chunk(frame.chunk, 0)
        self.work()

    def work(self):
        node = self.node
        if not node or not node.view.run:
            return
        if node.view.ended and not node.computing:
            finished = node.round == node.recipe.last_round
            self.outcome = "finished" if finished else "missed the end"
            self.stop()
            return
        self.world.record(node)
        while node.learner and not node.computing and not node.finished:
            if self._gradient and self._gradient[0] is not node.learner:
                self._gradient = None
            if node.round == node.recipe.last_round:
                self._checkpoint()
                self.result, node.finished = node.model.copy(), True
            elif node.round < node.recipe.rounds and not self._gradient:
                node.computing = True
                self._gradient = node.learner, node.model.x - self.target
                self.world.after(
                    self.seconds * self.world.rng.uniform(1 - self.jitter, 1), self._computed, node
                )
            elif not node.ready():
                break
            elif node.train(self._gradient[1], sgd(0.3)) if self._gradient else node.gossip():
                self._gradient = None
                self.world.record(node)
                self.world.check_links(node)
                if node.round % node.view.checkpoint_rounds == 0:
                    self._checkpoint()
        while data := node.next_frame():
            frame = pb.NodeFrame.FromString(data)
            for each in self.tamper(frame) if self.tamper else [frame]:
                self.end.send(each)
        if self._news != node.news():
            self._news = node.news()
            self.report()

    def _computed(self, node):
        if node is self.node and self.hung:
            self.world.after(0.5, self._computed, node)
        elif node is self.node:
            node.computing = False
            self.work()

    def _checkpoint(self):
        self.disk = self.node.round, self.node.model.copy()
        self.node.checkpoint = self.node.round


class World:
    def __init__(self, seed=0, *, relays=1, unseeded=False, training=(), **fleet):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.unseeded = unseeded
        self.offline = set()  # names, and pairs of names that cannot reach each other
        self.refusals = Counter()
        self.seen = Counter()
        self.seedings = []
        self.strict = True  # nobody misbehaves, so nobody may complain
        self.ends = []
        self._events, self._order = [], count()
        self._public, self._flows, self._holders = {}, {}, {}

        section = {"grace": GRACE, "stall": STALL, "checkpoint-rounds": 4}
        section["relays"] = [f"127.0.0.1:{port + 1}" for port in range(relays)]
        section |= {key.replace("_", "-"): value for key, value in fleet.items()}
        self.training = {"rounds": 60, "consensus-rounds": 3, **dict(training)}
        self.plan = self.make_plan(section)
        self.relays = {relay.name: RelayHost(self, relay.name) for relay in self.plan.relays}
        self.devices = {name: Device(self, name, i) for i, name in enumerate(self.plan.nodes)}
        self._section = section
        self._tick(0)

    def make_plan(self, section, revision=1):
        fleet = build_fleet({"fleet": section, "training": self.training}, Path())
        names = [dns_name(name, "node") for name in fleet.names] + [dns_name("admin", "admin")]
        names += [dns_name(name, "relay") for name in relay_names(fleet)]
        plan = make_plan(fleet, dict.fromkeys(names, ""))
        plan.run, plan.revision = "run", revision
        return plan

    def apply(self, **fleet):
        plan = self.make_plan(self._section | fleet, self.coordinator.state.plan.revision + 1)
        self.coordinator.apply(ADMIN, pb.ApplyRequest(plan=plan), self.now)
        for index, name in enumerate(plan.nodes):
            self.devices.setdefault(name, Device(self, name, index))

    def status(self):
        return self.coordinator.status(ADMIN, self.now)

    def __getitem__(self, index):
        return self.devices[f"node-{index}"]

    @property
    def coordinator(self):
        return self.relays["relay-0"].relay

    @property
    def membership(self):
        return self.relays["relay-0"].disk.membership

    @property
    def members(self):
        return sorted(int(member.name.rpartition("-")[2]) for member in self.membership.members)

    # Time

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def latency(self):
        return self.rng.expovariate(100) if self.rng.random() < 0.98 else self.rng.uniform(0, 0.4)

    def start(self):
        for each in (*self.relays.values(), *self.devices.values()):
            each.start()
        return self

    def run(self, seconds, until=lambda: False):
        """Whether `until` came true in time."""
        deadline = self.now + seconds
        with patch("beer_flwr.wire.parcels.CHUNK_BYTES", 64):  # so that parcels can be cut in two
            while not until():
                if self._events[0][0] > deadline:
                    return False
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
        return True

    def until(self, condition):
        assert self.run(600, condition), self.describe()

    def reach(self, index, round_):
        self.until(lambda: self[index].node.learner and self[index].node.round >= round_)

    def is_over(self):
        return self.membership.ended and not any(device.node for device in self.devices.values())

    def finish(self):
        self.until(self.is_over)
        assert not self.strict or not self.refusals[pb.Refusal.CODE_VIOLATION]

    def describe(self):
        reports = {d.name: d.node and d.node.report() for d in self.devices.values()}
        return f"stuck at {self.now:.1f} s\n{self.membership}\n{reports}"

    def _tick(self, number):
        for host in self.relays.values():
            host.tick()
        if number % 4 == 0:
            for device in self.devices.values():
                device.report()
        self.after(0.25, self._tick, number + 1)

    # The network

    def reaches(self, caller, host):
        apart = {caller.name, host.name, frozenset([caller.name, host.name])} & self.offline
        return host.relay and not apart

    def connect(self, a, b):
        near, far = End(self, a), End(self, b)
        near.other, far.other = far, near
        self.ends = [end for end in self.ends if end.open or end.other.open] + [near, far]
        return near, far

    def cut(self, name, other=None, *, dead=False):
        """Breaks the streams of `name`. Each end finds out at once, or by the silence."""
        for end in self.ends:
            if end.owner == name and other in (None, end.other.owner):
                end.open &= not dead
                for each in (end, end.other):
                    each.sever(self.rng.choice([0.01, 0.01, self.rng.uniform(0, SILENCE)]))

    def isolate(self, name, other=None):
        self.offline.add(frozenset([name, other]) if other else name)
        self.cut(name, other)

    def heal(self, name, other=None):
        self.offline.discard(frozenset([name, other]) if other else name)

    # What must always hold

    def record(self, node):
        learner = node.learner
        if not learner:
            return
        owner = node.view.epoch, node.view.incarnation
        if node.view.seed and owner not in self._public:
            self.seedings.append(node.round)
        states = self._public.setdefault(owner, {})
        state = learner.h.tobytes(), learner.g.tobytes(), learner.public_buffers.tobytes()
        assert states.setdefault(node.round, state) == state, "a published state changed"
        for link in node.links.values():
            self._holders[link.id, node.name] = owner
            assert not (self.strict and link.complaint), link.complaint

    def check_links(self, node):
        for link in node.links.values():
            if not link.counts_in(node.round) or not self.strict:
                continue
            theirs = link.neighbour
            copied = theirs.h.tobytes(), theirs.g.tobytes(), theirs.buffers.tobytes()
            assert theirs.round == node.round - 1
            assert copied == self._public[self._holders[link.id, link.peer]][theirs.round]
            opposite = self._flows.pop((link.id, node.round), None)
            if opposite is None:
                self._flows[link.id, node.round] = theirs.flow.copy()
            else:
                assert np.array_equal(theirs.flow, -opposite), "flows are not opposite"
                self.seen["flows compared"] += 1

    def note_chunk(self, node, chunk):
        link = node.links.get(chunk.links[0])
        kind = chunk.header.WhichOneof("kind")
        self.seen[kind] += 1
        if kind in ("model", "snapshot"):
            self.seen[f"dense {kind}"] += chunk.header.sizes[0] > 0
        if kind == "delta" and link and link.next_delta:
            self.seen["gap"] += chunk.header.delta.round > link.next_delta
            self.seen["duplicate"] += chunk.header.delta.round < link.next_delta
