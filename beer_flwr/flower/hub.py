"""The server side inside Flower: it stands in for the relay, and keeps the membership.

Rounds are synchronous here, so both ends of a link open, reweigh and close it in the same round.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from logging import INFO, WARNING
from statistics import fmean

import numpy as np
from flwr.app import Message, RecordDict
from flwr.common import log

from beer_flwr.core.layout import Model, Role, is_finite
from beer_flwr.core.links import Neighbour
from beer_flwr.core.recipe import Recipe, Training
from beer_flwr.core.step import Compressors, diverged
from beer_flwr.errors import BeerError, ConfigError, PayloadError, TaskError
from beer_flwr.flower import messages
from beer_flwr.flower.app import Request, examples_of
from beer_flwr.flower.arrays import Arrays, Schema, from_record, to_record
from beer_flwr.flower.courier import Courier, Failure, Phase, Reply
from beer_flwr.flower.member import Member
from beer_flwr.flower.messages import Answer, Collect, Evaluate, Hello, Join, Keys, Stamp, Step
from beer_flwr.flower.seating import Seating
from beer_flwr.report.averages import mean_model
from beer_flwr.wire.parcels import Sizes

Requests = Callable[[int], Request]
"""What the strategy asks of each node in one round."""

# What a plain ClientApp of each API says to our first message.
_FLOWERS_REFUSALS = ("No query function registered", f"Invalid message type: {messages.QUERY}")
_WRAP_HINT = "Is the ClientApp wrapped, as in `app = beer_flwr.flower.wrap(app)`?"


@dataclass(frozen=True)
class Plan:
    training: Training
    schema: Schema
    grace: float


class Hub:
    def __init__(self, plan: Plan, initial: Arrays, seating: Seating, courier: Courier) -> None:
        self.round = 0
        self.model = plan.schema.model(initial)  # the mean of the nodes' public copies
        self._plan, self._schema = plan, plan.schema
        self._seating, self._courier = seating, courier
        self._session = secrets.token_hex(8)
        self._serials = count(1)
        self._members: dict[int, Member] = {}
        self._known: dict[int, Answer] = {}  # what each node said to Hello
        self._last_failure: tuple[str, Failure] | None = None  # with the node's label
        self._strikes: Counter[int] = Counter()
        self._next_try: dict[int, int] = {}

    @property
    def finished(self) -> bool:
        return self.round == self._plan.training.rounds

    def arrays(self) -> Arrays:
        return self._schema.for_app(self.model.named(self._schema.layout))

    def train(self, requests: Requests) -> list[Message]:
        """One round. The replies hold the apps' metrics."""
        self.round += 1
        for _ in range(2):  # if a round loses every node, all may join again from `model`
            self._admit(requests)
            if not self._members:
                break
            if replies := self._step(requests):
                self.model = self._mean()
                if self.finished:
                    self._collect()
                return replies
        raise self._no_node_left()

    def evaluate(self, requests: Mapping[int, Request]) -> list[Message]:
        """Each node judges its own model, and after the last round the mean model."""
        final = self.arrays() if self.finished else {}
        frozen = self._schema.names(Role.FROZEN)
        arrays = to_record({name: array for name, array in final.items() if name not in frozen})
        orders = {
            node: (ask.message_type, messages.write(Evaluate(_keys(ask)), arrays, ask.records))
            for node, ask in requests.items()
            if node in self._members
        }
        phase: Phase = "closing" if self.finished else "evaluation"
        replies = []
        for node, outcome in self._courier.ask(phase, orders, once=True).items():
            if isinstance(outcome, Failure):
                log(WARNING, "BEER: %s did not evaluate: %s", self._label(node), outcome.reason)
            elif outcome.body.records:
                replies.append(_as_from_the_app(outcome))
        return replies

    # Membership

    def _admit(self, requests: Requests) -> None:
        connected = self._courier.connected()
        for node in self._members.keys() - connected:
            self._drop(node, Failure("missing", "it is no longer connected"))
        due = [
            node
            for node in connected - self._members.keys()
            if self._next_try.get(node, 0) <= self.round or not self._members
        ]
        greeted = self._greet(due)
        if self.round == 1:
            due = self._gather(connected)
        seats = self._seat([node for node in due if node in self._known], greeted)
        self._join(seats, requests)

        taken = {member.seat for member in self._members.values()}
        trained = {member.seat for member in self._members.values() if not member.joined}
        group = self._seating.main_group(taken, trained)
        for node in [node for node, member in self._members.items() if member.seat not in group]:
            log(WARNING, "BEER: %s waits: no edge leads to it.", self._label(node))
            del self._members[node]

    def _greet(self, nodes: Iterable[int]) -> set[int]:
        hello = messages.QUERY, messages.write(Hello())
        orders = {node: hello for node in nodes if node not in self._known}
        for node, outcome in self._courier.ask("joining", orders).items():
            if isinstance(outcome, Reply):
                self._known[node] = outcome.answer
            else:
                unwrapped = any(refusal in outcome.reason for refusal in _FLOWERS_REFUSALS)
                self._drop(node, Failure("unusable", _WRAP_HINT) if unwrapped else outcome)
        return set(orders)

    def _gather(self, connected: set[int]) -> list[int]:
        """Waits a while for the nodes that `num-partitions` promises, and plans the graph."""
        promised = max((answer.partitions or 0 for answer in self._known.values()), default=0)
        deadline = time.monotonic() + self._plan.grace
        if len(connected) < promised:
            log(INFO, "BEER: %d of %d nodes are here. Waiting for more.", len(connected), promised)
        while len(now := self._courier.connected()) < promised and time.monotonic() < deadline:
            time.sleep(0.5)
        self._greet(now - connected)
        nodes = [node for node in now if node in self._known]
        # A graph that is mostly gaps would mix badly.
        if nodes:
            self._seating.plan(promised if len(nodes) <= promised <= 2 * len(nodes) else len(nodes))
        return nodes

    def _seat(self, nodes: list[int], just_greeted: set[int]) -> dict[int, int]:
        seated = {member.seat for member in self._members.values()}
        taken, seats, others = set(seated), {}, []
        for node in sorted(nodes, key=lambda node: (self._known[node].partition or 0, node)):
            partition = self._known[node].partition
            if partition is not None and self._seating.fits(partition, taken):
                seats[node] = partition
                taken.add(partition)
            # A restarted node may arrive before its former self is missed, so it waits a round.
            elif not (partition in seated and node in just_greeted):
                others.append(node)
        for node in others:
            try:
                seats[node] = self._seating.other_seat(taken)
                taken.add(seats[node])
            except ConfigError as error:
                self._drop(node, Failure("unusable", str(error)))
        group = self._seating.main_group(taken, seated)
        return {node: seat for node, seat in seats.items() if seat in group}

    def _join(self, seats: dict[int, int], requests: Requests) -> None:
        if not seats:
            return
        serial, orders = next(self._serials), {}
        record, start = to_record(self.arrays()), self._schema.model(self.arrays())
        for node, seat in seats.items():
            ask = requests(node)
            order = Join(self._session, serial, self._schema, seat, _keys(ask))
            orders[node] = ask.message_type, messages.write(order, record, ask.records)
        tracked = self._schema.layout.size() if self._recipe().tracking else 0
        for node, outcome in self._courier.ask("joining", orders).items():
            if isinstance(outcome, Failure):
                self._drop(node, outcome)
                continue
            g = np.zeros(tracked, np.float32)
            self._members[node] = Member(
                name=f"{seats[node]}.{serial}",
                seat=seats[node],
                examples=examples_of(outcome.body.records, requests(node).weighted_by),
                public=Neighbour(0, self.round - 1, start.x.copy(), g, start.buffers),
                stamp=Stamp(serial),
                joined=(start, outcome),
            )
            if self.round > 1:
                log(INFO, "BEER: %s joins in round %d.", self._label(node), self.round)

    def _drop(self, node: int, failure: Failure) -> None:
        """A node that keeps failing is tried ever more rarely, since each try sends it a model."""
        log(WARNING, "BEER: going on without %s: %s", self._label(node), failure.reason)
        self._last_failure = self._label(node), failure
        self._members.pop(node, None)
        # Flower lists a dead node for a while. It must speak again before it can claim a seat.
        self._known.pop(node, None)
        self._next_try[node] = self.round + 2 ** self._strikes[node]
        self._strikes[node] += 1

    def _label(self, node: int) -> str:
        partition = self._known[node].partition if node in self._known else None
        return f"node {node}" + ("" if partition is None else f" (partition {partition})")

    def _no_node_left(self) -> BeerError:
        if not self._last_failure:
            return BeerError(f"no node is connected in round {self.round}.")
        label, failure = self._last_failure
        if failure.kind == "diverged":
            lr = "the app's learning rate or BeerStrategy's lr"
            return diverged(label, self.round, failure.reason, self._recipe(), lr)
        return TaskError(f"no node could train in round {self.round}. {label}: {failure.reason}")

    # Rounds

    def _recipe(self) -> Recipe:
        topology = self._seating.topology
        return self._plan.training.resolve(self._schema.layout, topology.nodes, topology.spectrum)

    def _step(self, requests: Requests) -> list[Message]:
        recipe, layout = self._recipe(), self._schema.layout
        sizes, compressor = Sizes(layout, recipe), Compressors(recipe, layout).training
        serial, replies = next(self._serials), []
        orders = self._orders(serial, recipe, requests)
        for node, outcome in self._courier.ask("training", orders).items():
            if isinstance(outcome, Failure):
                self._drop(node, outcome)
                continue
            member = self._members[node]
            report = member.joined[1] if member.joined else outcome
            try:
                member.follow(serial, outcome, sizes, compressor)
                member.examples = examples_of(report.body.records, requests(node).weighted_by)
            except PayloadError as error:
                self._drop(node, Failure("unusable", f"it sent {error}"))
            except TaskError as error:
                self._drop(node, Failure("unusable", str(error)))
            else:
                replies.append(_as_from_the_app(report))
                if report is outcome:
                    del self._strikes[node]
        return replies

    def _orders(
        self, serial: int, recipe: Recipe, requests: Requests
    ) -> dict[int, tuple[str, RecordDict]]:
        seated = {member.seat: member for member in self._members.values()}
        peers: dict[int, list[tuple[Member, float]]] = {seat: [] for seat in seated}
        for (seat, other), weight in sorted(self._seating.links(seated.keys()).items()):
            peers[seat].append((seated[other], weight))
        mean_examples = fmean(member.examples for member in seated.values())
        weighted = recipe.weigh_examples and mean_examples
        orders = {}
        for node, member in sorted(self._members.items(), key=lambda item: item[1].seat):
            ask = requests(node)
            order = Step(
                session=self._session,
                serial=serial,
                round=self.round,
                after=member.stamp,
                recipe=recipe,
                weight=member.examples / mean_examples if weighted else 1.0,
                links={peer.name: weight for peer, weight in peers[member.seat]},
                keys=_keys(ask),
            )
            parcels = {
                peer.name: parcel
                for peer, _ in peers[member.seat]
                if (parcel := peer.parcel_for(member))
            }
            member.hears = set(order.links)
            orders[node] = ask.message_type, messages.write(order, parcels, ask.records)
        return orders

    def _mean(self) -> Model:
        members = sorted(self._members.values(), key=lambda member: member.seat)
        mean, _ = mean_model({"x": m.public.h, "buffers": m.public.buffers} for m in members)
        return Model(mean["x"], mean["buffers"], self.model.frozen)

    def _collect(self) -> None:
        """The public copy stands in for the model of a node that fails now."""
        layout = self._schema.layout
        orders = {
            node: (messages.QUERY, messages.write(Collect(member.stamp)))
            for node, member in self._members.items()
        }
        shapes = {e.name: e.shape for e in self._schema.entries if e.role is not Role.FROZEN}
        integers: Arrays = {}
        for node, outcome in self._courier.ask("closing", orders).items():
            arrays = from_record(outcome.body.arrays) if isinstance(outcome, Reply) else {}
            if {name: a.shape for name, a in arrays.items() if is_finite(a)} != shapes:
                log(WARNING, "BEER: %s did not hand in its model.", self._label(node))
                continue
            public = self._members[node].public
            public.h, public.buffers = layout.flatten(arrays), layout.flatten(arrays, Role.BUFFER)
            integers = integers or self._schema.integers(arrays)
        self.model = self._mean()
        self.model.frozen = {**self.model.frozen, **integers}


def _keys(request: Request) -> Keys:
    return Keys(request.arrays_key, request.weighted_by)


def _as_from_the_app(reply: Reply) -> Message:
    reply.message.content = reply.body.records
    return reply.message
