"""The client side inside Flower: a ClientApp around the user's, which makes it a BEER node."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from beer_flwr.core.layout import Role
from beer_flwr.core.links import Neighbour, Neighbours, checksum
from beer_flwr.core.step import Learner, sgd
from beer_flwr.errors import BeerError, ConfigError, DivergedError
from beer_flwr.flower import messages
from beer_flwr.flower.app import App, Request, examples_of
from beer_flwr.flower.arrays import from_record, to_record
from beer_flwr.flower.memory import Memory
from beer_flwr.flower.messages import Answer, Body, Collect, Evaluate, Hello, Join, Keys, Step
from beer_flwr.wire.codec import decode_vector
from beer_flwr.wire.parcels import Sizes, decode_delta, encode_delta

_STATE = "beer.memory"
_LOST = Answer("lost", "it no longer holds its state")


def wrap(app: ClientApp) -> ClientApp:
    """`app` as a BEER node for BeerStrategy. Messages of any other strategy reach it untouched."""
    if not isinstance(app, ClientApp):
        raise ConfigError(
            f"wrap() takes a ClientApp, not {app!r:.60}. "
            "For a client_fn, write wrap(ClientApp(client_fn))."
        )
    return BeerApp(unwrap(app))


def unwrap(app: ClientApp) -> ClientApp:
    return app.inner if isinstance(app, BeerApp) else app


class BeerApp(ClientApp):
    def __init__(self, inner: ClientApp) -> None:
        super().__init__()
        self.inner = inner
        # A handler that is registered after wrapping still belongs to the app.
        self._registered_funcs, self._mods = inner._registered_funcs, inner._mods
        vars(self)["lifespan"] = inner.lifespan

    def __call__(self, message: Message, context: Context) -> Message:
        if not message.has_content() or not messages.is_beer(message.content):
            return self.inner(message, context)
        # The app sees only its own state, and may do with it as it likes.
        saved = context.state.array_records.pop(_STATE, None)
        turn = _Turn(App(self.inner, context), message.metadata.message_type, saved)
        try:
            answer = turn.take(*messages.read_order(message.content))
        except DivergedError as error:
            answer = messages.write(Answer("diverged", str(error)))
        except BeerError as error:
            answer = messages.write(Answer("unusable", str(error)))
        finally:
            if turn.saved is not None:
                context.state[_STATE] = turn.saved
        return Message(answer, reply_to=message)


class _Turn:
    """One order. `saved` is replaced as the very last act, so an order is done wholly or not."""

    def __init__(self, app: App, message_type: str, saved: ArrayRecord | None) -> None:
        self.saved = saved
        self._app = app
        self._message_type = message_type

    def take(self, order: messages.Order, body: Body) -> RecordDict:
        if isinstance(order, Hello):
            return messages.write(self._introduction())
        memory = None if self.saved is None else Memory.load(self.saved)
        if isinstance(order, Join | Step) and memory and memory.join.session == order.session:
            if order.serial == memory.join.serial:
                return memory.answer  # training again would send a delta that `h` never saw
            if order.serial < memory.join.serial:
                return messages.write(_LOST)  # overtaken, so nobody is waiting for this
        match order:
            case Join():
                return self._join(order, body)
            case Step() if memory and memory.stamp == order.after:
                return self._step(order, body, memory)
            case Evaluate() if memory:
                arrays = memory.arrays() | from_record(body.arrays)
                records = self._app.evaluate(self._request(order.keys, body), arrays)
                return messages.write(Answer(), records=records)
            case Collect() if memory and memory.stamp == order.after:
                schema = memory.join.schema
                named = memory.model.named(schema.layout)
                changing = schema.names(Role.TRAINED, Role.BUFFER, None)
                return messages.write(Answer(), to_record({name: named[name] for name in changing}))
        return messages.write(_LOST)

    def _introduction(self) -> Answer:
        def number(key: str) -> int | None:
            text = str(self._app.context.node_config.get(key))
            return int(text) if text.isdecimal() else None

        return Answer(partition=number("partition-id"), partitions=number("num-partitions"))

    def _request(self, keys: Keys, body: Body) -> Request:
        return Request(self._message_type, body.records, keys.arrays, keys.weighted_by)

    def _join(self, order: Join, body: Body) -> RecordDict:
        memory = Memory(order, order.schema.model(from_record(body.arrays)))
        given = memory.arrays()
        memory.trained, records = self._app.train(self._request(order.keys, body), given)
        order.schema.gradient(given, memory.trained)  # an unfit node fails before it gets links
        examples_of(records, order.keys.weighted_by)
        return self._commit(memory, order.serial, messages.write(Answer(), records=records))

    def _step(self, order: Step, body: Body, memory: Memory) -> RecordDict:
        schema, recipe = memory.join.schema, order.recipe
        learner = memory.learner(recipe, order.round - 1)
        memory.neighbours = _neighbours(order, body, memory, learner)

        given = memory.arrays()
        returned, records = memory.trained, None
        if not returned:
            returned, records = self._app.train(self._request(order.keys, body), given)
        gradient = schema.layout.flatten(schema.gradient(given, returned))
        gradient *= np.float32(order.weight)
        memory.model.buffers = schema.layout.flatten(returned, Role.BUFFER)
        memory.model.frozen = {**memory.model.frozen, **schema.integers(returned)}

        lr = recipe.base_lr(1.0) * recipe.lr_factor(order.round)
        delta = learner.train(Neighbours(memory.neighbours.values()), gradient, sgd(lr))
        memory.keep(learner)
        crc, compressor = checksum(learner.h, learner.g), learner.compressors.training
        parcel = messages.pack(encode_delta(delta, crc, pack_as=compressor))
        answer = messages.write(Answer(), {messages.OWN: parcel}, records)
        return self._commit(memory, order.serial, answer)

    def _commit(self, memory: Memory, serial: int, answer: RecordDict) -> RecordDict:
        self.saved = memory.dump(serial, answer)
        return answer


def _neighbours(order: Step, body: Body, memory: Memory, learner: Learner) -> dict[str, Neighbour]:
    """The links of this round. One that the order leaves out is closed, and its flow dropped."""
    sizes = Sizes(memory.join.schema.layout, order.recipe)
    neighbours, compressor = {}, learner.compressors.training
    for link, weight in order.links.items():
        parcel = messages.unpack(body.arrays[link], sizes) if link in body.arrays else None
        if parcel and parcel.header.HasField("delta"):
            neighbour = memory.neighbours[link]
            neighbour.absorb(decode_delta(parcel, compressor), compressor)
            neighbour.weight = weight
        else:
            own = (learner.h, learner.g, learner.public_buffers)
            h, g, buffers = map(decode_vector, parcel.parts) if parcel else map(np.copy, own)
            g = g if g.size else np.zeros_like(learner.g)
            neighbour = Neighbour(weight, learner.round, h, g, buffers)
        neighbours[link] = neighbour
    return neighbours
