"""The server side inside Flower: it stands in for the relay, and keeps the membership.

Rounds are synchronous here, so both ends of a link open, reweigh and close it in the same round.
"""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import count
from logging import INFO, WARNING

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.common import log

from beer_flwr.core.layout import Role
from beer_flwr.core.step.settings import (
    MESH,
    Preferences,
    Recipe,
    Training,
    require_examples,
    resolve,
)
from beer_flwr.errors import BeerError, ConfigError, DivergedError, PayloadError, TaskError
from beer_flwr.flower import messages
from beer_flwr.flower.aggregation import require_fitting
from beer_flwr.flower.app import Request, examples_of
from beer_flwr.flower.arrays import Arrays, Schema, from_record, to_record
from beer_flwr.flower.courier import Courier, Failure, Phase, Reply
from beer_flwr.flower.exchange import Exchange, Member, OnGraph, OnMesh
from beer_flwr.flower.messages import Answer, Collect, Evaluate, Hello, Join, Keys, Stamp, Step
from beer_flwr.flower.seating import Seating
from beer_flwr.flower.server_step import ServerOptimizer, ServerStep
from beer_flwr.protocol.backoff import Backoff
from beer_flwr.text import assignments, counted
from beer_flwr.wire.parcels import Sizes

Requests = Callable[[int], Request | None]
"""What the strategy asks of each node in one round. One that it asks nothing rests."""

# What a plain ClientApp of each API says to our first message.
_FLOWERS_REFUSALS = ("No query function registered", f"Invalid message type: {messages.QUERY}")
_LR = "the app's learning rate or BeerStrategy's lr"
_WRAP_HINT = "Is the ClientApp wrapped, as in `app = beer_flwr.flower.wrap(app)`?"


@dataclass(frozen=True)
class Plan:
    training: Training
    schema: Schema
    grace: float
    strategy: str  # its name
    step: ServerStep | None
    samples: bool


