"""A node's side of a graph. It carries out each of the hub's instructions wholly or not at all."""

import logging

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from beer_flwr.core.layout import Role
from beer_flwr.core.random import node_seed
from beer_flwr.core.step.closing import Closing
from beer_flwr.core.step.guard import ASIDE_ADVICE, CLIPPED_NEWS, Standing
from beer_flwr.core.step.links import Learner, Links, Neighbour
from beer_flwr.core.step.stages import sgd
from beer_flwr.errors import BeerError, DivergedError
from beer_flwr.flower.app import App, Request
from beer_flwr.flower.arrays import from_record, to_record
from beer_flwr.flower.graph.messages import OWN, Instruction, Response, pack, stamp, unpack
from beer_flwr.wire.parcels import Sizes, decode_snapshot, encode_delta, encode_mean, follow_delta

log = logging.getLogger(__name__)


class GraphNode:
    """All that a node knows between two messages. It is made from its first step's instruction."""

    def __init__(self, first: Instruction, arrays: ArrayRecord) -> None:
        assert first.model and first.recipe
        self._schema, position, round_ = first.model
        model = self._schema.model(from_record(arrays, strict=False))
        seeds = node_seed(first.recipe.seed, position)
        self._learner = Learner(
            first.recipe, self._schema.layout, model, seeds=seeds, round_=round_
        )
        self._neighbours: dict[str, Neighbour] = {}
        self._withheld = first.withheld
        self.session, self.serial = first.session, 0
        self.stamp: int | None = None
        self.reply = RecordDict()  # to the step numbered `serial`
        self.unmixed = False  # it has published a round, and not yet had the others' deltas of it

    def mix(self, parcels: ArrayRecord) -> None:
        """Applies the neighbours' deltas. A link without one is closed, and its flow dropped."""
        self._neighbours = {name: n for name, n in self._neighbours.items() if name in parcels}
        sizes, self.unmixed = Sizes(self._schema.layout, self._learner.recipe), False
        for name, neighbour in self._neighbours.items():
            delta = unpack(parcels[name], sizes, "delta")
            follow_delta(neighbour.public, delta, self._learner.compressors)
        self._learner.mix(self._links())

    def step(self, app: App, request: Request, head: Instruction, parcels: ArrayRecord) -> None:
        """Takes on the instruction's links, has the app train, and makes the `reply`."""
        schema, learner, model = self._schema, self._learner, self._learner.model
        recipe = learner.recipe = learner.guard.recipe = head.recipe or learner.recipe
        self._neighbours = {
            n: self._neighbours.get(n) or self._open(n, parcels) for n in head.links
        }
        for name, neighbour in self._neighbours.items():
            neighbour.weight = head.links[name]

        given = schema.for_app(model.named(schema.layout))
        trained = app.train(request, given, self._withheld)
        gradient = schema.layout.flatten(schema.gradient(given, trained.arrays))
        model.buffers = schema.layout.flatten(trained.arrays, Role.BUFFER)
        model.frozen = {**model.frozen, **schema.integers(trained.arrays)}
        weight = float(np.float32(recipe.weight("", trained.examples)))
        delta = learner.train(self._links(), gradient, weight, sgd(recipe.lr))
        if standing := learner.guard.standings.get(0):
            aside = f"is set aside for now. {ASIDE_ADVICE}"
            log.warning("this node %s", aside if standing is Standing.ASIDE else CLIPPED_NEWS)

        parcel = encode_delta(delta, learner.public.checksum(), pack_as=learner.compressors)
        self.serial, self.stamp = head.serial, stamp(head.serial, parcel)
        self._withheld, self.unmixed = trained.withheld, True
        self.reply = Response(withheld=trained.withheld).write({OWN: pack(parcel)}, trained.records)

    def evaluate(self, app: App, request: Request, final: ArrayRecord) -> RecordDict:
        """Has the app evaluate the node's model, with the arrays of `final` in place of its own."""
        arrays = self._learner.model.named(self._schema.layout) | from_record(final, strict=False)
        given = self._schema.for_app(arrays, without=self._withheld)
        return Response().write(records=app.evaluate(request, given))

    def hand_in(self) -> RecordDict:
        """The node's model, compressed against its public copy, and its integer arrays."""
        model, own = self._learner.model, self._learner.public
        mean = Closing(self._schema.layout).gather(model, float(own.weight), own.h, [])
        counters = to_record({name: model.frozen[name] for name in self._schema.names(None)})
        return Response().write({**counters, OWN: pack(encode_mean(mean, 0))})

    def _open(self, name: str, parcels: ArrayRecord) -> Neighbour:
        """A new link. Without a snapshot, the neighbour begins with this node's model."""
        own, sizes = self._learner.public, Sizes(self._schema.layout, self._learner.recipe)
        snapshot = name in parcels and unpack(parcels[name], sizes, "snapshot")
        return Neighbour(0, decode_snapshot(snapshot, own) if snapshot else own.snapshot())

    def _links(self) -> Links:
        return Links.of(self._learner.public, list(self._neighbours.values()))


def answer(app: App, message: Message, state: object) -> tuple[Message, GraphNode | None]:
    """The reply to an instruction, and the node's new state if that has changed."""
    try:
        content, node = _carry_out(app, message, state if isinstance(state, GraphNode) else None)
    except BeerError as error:
        diverged = isinstance(error, DivergedError)
        response = Response(failure="diverged" if diverged else "unusable", reason=str(error))
        content, node = response.write(), None
    return Message(content, reply_to=message), node


def _carry_out(
    app: App, message: Message, node: GraphNode | None
) -> tuple[RecordDict, GraphNode | None]:
    """The content of the reply to an instruction, and the node if its state has changed."""
    head, arrays, records = Instruction.read(message.content)
    if head.kind == "hello":
        texts = (str(app.context.node_config.get(k)) for k in ("partition-id", "num-partitions"))
        partition, partitions = (int(text) if text.isdecimal() else None for text in texts)
        return Response(partition=partition, partitions=partitions).write(), None
    lost = Response(failure="lost", reason="it no longer holds its state")
    if node and node.session == head.session and head.serial <= node.serial:
        # Training again would send another delta than the one that the node goes on from.
        return node.reply if head.serial == node.serial else lost.write(), None
    node = GraphNode(head, arrays) if head.model else node
    misses_deltas = node and node.unmixed and head.kind == "step" and not head.mix
    if not node or node.stamp != head.after or misses_deltas:
        return lost.write(), None
    if head.kind == "collect":
        return node.hand_in(), None
    if head.mix and node.unmixed:
        node.mix(arrays)
    request = Request(message.metadata.message_type, records, *head.keys)
    if head.kind == "evaluate":
        return node.evaluate(app, request, arrays), node
    node.step(app, request, head, arrays)
    return node.reply, node
