"""A node's side of a graph: it carries out the hub's orders, each wholly or not at all."""

import logging

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from beer_flwr.core.layout import Role
from beer_flwr.core.random import node_seed
from beer_flwr.core.step.closing import Closing
from beer_flwr.core.step.guard import ASIDE_ADVICE, CLIPPED_NEWS, Standing
from beer_flwr.core.step.links import Learner, Links, Neighbour
from beer_flwr.core.step.stages import sgd
from beer_flwr.errors import BeerError, DivergedError
from beer_flwr.flower.app import App, Request
from beer_flwr.flower.arrays import Arrays, from_record, to_record
from beer_flwr.flower.graph.messages import OWN, Answer, Order, pack, stamp, unpack
from beer_flwr.flower.node_state import NodeState
from beer_flwr.wire.parcels import Sizes, decode_snapshot, encode_delta, encode_mean, follow_delta

log = logging.getLogger(__name__)


class GraphNode:
    """All that a node knows between two messages. It is made from the order for its first step."""

    def __init__(self, order: Order, arrays: ArrayRecord) -> None:
        assert order.model and order.recipe
        (self._schema, seat, round_), self._kept = order.model, order.kept
        model, seeds = (
            self._schema.model(from_record(arrays, strict=False)),
            node_seed(order.recipe.seed, seat),
        )
        self._learner = Learner(
            order.recipe, self._schema.layout, model, seeds=seeds, round_=round_
        )
        self._neighbours: dict[str, Neighbour] = {}
        self.session, self.serial, self.stamp = order.session, 0, 0
        self.answer = RecordDict()  # to the step numbered `serial`
        self.unmixed = False  # it has published a round, and not yet heard the others' deltas of it

    def mix(self, senders: list[str], parcels: ArrayRecord) -> None:
        """A link without a delta is closed, and its flow dropped."""
        self._neighbours, self.unmixed = {name: self._neighbours[name] for name in senders}, False
        for name, neighbour in self._neighbours.items():
            delta = unpack(parcels[name], self._sizes(), "delta")
            follow_delta(neighbour.public, delta, self._learner.compressors)
        self._learner.mix(self._links())

    def step(self, app: App, request: Request, order: Order, parcels: ArrayRecord) -> None:
        schema, learner, model, given = (
            self._schema,
            self._learner,
            self._learner.model,
            self._arrays(),
        )
        recipe = learner.recipe = learner.guard.recipe = order.recipe or learner.recipe
        for name in order.links.keys() - self._neighbours.keys():
            snapshot = name in parcels and unpack(parcels[name], self._sizes(), "snapshot")
            public = (
                decode_snapshot(snapshot, learner.public) if snapshot else learner.public.snapshot()
            )
            self._neighbours[name] = Neighbour(0, public)
        self._neighbours = {name: self._neighbours[name] for name in order.links}
        for name, neighbour in self._neighbours.items():
            neighbour.weight = order.links[name]

        trained = app.train(request, given, self._kept)
        gradient = schema.layout.flatten(schema.gradient(given, trained.arrays))
        model.buffers = schema.layout.flatten(trained.arrays, Role.BUFFER)
        model.frozen = {**model.frozen, **schema.integers(trained.arrays)}
        weight = float(np.float32(recipe.weight("", trained.examples)))
        delta = learner.train(self._links(), gradient, weight, sgd(recipe.lr))
        if standing := learner.guard.standings.get(0):
            aside = f"is set aside for now. {ASIDE_ADVICE}"
            log.warning("this node %s", aside if standing is Standing.ASIDE else CLIPPED_NEWS)
        parcel = encode_delta(delta, learner.public.checksum(), pack_as=learner.compressors)
        self.serial, self.stamp = order.serial, stamp(order.serial, parcel)
        self._kept, self.unmixed = trained.kept, True
        self.answer = Answer(kept=trained.kept).write({OWN: pack(parcel)}, trained.records)

    def evaluate(self, app: App, request: Request, final: ArrayRecord) -> RecordDict:
        arrays = self._arrays() | from_record(final, strict=False)
        shared = {name: array for name, array in arrays.items() if name not in self._kept}
        return Answer().write(records=app.evaluate(request, shared))

    def hand_in(self) -> RecordDict:
        model, own = self._learner.model, self._learner.public
        mean = Closing(self._schema.layout).gather(model, float(own.weight), own.h, [])
        counters = to_record({name: model.frozen[name] for name in self._schema.names(None)})
        return Answer().write({**counters, OWN: pack(encode_mean(mean, 0))})

    def _arrays(self) -> Arrays:
        return self._schema.for_app(self._learner.model.named(self._schema.layout))

    def _links(self) -> Links:
        return Links.of(self._learner.public, list(self._neighbours.values()))

    def _sizes(self) -> Sizes:
        return Sizes(self._schema.layout, self._learner.recipe)


def answer(app: ClientApp, message: Message, context: Context, state: NodeState) -> Message:
    try:
        content = _carry_out(App(app, context), message, state)
    except BeerError as error:
        diverged = isinstance(error, DivergedError)
        content = Answer(failure="diverged" if diverged else "unusable", reason=str(error)).write()
    return Message(content, reply_to=message)


def _carry_out(app: App, message: Message, state: NodeState) -> RecordDict:
    order, arrays, records = Order.read(message.content)
    if order.kind == "hello":
        texts = (str(app.context.node_config.get(k)) for k in ("partition-id", "num-partitions"))
        partition, partitions = (int(text) if text.isdecimal() else None for text in texts)
        return Answer(partition=partition, partitions=partitions).write()
    node: GraphNode | None = state.load(GraphNode)
    is_old = node and node.session == order.session and order.serial <= node.serial
    if node and is_old and order.serial == node.serial:
        return node.answer  # training again would send another delta than the one it goes on from
    node = GraphNode(order, arrays) if order.model and not is_old else node
    misses_deltas = node and node.unmixed and order.kind == "step" and order.mix is None
    if not node or is_old or node.stamp != order.after or misses_deltas:
        return Answer(failure="lost", reason="it no longer holds its state").write()
    if order.kind == "collect":
        return node.hand_in()
    if order.mix is not None and node.unmixed:
        node.mix(order.mix, arrays)
    request = Request(message.metadata.message_type, records, *order.keys)
    if order.kind == "step":
        node.step(app, request, order, arrays)
    state.save(node)
    return node.answer if order.kind == "step" else node.evaluate(app, request, arrays)