class Hub:
    def __init__(self, plan: Plan, initial: Arrays, seating: Seating, courier: Courier) -> None:
        self.round = 0
        # The algorithm is chosen once the nodes are counted. Until then this only holds the model.
        self._exchange: Exchange = OnGraph(plan.schema.layout, plan.schema.model(initial))
        self._plan, self._schema = plan, plan.schema
        self._seating, self._courier = seating, courier
        self._session = secrets.token_hex(8)
        self._serials = count(1)
        self._members: dict[int, Member] = {}
        self._known: dict[int, Answer] = {}  # what each node said to Hello
        self._last_failure: tuple[str, Failure] | None = None  # with the node's label
        self._backoff: Backoff[int] = Backoff()
        self._most_members = 1
        self._noisy = False
        self._automatic = [key for key, value in asdict(plan.training).items() if value is None]
        self._automatic += ["topology"] * (seating.name == "auto")
        self._kept: list[str] = []  # the arrays that the app leaves out of its replies
        self._last_round: list[Member] = []  # who took part in it, in the order of their seats

    @property
    def finished(self) -> bool:
        return self.round == self._plan.training.rounds

    @property
    def samples(self) -> bool:
        return self._plan.samples

    @property
    def nodes(self) -> int:
        """The size of the fleet at its largest."""
        return self._most_members

    @property
    def drifts(self) -> list[float]:
        """None on the mesh, where all hold one model."""
        return self._exchange.drifts() if isinstance(self._exchange, OnGraph) else []

    @property
    def recipe(self) -> Recipe:
        """A graph's gamma follows the graph, which grows with the fleet."""
        topology, training = self._seating.topology, self._plan.training
        preferences = Preferences(
            lr=1.0,
            app=True,
            own_optimizer=bool(self._plan.step),
            rests=self._plan.samples,
            noisy=self._noisy,
        )
        recipe = resolve(
            training, preferences, topology.nodes, topology.spectrum, self._schema.layout
        )
        return replace(recipe, closes=not recipe.mesh)

    def arrays(self) -> Arrays:
        arrays = self._schema.for_app(self._exchange.model.named(self._schema.layout))
        return {name: array for name, array in arrays.items() if name not in self._kept}

    def train(self, requests: Requests, *, sampled: bool) -> list[Message]:
        """One round. The replies hold the metrics of the nodes that trained."""
        self.round += 1
        if sampled and self.round == 1:
            self._plan = replace(self._plan, samples=True)
        elif sampled:
            require_fitting(self.recipe, self._plan.strategy, None, samples=True)
        for _ in range(2):  # if a round loses every node, all may join again
            self._admit(requests)
            if not self._members:
                break
            self._most_members = max(self._most_members, len(self._members))
            replies = self._step(requests)
            if self._members:
                log(INFO, "BEER: Relayed the deltas of %s", counted(len(self._members), "node"))
                if self.finished:
                    self._collect()
                return replies
        raise self._no_node_left()

    def evaluate(self, requests: Mapping[int, Request]) -> list[Message]:
        """Each node judges its own model. After a graph's last round, that is the mean model."""
        final = None
        if self.finished and isinstance(self._exchange, OnGraph):
            frozen = self._schema.names(Role.FROZEN)
            final = to_record({name: a for name, a in self.arrays().items() if name not in frozen})
        orders = {}
        for node, ask in requests.items():
            if member := self._members.get(node):
                mix, parcels = (None, final) if final else self._mail(member)
                order = Evaluate(_keys(ask), member.stamp, mix)
                orders[node] = _addressed(order, parcels, ask)
        phase: Phase = "closing" if final else "evaluation"
        replies = []
        for node, outcome in self._courier.ask(phase, orders, once=True).items():
            if isinstance(outcome, Failure):
                log(WARNING, "BEER: %s did not evaluate: %s", self._label(node), outcome.reason)
                continue
            self._members[node].unmixed = False
            if outcome.body.records:
                replies.append(_as_from_the_app(outcome))
        return replies

    # Membership

    def _admit(self, requests: Requests) -> None:
        connected = self._courier.connected()
        for node in self._members.keys() - connected:
            self._drop(node, Failure("missing", "it is no longer connected"))
        self._backoff.release(self.round)
        barred = self._backoff.barred.keys() if self._members else set()
        due = list(connected - self._members.keys() - barred)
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
            log(INFO, "BEER: Waiting for more nodes: %d here, of %d.", len(connected), promised)
        while len(now := self._courier.connected()) < promised and time.monotonic() < deadline:
            time.sleep(0.5)
        self._greet(now - connected)
        nodes = [node for node in now if node in self._known]
        # A graph that is mostly gaps would mix badly.
        if nodes:
            seats = promised if len(nodes) <= promised <= 2 * len(nodes) else len(nodes)
            self._choose_route(seats)
        return nodes

    def _choose_route(self, seats: int) -> None:
        plan = self._plan
        if (plan.step or plan.samples) and self._seating.name == "auto":
            self._seating.name = "complete"
        algorithm = self._seating.choose(plan.training, seats)
        self._plan = replace(plan, training=replace(plan.training, algorithm=algorithm))
        require_fitting(self.recipe, plan.strategy, plan.step, samples=plan.samples)
        if algorithm == MESH:
            layout, lr = self._schema.layout, self.recipe.lr
            optimizer = ServerOptimizer(plan.step, layout.size(), lr) if plan.step else None
            self._exchange = OnMesh(layout, self._exchange.model, optimizer)

    def _tell_the_choices(self) -> None:
        route = {"topology": self._seating.name, "algorithm": self._plan.training.algorithm}
        chosen = route | self.recipe.settings()
        became = {key: value for key, value in chosen.items() if key in self._automatic}
        became.pop("consensus_rounds", None)
        if became:
            log(INFO, "BEER auto: %s", assignments(became))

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
        # After a step, the app's own types may be too narrow for the model.
        exact = self._exchange.model.named(self._schema.layout)
        record = to_record(
            self._schema.for_app(exact) if self.round == 1 else exact | self._exchange.for_joiners()
        )
        for node, seat in seats.items():
            ask = requests(node)
            order = Join(
                self._session,
                serial,
                self._schema,
                seat,
                _keys(ask) if ask else None,
                self._plan.step,
                self._kept,
            )
            orders[node] = _addressed(order, record, ask)
        outcomes = self._courier.ask("joining", orders)
        if self.round == 1:
            votes = [each.answer.noisy for each in outcomes.values() if isinstance(each, Reply)]
            self._noisy = 2 * sum(votes) > len(votes)
            self._tell_the_choices()
        recipe, weights = self.recipe, []
        for node, outcome in outcomes.items():
            if isinstance(outcome, Failure):
                self._drop(node, outcome)
                continue
            ask = requests(node)
            examples = examples_of(outcome.body.records, ask.weighted_by) if ask else 0
            weight = float(np.float32(recipe.weight(self._label(node), examples)))
            weights += [weight] if ask else []
            self._members[node] = Member(
                f"{seats[node]}.{serial}", seats[node], Stamp(serial), outcome
            )
            self._exchange.admit(self._members[node], recipe, self.round - 1, weight)
            if self.round > 1:
                log(INFO, "BEER: %s joins in round %d.", self._label(node), self.round)
        if self.round == 1 and weights:
            require_examples(weights)

    def _drop(self, node: int, failure: Failure) -> None:
        log(WARNING, "BEER: going on without %s: %s", self._label(node), failure.reason)
        self._last_failure = self._label(node), failure
        self._members.pop(node, None)
        # Flower lists a dead node for a while. It must speak again before it can claim a seat.
        self._known.pop(node, None)
        self._backoff.strike(node, self.round, 1)

    def _label(self, node: int) -> str:
        partition = self._known[node].partition if node in self._known else None
        return f"node {node}" + ("" if partition is None else f" (partition {partition})")

    def _no_node_left(self) -> BeerError:
        if not self._last_failure:
            return BeerError(f"no node is connected in round {self.round}.")
        label, failure = self._last_failure
        if failure.kind == "diverged":
            return self.recipe.diverged(label, self.round, failure.reason, _LR)
        return TaskError(f"no node could train in round {self.round}. {label}: {failure.reason}")

    # Rounds

    def _step(self, requests: Requests) -> list[Message]:
        recipe, serial, replies = self.recipe, next(self._serials), {}
        sizes = Sizes(self._schema.layout, recipe)
        for node, outcome in self._courier.ask("training", self._orders(serial, requests)).items():
            if isinstance(outcome, Failure):
                self._drop(node, outcome)
                continue
            member = self._members[node]
            report, member.delta = member.joined or outcome, outcome.body.arrays.get(messages.OWN)
            try:
                delta = messages.unpack(member.delta, sizes, "delta")
                if delta.header.delta.round != self.round:
                    raise PayloadError("no delta of this round")
                self._exchange.follow(member, delta)
            except PayloadError as error:
                self._drop(node, Failure("unusable", f"it sent {error}"))
                continue
            member.stamp, member.joined, member.unmixed = Stamp.of(serial, delta), None, True
            if report.answer.kept is not None:
                self._kept = report.answer.kept
            if report.body.records:
                replies[node] = _as_from_the_app(report)
            if report is outcome:
                self._backoff.forgive(node)
        self._complete()
        return [reply for node, reply in replies.items() if node in self._members]

    def _complete(self) -> None:
        while nodes := sorted(self._members, key=lambda node: self._members[node].seat):
            self._last_round = [self._members[node] for node in nodes]
            try:
                return self._exchange.complete(self._last_round)
            except PayloadError as error:
                self._drop(nodes[error.index], Failure("unusable", f"it sent {error}"))
            except DivergedError as error:
                raise self.recipe.diverged("the fleet", self.round, error, _LR) from None
        return None

    def _orders(self, serial: int, requests: Requests) -> dict[int, tuple[str, RecordDict]]:
        recipe, seated = self.recipe, {member.seat: member for member in self._members.values()}
        peers: dict[int, dict[int, float]] = {seat: {} for seat in seated}
        if not recipe.mesh:
            for (seat, other), weight in sorted(self._seating.links(seated.keys()).items()):
                peers[seat][other] = weight
        restart, orders = any(member.joined for member in seated.values()), {}
        for node, member in sorted(self._members.items(), key=lambda item: item[1].seat):
            ask, (mix, parcels) = requests(node), self._mail(member)
            links = {seated[seat].name: weight for seat, weight in peers[member.seat].items()}
            parcels |= self._exchange.snapshots(
                member, [seated[seat] for seat in peers[member.seat]]
            )
            member.hears = set(links)
            order = Step(
                self._session,
                serial,
                self.round,
                member.stamp,
                None if recipe == member.recipe else recipe,
                mix,
                links,
                restart,
                _keys(ask) if ask else None,
            )
            orders[node], member.recipe = _addressed(order, parcels, ask), recipe
        return orders

    def _mail(self, member: Member) -> tuple[list[str] | None, dict[str, Array]]:
        """The senders and the deltas of the last round, unless the node has had them."""
        if not member.unmixed:
            return None, {}
        senders = self._exchange.senders(member, self._last_round)
        parcels = {each.name: each.delta for each in senders if each.delta and each is not member}
        return [messages.OWN if each is member else each.name for each in senders], parcels

    def _collect(self) -> None:
        """The public copy stands in for the model of a node that fails now."""
        exchange, integers = self._exchange, None
        if isinstance(exchange, OnMesh) and not self._schema.names(None):
            return
        orders = {
            node: (messages.QUERY, messages.write(Collect(member.stamp)))
            for node, member in self._members.items()
        }
        sizes = Sizes(self._schema.layout, self.recipe)
        for node, outcome in self._courier.ask("closing", orders).items():
            arrays = dict(outcome.body.arrays) if isinstance(outcome, Reply) else {}
            try:
                if isinstance(exchange, OnGraph):
                    parcel = messages.unpack(arrays.pop(messages.OWN, None), sizes, "mean")
                    exchange.hand_in(self._members[node], parcel)
                integers = integers or self._schema.integers(from_record(ArrayRecord(arrays)))
            except (PayloadError, KeyError, ValueError):
                log(WARNING, "BEER: %s did not hand in its model.", self._label(node))
        if isinstance(exchange, OnGraph):
            exchange.complete(self._last_round)
        exchange.model.frozen = {**exchange.model.frozen, **(integers or {})}


def _addressed(
    order: messages.Order, arrays: Mapping[str, Array], ask: Request | None
) -> tuple[str, RecordDict]:
    kind, records = (ask.message_type, ask.records) if ask else (messages.QUERY, None)
    return kind, messages.write(order, arrays, records)


def _keys(request: Request) -> Keys:
    return Keys(request.arrays_key, request.weighted_by)


def _as_from_the_app(reply: Reply) -> Message:
    reply.message.content = reply.body.records
    return reply.message
