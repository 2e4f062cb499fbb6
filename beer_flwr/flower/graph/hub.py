"""The server's side of a graph: it stands in for the relay, and keeps the membership.

Rounds are synchronous here, so both ends of a link open, reweigh and close it in the same round.
The hub follows every delta, so it catches a bad one before a node does, and always has a model.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from logging import INFO, WARNING

import numpy as np
from flwr.app import Array, Message
from flwr.common import log

from beer_flwr.core.layout import Model, Role
from beer_flwr.core.step.closing import Closing
from beer_flwr.core.step.settings import Preferences, Recipe, Training, require_examples, resolve
from beer_flwr.core.step.state import Compressors, PublicCopy
from beer_flwr.errors import PayloadError, TaskError
from beer_flwr.flower.app import Request
from beer_flwr.flower.arrays import Arrays, Schema, from_record, to_record
from beer_flwr.flower.graph.courier import Courier, Orders
from beer_flwr.flower.graph.messages import OWN, QUERY, Answer, Order, pack, stamp, unpack
from beer_flwr.flower.graph.seating import Seating
from beer_flwr.protocol.backoff import Backoff
from beer_flwr.report.averages import mean_model
from beer_flwr.text import counted
from beer_flwr.wire.parcels import Sizes, decode_mean, encode_snapshot, follow_delta

# What a plain ClientApp of each API says to our first message.
_FLOWERS_REFUSALS = ("No query function registered", f"Invalid message type: {QUERY}")
_WRAP_HINT = "Is the ClientApp wrapped, as in `app = beer_flwr.flower.wrap(app)`?"
_NO_SEAT = "the topology is an edge list, so each node needs a partition-id of its own in it."


@dataclass
class Member:
    name: str  # a new one at each join, so that no link outlives a restart
    seat: int
    public: PublicCopy
    stamp: int = 0
    delta: Array | None = None  # its last, once it has taken a step
    recipe: Recipe | None = None  # that it has been sent
    unmixed: bool = False  # as far as we know, it has not had the last round's deltas
    hears: set[str] = field(default_factory=set)


class Hub:
    """`model` is the mean of the nodes' public copies, until they have handed in their own."""

    def __init__(
        self,
        training: Training,
        schema: Schema,
        initial: Arrays,
        seating: Seating,
        courier: Courier,
        grace: float,
    ) -> None:
        self.round = self.nodes = 0  # the fleet's size at its largest
        self.model, self.courier, self.is_closed = schema.model(initial), courier, False
        self._training, self._schema, self._seating, self._grace = training, schema, seating, grace
        self._session, self._serials = secrets.token_hex(8), count(1)
        self._members: dict[int, Member] = {}
        self._known: dict[int, Answer] = {}  # what each node said to the hello
        self._last_failure = "the fleet", Answer(reason="no node is connected")
        self._backoff: Backoff[int] = Backoff()
        self._kept: list[str] = []  # the arrays that the app leaves out of its replies
        self._last_round: list[Member] = []  # who took part in it, in the order of their seats

    @property
    def recipe(self) -> Recipe:
        """Its gamma follows the graph, which grows with the fleet."""
        graph, app = self._seating.topology, Preferences(lr=1.0, app=True)
        recipe = resolve(self._training, app, graph.nodes, graph.spectrum, self._schema.layout)
        return replace(recipe, closes=True)

    def drifts(self) -> list[float]:
        """How far each node is from `model`, over the norm of that."""
        x = self.model.x.astype(np.float64)
        return [
            float(np.linalg.norm(m.public.h - x) / (np.linalg.norm(x) or 1))
            for m in self._last_round
        ]

    def arrays(self) -> Arrays:
        arrays = self._schema.for_app(self.model.named(self._schema.layout))
        return {name: array for name, array in arrays.items() if name not in self._kept}

    def train(self, requests: Callable[[int], Request]) -> list[Message]:
        """One round. The replies hold the nodes' metrics."""
        self.round += 1
        for _ in range(2):  # if a round loses every node, all may join again
            self._admit()
            if replies := self._step(requests):
                log(INFO, "BEER: Relayed the deltas of %s", counted(len(replies), "node"))
                if self.round == self._training.rounds:
                    self.close()
                return replies
        label, answer = self._last_failure
        if answer.failure == "diverged":
            raise self.recipe.diverged(label, self.round, answer.reason, "the app's learning rate")
        raise TaskError(f"no node could train in round {self.round}. {label}: {answer.reason}")

    def evaluate(self, requests: Mapping[int, Request]) -> list[Message]:
        """Each node judges its own model. After the last round, that is the mean model."""
        frozen, orders, replies = self._schema.names(Role.FROZEN), {}, []
        final = self.is_closed and to_record(
            {n: a for n, a in self.arrays().items() if n not in frozen}
        )
        for node in filter(self._members.__contains__, requests):
            member, ask = self._members[node], requests[node]
            mix, parcels = (None, final) if final else self._mail(member)
            order = Order(kind="evaluate", after=member.stamp, keys=ask.keys, mix=mix)
            orders[node] = ask.message_type, order.write(parcels, ask.records)
        for node, (answer, _, reply) in self.courier.ask("evaluation", orders, retries=0).items():
            if answer.failure:
                log(WARNING, "BEER: %s did not evaluate: %s", self._label(node), answer.reason)
            else:
                self._members[node].unmixed = False
                replies += [reply] * bool(reply.content)
        return replies

    def close(self) -> None:
        """Collects the nodes' own models. The public copy stands in for that of one that fails."""
        if self.is_closed:
            return
        layout, counters, self.is_closed = self._schema.layout, None, True
        orders = {
            n: (QUERY, Order(kind="collect", after=m.stamp).write())
            for n, m in self._members.items()
        }
        for node, (_, arrays, _) in self.courier.ask("closing", orders).items():
            public = self._members[node].public
            try:
                parcel = unpack(arrays.pop(OWN), Sizes(layout, self.recipe), "mean")
                own = Model(public.h.copy(), public.buffers.copy(), {})
                Closing(layout).adopt(own, decode_mean(parcel), public.h, None)
                public.h, public.buffers = own.x, own.buffers
                counters = counters or self._schema.integers(from_record(arrays))
            except (PayloadError, KeyError, ValueError):
                log(WARNING, "BEER: %s did not hand in its model.", self._label(node))
        self.model = replace(self._mean(), frozen={**self.model.frozen, **(counters or {})})

    # Membership

    def _admit(self) -> None:
        connected = set(self.courier.grid.get_node_ids())
        for node in self._members.keys() - connected:
            self._drop(node, Answer(reason="it is no longer connected"))
        self._backoff.release(self.round)
        due = (
            connected
            - self._members.keys()
            - (self._backoff.barred.keys() if self._members else set())
        )
        greeted = self._greet(due)
        if self.round == 1:
            due = self._gather(connected)
        trained, taken = ({member.seat for member in self._members.values()} for _ in range(2))
        partitions = {node: self._known[node].partition for node in due & self._known.keys()}
        free = set(range(self._seating.topology.nodes)) - taken
        # Those whose own seat is free come first, so that no other takes it.
        for node in sorted(
            partitions, key=lambda n: (partitions[n] not in free, partitions[n] or 0, n)
        ):
            if partitions[node] in trained and node in greeted:
                continue  # a restarted node may arrive before its former self is missed
            if (seat := self._seating.seat(partitions[node], taken)) is None:
                self._drop(node, Answer(reason=_NO_SEAT))
                continue
            g = np.zeros(self.model.x.size * self.recipe.tracking, np.float32)
            public = PublicCopy(self.round - 1, self.model.x.copy(), g, self.model.buffers, 1.0)
            self._members[node] = Member(f"beer.{seat}.{next(self._serials)}", seat, public)
            taken.add(seat)
        group = self._seating.main_group(taken, trained)
        for node, member in [*self._members.items()]:
            if member.seat not in group:
                log(WARNING, "BEER: %s waits: no edge leads to it.", self._label(node))
                del self._members[node]
            elif self.round > 1 and not member.delta:
                log(INFO, "BEER: %s joins in round %d.", self._label(node), self.round)

    def _greet(self, nodes: set[int]) -> set[int]:
        orders = dict.fromkeys(nodes - self._known.keys(), (QUERY, Order(kind="hello").write()))
        for node, (answer, _, _) in self.courier.ask("other", orders).items():
            self._known[node] = answer
            if answer.failure:
                unwrapped = any(refusal in answer.reason for refusal in _FLOWERS_REFUSALS)
                self._drop(node, Answer(reason=_WRAP_HINT) if unwrapped else answer)
        return set(orders)

    def _gather(self, connected: set[int]) -> set[int]:
        """Waits a while for the nodes that `num-partitions` promises, and plans the graph."""
        promised = max((answer.partitions or 0 for answer in self._known.values()), default=0)
        deadline = time.monotonic() + self._grace
        while (
            len(now := set(self.courier.grid.get_node_ids())) < promised
            and time.monotonic() < deadline
        ):
            log(INFO, "BEER: Waiting for more nodes: %d here, of %d.", len(now), promised)
            time.sleep(min(1, self._grace))
        self._greet(now - connected)
        if here := len(now & self._known.keys()):  # a graph that is mostly gaps would mix badly
            self._seating.plan(promised if here <= promised <= 2 * here else here)
        return now

    def _drop(self, node: int, answer: Answer) -> None:
        log(WARNING, "BEER: going on without %s: %s", self._label(node), answer.reason)
        self._last_failure = self._label(node), answer
        self._members.pop(node, None)
        # Flower lists a dead node for a while. It must speak again before it can claim a seat.
        self._known.pop(node, None)
        self._backoff.strike(node, self.round, 1)

    def _label(self, node: int) -> str:
        partition = self._known.get(node, Answer()).partition
        return f"node {node}" + ("" if partition is None else f" (partition {partition})")

    # Rounds

    def _step(self, requests: Callable[[int], Request]) -> list[Message]:
        layout, recipe, serial, replies = self._schema.layout, self.recipe, next(self._serials), []
        orders = self._orders(serial, requests)
        for node, (answer, arrays, reply) in self.courier.ask("training", orders).items():
            member = self._members[node]
            try:
                delta = unpack(arrays.get(OWN), Sizes(layout, recipe), "delta")
                is_due = delta.header.delta.round == self.round
                if not (
                    is_due and follow_delta(member.public, delta, Compressors.of(recipe, layout))
                ):
                    raise PayloadError("a delta that does not follow from its last")
            except PayloadError as error:
                self._drop(node, answer if answer.failure else Answer(reason=f"it sent {error}"))
                continue
            if member.delta:  # one that fails right after each join is tried ever more rarely
                self._backoff.forgive(node)
            member.delta, member.stamp, member.unmixed = arrays[OWN], stamp(serial, delta), True
            self._kept = answer.kept
            replies.append(reply)
        if replies:
            self._last_round = sorted(self._members.values(), key=lambda member: member.seat)
            self.model, self.nodes = self._mean(), max(self.nodes, len(replies))
            require_examples(self.round > 1 or float(m.public.weight) for m in self._last_round)
        return replies

    def _mean(self) -> Model:
        copies = [member.public for member in self._last_round]
        vectors = ({"x": copy.h, "buffers": copy.buffers} for copy in copies)
        return Model(
            **mean_model(vectors, [float(c.weight) for c in copies])[0], frozen=self.model.frozen
        )

    def _orders(self, serial: int, requests: Callable[[int], Request]) -> Orders:
        recipe, orders = self.recipe, {}
        seated = {member.seat: member for member in self._members.values()}
        peers: dict[int, dict[int, float]] = {seat: {} for seat in seated}
        for (a, b), weight in self._seating.links(seated.keys()).items():
            peers[int(a)][int(b)] = peers[int(b)][int(a)] = weight
        for node, member in sorted(self._members.items(), key=lambda item: item[1].seat):
            ask, (mix, parcels) = requests(node), self._mail(member)
            links = {
                seated[seat].name: weight for seat, weight in sorted(peers[member.seat].items())
            }
            for peer in map(seated.__getitem__, peers[member.seat]):
                if peer.name not in member.hears and (peer.delta or member.delta):
                    parcels[peer.name] = pack(encode_snapshot(peer.public))
            order = Order(
                kind="step",
                session=self._session,
                serial=serial,
                after=member.stamp,
                keys=ask.keys,
                mix=mix,
                links=links,
                recipe=None if recipe == member.recipe else recipe,
            )
            if not member.delta:  # in float32, since the app's own types may be too narrow by now
                order.model, order.kept = (self._schema, member.seat, self.round - 1), self._kept
                parcels |= to_record(self.model.named(self._schema.layout))
            orders[node] = ask.message_type, order.write(parcels, ask.records)
            member.hears, member.recipe = set(links), recipe
        return orders

    def _mail(self, member: Member) -> tuple[list[str] | None, dict[str, Array]]:
        """The senders and the deltas of the last round, unless the node has had them."""
        senders = self._last_round if member.unmixed else []
        parcels = {
            each.name: each.delta for each in senders if each.delta and each.name in member.hears
        }
        return list(parcels) if member.unmixed else None, parcels
