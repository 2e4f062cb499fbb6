"""The client side inside Flower: a ClientApp around the user's, which makes it a BEER node."""

from dataclasses import replace

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from beer_flwr.core.layout import Role
from beer_flwr.errors import BeerError, ConfigError, DivergedError
from beer_flwr.flower import internals, messages
from beer_flwr.flower.app import App, Request
from beer_flwr.flower.arrays import Arrays, from_record, to_record
from beer_flwr.flower.memory import Memory, Standing
from beer_flwr.flower.messages import (
    Answer,
    Body,
    Evaluate,
    Hello,
    Join,
    Keys,
    Stamp,
    Step,
)
from beer_flwr.flower.noise import is_mostly_noise
from beer_flwr.flower.server_step import STATE
from beer_flwr.flower.stepping import Stepping

_MEMORY = "beer.memory"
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
        internals.share_handlers(self, inner)

    def __call__(self, message: Message, context: Context) -> Message:
        if not message.has_content() or not messages.is_beer(message.content):
            return self.inner(message, context)
        # The app sees only its own state, and may do with it as it likes.
        saved = context.state.array_records.pop(_MEMORY, None)
        turn = _Turn(App(self.inner, context), message.metadata.message_type, saved)
        try:
            answer = turn.take(*messages.read_order(message.content))
        except DivergedError as error:
            answer = messages.write(Answer("diverged", str(error)))
        except BeerError as error:
            answer = messages.write(Answer("unusable", str(error)))
        finally:
            if turn.saved is not None:
                context.state[_MEMORY] = turn.saved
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
        if isinstance(order, Join | Step) and memory:
            standing = memory.standing
            if standing.join.session == order.session and order.serial <= standing.stamp.serial:
                # Training again would send another delta than the one that the node goes on from.
                repeated = order.serial == standing.stamp.serial
                return memory.answer if repeated else messages.write(_LOST)
        if isinstance(order, Join):
            return self._join(order, body)
        if not memory or memory.standing.stamp != order.after:
            return messages.write(_LOST)
        match order:
            case Step():
                return self._step(order, body, memory)
            case Evaluate():
                return self._evaluate(order, body, memory)
        return self._hand_in(memory)

    def _introduction(self) -> Answer:
        def number(key: str) -> int | None:
            text = str(self._app.context.node_config.get(key))
            return int(text) if text.isdecimal() else None

        return Answer(partition=number("partition-id"), partitions=number("num-partitions"))

    def _request(self, keys: Keys, body: Body) -> Request:
        return Request(self._message_type, body.records, keys.arrays, keys.weighted_by)

    def _train(
        self, keys: Keys | None, body: Body, standing: Standing, given: Arrays
    ) -> tuple[Arrays, Answer, RecordDict | None]:
        if not keys:
            standing.examples = 0
            return given, Answer(), None
        trained = self._app.train(self._request(keys, body), given, standing.kept)
        answer = Answer(kept=None if trained.kept == standing.kept else trained.kept)
        standing.examples, standing.kept = trained.examples, trained.kept
        return trained.arrays, answer, trained.records

    def _join(self, order: Join, body: Body) -> RecordDict:
        arrays, standing = (
            from_record(body.arrays),
            Standing(order, Stamp(order.serial), 0, order.kept),
        )
        memory = Memory(standing, order.schema.model(arrays))
        memory.optimizer = {STATE: arrays[STATE]} if STATE in arrays else {}
        given = memory.arrays(memory.model)
        memory.trained, answer, records = self._train(order.keys, body, standing, given)
        update = order.schema.gradient(given, memory.trained)  # an unfit node fails before it links
        answer = replace(answer, noisy=is_mostly_noise(update))
        return self._commit(memory, messages.write(answer, records=records))

    def _step(self, order: Step, body: Body, memory: Memory) -> RecordDict:
        standing, schema = memory.standing, memory.standing.join.schema
        recipe = order.recipe or standing.recipe
        assert recipe
        stepping = Stepping.of(memory, recipe, order.round - 1)
        if standing.unmixed and order.mix is None:  # a late call has put an older state back
            return messages.write(_LOST)
        if standing.unmixed and order.mix is not None:
            stepping.mix(order.mix, body.arrays)

        given = memory.arrays(stepping.begin(order, body.arrays))
        returned, head, records = memory.trained, Answer(), None
        if not returned:
            returned, head, records = self._train(order.keys, body, standing, given)
        parcel = stepping.publish(
            schema.layout.flatten(schema.gradient(given, returned)),
            schema.layout.flatten(returned, Role.BUFFER),
            float(np.float32(recipe.weight("", standing.examples))),
        )
        memory.model.frozen = {**memory.model.frozen, **schema.integers(returned)}
        memory.trained, memory.learned = {}, stepping.state()
        standing.recipe, standing.unmixed = recipe, True
        standing.stamp = Stamp.of(order.serial, parcel)
        answer = messages.write(head, {messages.OWN: messages.pack(parcel)}, records)
        return self._commit(memory, answer)

    def _evaluate(self, order: Evaluate, body: Body, memory: Memory) -> RecordDict:
        standing = memory.standing
        if order.mix is not None and standing.unmixed and standing.recipe:
            stepping = Stepping.of(memory, standing.recipe)
            stepping.mix(order.mix, body.arrays)
            memory.learned, standing.unmixed = stepping.state(), False
            self._commit(memory, memory.answer)
        final = from_record(body.arrays) if order.mix is None else {}
        arrays = memory.arrays(memory.model) | final
        arrays = {name: array for name, array in arrays.items() if name not in standing.kept}
        records = self._app.evaluate(self._request(order.keys, body), arrays)
        return messages.write(Answer(), records=records)

    def _hand_in(self, memory: Memory) -> RecordDict:
        standing = memory.standing
        assert standing.recipe
        integers = {name: memory.model.frozen[name] for name in standing.join.schema.names(None)}
        parcel = Stepping.of(memory, standing.recipe).hand_in()
        own = {messages.OWN: messages.pack(parcel)} if parcel else {}
        return messages.write(Answer(), {**to_record(integers), **own})

    def _commit(self, memory: Memory, answer: RecordDict) -> RecordDict:
        memory.answer = answer
        self.saved = memory.dump()
        return answer
