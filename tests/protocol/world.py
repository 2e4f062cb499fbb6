"""A whole fleet of real state machines on a simulated clock and network. A seed replays a run.

Every step is checked as it happens. On a graph, copies equal their owners and flows are opposite.
On the mesh, all members hold the same bits.
"""

import heapq
import random
from collections import Counter
from contextlib import contextmanager
from copy import copy
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np

from beer_flwr.core.layout import Layout, Model, Role, Tensor
from beer_flwr.fleet.certificates import new_key
from beer_flwr.fleet.config import build_fleet
from beer_flwr.fleet.plan import inherit_trainings, make_plan, relay_names
from beer_flwr.protocol.charter import sign_plan
from beer_flwr.protocol.files import MemoryFiles
from beer_flwr.protocol.identity import Identity, Refuse, coordinator_of, dns_name
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.protocol.node import driver
from beer_flwr.protocol.node.exchange import LocalState, Round
from beer_flwr.protocol.node.node import Duty, Node, Work
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.protocol.relay.admin_service import AdminService, standing
from beer_flwr.protocol.relay.relay import EPOCHS, Relay
from beer_flwr.wire import VERSIONS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.signatures import decode_key, encode_key, is_signed
from tests.support.quadratic import point

SIZE = 20
LAYOUT = Layout.of(
    [Tensor("x", (SIZE,)), Tensor("b", (1,), Role.BUFFER), Tensor("f", (2,), Role.FROZEN)]
)
GRACE, STALL = 6, 15
SILENCE = 3
ADMIN = Identity(dns_name("admin", "admin"), None)
AUTHORITY = new_key()


@cache
def key_of(name):
    return new_key()


@lru_cache(maxsize=256)
def _verdict(point, *signed):
    return is_signed(decode_key(point), *signed)


def is_signed_once(key, *signed):
    """All nodes check the same entries and plans. Here they share one machine, and the work."""
    return _verdict(encode_key(key), *signed)


class End:
    """One end of a stream. Frames arrive in order, late, or not at all once it is cut."""

    queued_bytes = 0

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
            sent = type(frame)()
            sent.CopyFrom(frame)
            self._later(self.other._receive, sent)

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
        self.disk = pb.RelayState(plan=world.plan, signed=sign_plan(world.plan, AUTHORITY))
        self.deployed = copy(self.disk)  # what its bundle has
        self.files = MemoryFiles()
        self.relay = None
        self._dialed = {}

    def start(self):
        if not self.relay:
            self.relay = Relay(
                self.name,
                copy(self.disk),
                authority=AUTHORITY.public_key(),
                store=self.disk.CopyFrom,
                draw_epoch=lambda: self.world.rng.choice(EPOCHS),
                files=self.files,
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
            end.send(relay.peer_hello())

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


class Heavy:
    """Descent with momentum, at a rate that each device rounds in its own way."""

    def __init__(self, index, size):
        self.lr, self.velocity = 0.1 * (1 + 1e-5 * index), np.zeros(size, np.float32)

    def descend(self, x, v, factor):
        self.velocity = 0.5 * self.velocity + v
        x -= self.lr * factor * self.velocity

    def shared_state(self):
        return self.velocity.view(np.uint8).copy()

    def adopt_state(self, state):
        self.velocity = state.view(np.float32).copy()


class Device:
    """A Node under the real driver, as its runtime on the simulated clock."""

    def __init__(self, world, name, index):
        self.world, self.name, self.index = world, name, index
        self.seconds, self.jitter = 0.2, 0.5  # of a gradient
        self.hung = False  # in its gradient
        self.stuck = False  # while it stores a checkpoint
        self.spoil = None  # may change each gradient
        self.forge = None  # may change or drop each parcel before it is sealed
        self.tamper = None  # may change or drop each frame that carries one
        self.intercept = None  # may change, drop or add to each frame from its relay
        self.stored_plan = None
        self.layout = world.layout
        self.examples = 1 + index % 3
        self.disk = None
        self.files = MemoryFiles()
        self.store_seconds = 0  # by which each checkpoint puts its own clock ahead
        self.stored = []  # the rounds of its checkpoints
        self.node = self.end = self.outcome = self.result = None
        self.target = point(index, world.layout.size())
        self.optimizer = None
        self.gradients = self.bytes_heard = 0
        self._session = self._computing = None

    def start(self):
        if self.node:
            return
        world = self.world
        # Each process starts from other values, as if its author had forgotten to seed it.
        values = np.float32([world.rng.random() if world.unseeded else 0] * 2)
        initial = Model(np.full(self.target.size, values[0]), np.ones(1, np.float32), {"f": values})
        round_, model, stored = self.disk or (0, initial, {})
        local = LocalState(self.name, self.index, world.layout, model.copy(), round_, self.examples)
        local.stored, local.files = stored, self.files
        trust = Trust(self.name, AUTHORITY.public_key(), Keyring(key_of(self.name), b""))
        if self.stored_plan:
            trust.offer(self.stored_plan)
        local.optimizer, self.node = self.optimizer, Node(local, trust)
        self._watch_parcels(local.outbox)
        self._session = world.rng.getrandbits(63) + 1
        self._news = self.outcome = None
        self.hung = self.stuck = False
        self._attempts = count(self.index)
        self._dial(self.node)

    def _watch_parcels(self, outbox):
        put = outbox.put

        def watched(parcel, links):
            if parcel.header.HasField("delta"):  # covering may publish several rounds at a time
                self.world.record(self.node)
            for each in self.forge(parcel) if self.forge else [parcel]:
                put(each, links)

        outbox.put = watched

    def stop(self, *, politely=False, reason="stopped"):
        if self.node and politely:
            driver.checkpoint(self.node, self)
            self.report()
            self.end.send(pb.NodeFrame(goodbye=pb.Goodbye(reason=reason)))
            self.end.hang_up()
        elif self.node:
            self.world.cut(self.name, dead=True)
        self.node = None

    def report(self):
        if self.node and self.node.view.run:
            self.end.send(pb.NodeFrame(report=self.node.report(self.now())))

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
        hello.credentials.CopyFrom(node.trust.keyring.credentials)
        hello.revision = node.trust.charter.revision
        hello.preferences.own_optimizer = bool(self.optimizer)
        self.end.send(pb.NodeFrame(hello=hello))

    def _on_end(self, node):
        node.local.outbox.disconnect()
        self._news = None
        self.world.after(self.world.rng.uniform(0.05, 0.4), self._dial, node)

    def _on_frame(self, frame):
        for each in self.intercept(frame) if self.intercept else [frame]:
            if self.node:
                self.hear(each)

    def hear(self, frame):
        trust, self.bytes_heard = self.node.trust, self.bytes_heard + frame.ByteSize()
        match frame.WhichOneof("kind"):
            case "plan":
                if (ahead := trust.offer(frame.plan)) > 0:
                    self.stored_plan = trust.signed
                    self.node.close_routes()
                elif ahead < 0:
                    self.world.seen["plan handed back"] += 1
                    self.end.send(pb.NodeFrame(plan=trust.signed))
            case "introduction":
                trust.introduce(frame.introduction)
            case "view":
                left, epoch = {*self.node._past_epochs} - {self.node.view.epoch}, frame.view.epoch
                self.node.receive_view(frame.view)
                self.world.seen["back in an epoch"] += self.node.view.epoch == epoch in left
            case "resync":
                self.node.resync(frame.resync.links)
            case "log":
                kind = frame.log.WhichOneof("kind")
                self.world.seen[f"log {kind}"] += not frame.log.snapshot.offset
                self.node.receive_log(frame.log, frame.ByteSize())
            case "chunk":
                self.world.note_parcels(self.node.exchange)
                self.node.receive_chunk(frame.chunk, frame.ByteSize())
        self.work()

    def work(self):
        node = self.node
        if not node or not node.view.run:
            return
        if self.stuck and self._computing is not node:
            node.busy_since = node.busy_since or self.now()
        if self._computing is node or self.stuck:  # its training thread is not free
            self.watch()
            return
        outcome = driver.advance(node, self)
        if isinstance(outcome, Round):
            gradient = outcome.model.x - self.target
            outcome.model.buffers[0] = gradient[0]
            gradient = self.spoil(gradient) if self.spoil else gradient
            seconds = self.seconds * self.world.rng.uniform(1 - self.jitter, 1)
            self._computing, self.gradients = node, self.gradients + 1
            self.world.after(seconds, self._computed, node, gradient)
        elif outcome is Duty.LEAVE:
            self.outcome = "finished" if node.is_final else "missed the end"
            self.stop()

    def get_free(self):
        self.stuck = False
        self.work()

    def watch(self):
        """The watchdog's part."""
        if self.node and self.node.view.run:
            with self.holding():
                self.node.watch(self.now())

    def _computed(self, node, gradient):
        if node is self.node and self.hung:
            self.world.after(0.5, self._computed, node, gradient)
        elif node is self.node:
            self._computing = None
            node.submit(Work(gradient, None, self.examples), self.now())
            self.work()

    # The driver's runtime

    def now(self):
        return self.world.now + self.store_seconds * len(self.stored)

    @contextmanager
    def holding(self):
        yield
        node = self.node
        self.world.record(node)
        while data := node.local.outbox.next_frame():
            frame = pb.NodeFrame.FromString(data)
            for each in self.tamper(frame) if self.tamper else [frame]:
                self.end.send(each)
        if self._news != (news := node.news()):
            self._news = news
            self.report()

    def store(self, round_, model, shared):
        self.disk = round_, model.copy(), {name: part.copy() for name, part in shared.items()}
        self.stored.append(round_)
        return True

    def stepped(self, round_, model):
        self.world.check_round(self.node)

    def save(self, model):
        self.result, self.ended_under = model.copy(), self.node.view.revision


class World:
    def __init__(self, seed=0, *, relays=1, unseeded=False, size=SIZE, training=(), **fleet):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.unseeded = unseeded
        self.chunk_bytes = 80  # so that parcels can be cut in two
        self.layout = Layout.of([*LAYOUT.tensors[:2], Tensor("x", (size,))])
        self.offline = set()  # names, and pairs of names that cannot reach each other
        self.refusals = Counter()
        self.seen = Counter()
        self.seedings = []
        self.terms = {1: 0}  # of each plan
        self._obeyed, self._factors = {}, {}
        self.strict = True  # nobody misbehaves, so nobody may complain
        self.ends = []
        self._events, self._order = [], count()
        self._public, self._flows, self._holders = {}, {}, {}

        section = {"topology": "ring", "grace": GRACE, "stall": STALL, "checkpoint-rounds": 4}
        section["pace"] = "slowest"
        section["relays"] = [f"127.0.0.1:{port + 1}" for port in range(relays)]
        section |= {key.replace("_", "-"): value for key, value in fleet.items()}
        self.training = {"rounds": 60, **dict(training)}
        self.plan = self.make_plan(section)
        self.relays = {relay.name: RelayHost(self, relay.name) for relay in self.plan.relays}
        self.devices = {name: Device(self, name, i) for i, name in enumerate(self.plan.nodes)}
        self._section = section
        self._tick(0)

    def make_plan(self, section, revision=1):
        fleet = build_fleet({"fleet": section, "training": self.training}, Path())
        names = [dns_name(name, "node") for name in fleet.names] + [dns_name("admin", "admin")]
        names += [dns_name(name, "relay") for name in relay_names(fleet)]
        plan = make_plan(fleet)
        plan.roster.update(dict.fromkeys(names, ""))
        plan.keys[:] = [encode_key(key_of(name).public_key()) for name in fleet.names]
        plan.run, plan.revision = "run", revision
        return plan

    def apply(self, training=(), *, stop=False, promote=None, **fleet):
        """As the admin does. Whether the plan's coordinator was there to take it."""
        name = promote or coordinator_of(self.plan)
        if not (relay := self.relays[name].relay):
            return False
        self.training |= dict(training)
        self._section |= fleet
        old, plan = self.plan, self.make_plan(self._section, self.plan.revision + 1)
        plan.coordinator, plan.term = name, plan.revision if promote else old.term
        plan.stop = stop or (old.stop and old.training.rounds == plan.training.rounds)
        inherit_trainings(plan, old)
        self.plan, self.terms[plan.revision] = plan, plan.term
        AdminService(relay).apply(ADMIN, pb.ApplyRequest(plan=sign_plan(plan, AUTHORITY)), self.now)
        for index, name in enumerate(plan.nodes):
            self.devices.setdefault(name, Device(self, name, index))
        return True

    def apply_again(self):
        """For a plan that a relay lost before anyone had heard it."""
        if not self.coordinator:
            self.after(1, self.apply_again)
            return
        request = pb.ApplyRequest(plan=sign_plan(self.plan, AUTHORITY))
        AdminService(self.coordinator).apply(ADMIN, request, self.now)

    def status(self):
        return standing(self.coordinator, self.now)

    def __getitem__(self, index):
        return self.devices[f"node-{index}"]

    @property
    def coordinator(self):
        return self.relays[coordinator_of(self.plan)].relay

    @property
    def membership(self):
        return self.relays[coordinator_of(self.plan)].disk.membership

    @property
    def admissions(self):
        return [(member.name, member.incarnation) for member in self.membership.members]

    @property
    def aggregators(self):
        """The leader comes first."""
        names = [member.name for member in self.membership.members if member.aggregates]
        names.sort(key=lambda name: name != self.membership.leader)
        return [self.devices[name] for name in names]

    @property
    def log(self):
        return self.coordinator.log.store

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
        with (
            patch("beer_flwr.wire.chunks.CHUNK_BYTES", self.chunk_bytes),
            patch("beer_flwr.protocol.node.mesh.journal._LEAST_BYTES", 0),  # so it is rewritten
            patch("beer_flwr.protocol.charter.is_signed", is_signed_once),
            patch("beer_flwr.protocol.log.entries.is_signed", is_signed_once),
        ):
            while not until():
                if self._events[0][0] > deadline:
                    return False
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
        return True

    def until(self, condition):
        assert self.run(600, condition), self.describe()

    def reach(self, index, round_):
        self.until(lambda: self[index].node.has_round and self[index].node.round >= round_)

    def is_over(self):
        return self.membership.ended and not any(device.node for device in self.devices.values())

    def finish(self):
        self.until(self.is_over)
        assert not self.strict or not self.refusals[pb.Refusal.CODE_VIOLATION]

    def describe(self):
        reports = {d.name: d.node and d.node.report(self.now) for d in self.devices.values()}
        return f"stuck at {self.now:.1f} s\n{self.membership}\n{reports}"

    def _tick(self, number):
        for host in self.relays.values():
            host.tick()
        if self.membership.pace:
            for device in self.devices.values():
                device.watch()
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
        if not node.has_round:
            return
        view = node.view
        owner = view.epoch, view.incarnation
        if owner not in self._public and (view.seed or view.leading.seed):
            self.seedings.append(node.round)
        states = self._public.setdefault(owner, {})
        for link in node.links:
            self._holders[link.id, node.local.name] = owner
            assert not (self.strict and link.complaint), link.complaint
        if not node.mesh:
            own = node.exchange.learner.public
            bits = _bits(own)
            assert states.setdefault(own.round, bits) == bits, "a public copy changed"

    def check_round(self, node):
        view, term = node.view, self.terms[node.view.revision]
        assert self._obeyed.get(node.local.name, 0) <= term, (
            "it obeys a coordinator that it has left"
        )
        self._obeyed[node.local.name] = term
        assert self._obeyed.setdefault(view.epoch, term) == term, "an epoch has two coordinators"
        self.seen["rounds under a promoted relay"] += term > 0
        if node.mesh:
            self.seen["rescheduled rounds"] += len(node.exchange.recipe.phases) > 1
        elif node.round <= node.recipe.rounds:
            factor = node.recipe.lr_factor(node.round)
            known = self._factors.setdefault((view.epoch, view.era, node.round), factor)
            assert known == factor, "two members took a round at different rates"
            self.seen["rescheduled rounds"] += len(node.recipe.phases) > 1
        if self.strict and node.mesh:
            self._check_mesh(node)
        elif self.strict and node.round <= node.recipe.rounds:
            self._check_links(node)

    def _check_mesh(self, node):
        common = node.mesh.member.common
        model = () if node.local.optimizer else common.model.x.tobytes()
        state = model, common.G.tobytes(), common.model.buffers.tobytes()
        key = node.mesh.follower.applied.position.hash
        assert self._flows.setdefault(key, state) == state, "members of the mesh differ"
        self.seen["mesh rounds"] += 1

    def _check_links(self, node):
        for link in node.links:
            if not link.counts_in(node.round):
                continue
            theirs, flow = link.neighbour.public, link.neighbour.flow
            assert theirs.round == node.round - (not node.recipe.mix_after)
            assert _bits(theirs) == self._public[self._holders[link.id, link.peer]][theirs.round]
            opposite = self._flows.pop((link.id, node.round), None)
            if opposite is None:
                self._flows[link.id, node.round] = flow.copy()
            else:
                assert np.array_equal(flow, -opposite), "flows are not opposite"
                self.seen["flows compared"] += 1

    def note_parcels(self, exchange):
        def receive(link, parcel):
            self._note(exchange.links[link], parcel.header)
            type(exchange).receive(exchange, link, parcel)

        if exchange:
            exchange.receive = receive

    def _note(self, link, header):
        kind = header.WhichOneof("kind")
        self.seen[kind] += 1
        if kind in ("model", "snapshot"):
            self.seen[f"dense {kind}"] += header.sizes[0] > 0
        if kind == "delta" and getattr(link, "next_delta", None):
            self.seen["gap"] += header.delta.round > link.next_delta
            self.seen["duplicate"] += header.delta.round < link.next_delta


def _bits(copy):
    return copy.h.tobytes(), copy.g.tobytes(), copy.buffers.tobytes(), copy.weight


def changed(parcel, part, at, values):
    """A copy of the parcel, with these bytes in one of its parts."""
    parts = [each.copy() for each in parcel.parts]
    parts[part][at : at + len(values)] = np.frombuffer(values, np.uint8)
    return Parcel(copy(parcel.header), parts)
