"""A node's end of a BeerGrid: it rebuilds the model for the app, and compresses the app's reply."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict

from beer_flwr.core.compressors import LOWRANK
from beer_flwr.core.layout import Vector
from beer_flwr.core.step.statistics import fragile_tensors
from beer_flwr.flower.app import App
from beer_flwr.flower.arrays import from_record
from beer_flwr.flower.grid import coding
from beer_flwr.flower.grid.coding import ANSWER, ORDER, SharedState, SplitRecord, VectorCodec
from beer_flwr.flower.grid.shares import lowrank_for


@dataclass
class NodeState(SharedState):
    """All that a node keeps between two messages."""

    backlog: Vector  # the `e` of coding.py


def answer(app: App, message: Message, state: Any) -> tuple[Message, NodeState | None]:
    """The app's reply, compressed, and the node's new state.

    There is no new state unless the app succeeds, since only then does the server's copy change.
    """
    message, content = copy.copy(message), RecordDict(dict(message.content))
    order = coding.head_of(content, ORDER)
    head, rest = coding.make_head(serial=order["serial"]), content.array_records[order["key"]]
    if "after" in order:
        if not isinstance(state, NodeState) or state.serial != order["after"]:
            head["lost"] = True
            return Message(RecordDict({ANSWER: head}), reply_to=message), None
        if "step" in order:
            state.model -= state.codec.decode(order["step"], order["step-compressor"])
        # Training from where the backlog will take the model keeps it from being learned twice.
        given = state.model - coding.AHEAD * ("compressor" in order) * state.backlog
        outline, layout = order.get("outline", state.outline), state.codec.layout
        record = content[order["key"]] = coding.joined(outline, layout.views(given), rest)
        given = layout.flatten(from_record(record, strict=False))  # as the app's types round it
    else:
        whole = SplitRecord.of(rest, lambda name, _: name not in order.get("integers", ()))
        given = whole.vector
        state = NodeState(VectorCodec(whole.layout), whole.outline, given, 0 * given, 0, 0 * given)

    message.content = content
    reply = app(message)
    if reply.has_error():
        return reply, None
    reply.content = RecordDict(dict(reply.content))  # the app may keep the one that it returned
    if "compressor" in order:
        head.update(_compress(reply.content, given, state, order))
    reply.content[ANSWER], state.serial = head, order["serial"]
    return reply, state


def _compress(content: RecordDict, given: Vector, state: NodeState, order: Any) -> Any:
    """Takes the trained model out of a reply, and returns the fields that stand for it."""
    codec, layout, before = state.codec, state.codec.layout, state.codec.layout.views(given)
    # Steps are sent only once the app has replied with an update, so the test below is then milder.
    slack = 2 if "after" in order else 1.001
    records = content.array_records
    for key in [order["key"]] if order["key"] in records else records:
        returned = SplitRecord.of(
            records[key], lambda name, a: name in before and before[name].shape == a.shape
        )
        update = given - layout.flatten(before | returned.arrays)
        length = _norm(update)
        # Arrays that are nearer to zero than to the model are something else, such as a gradient.
        if not (returned.arrays and length <= slack * _norm(returned.vector)):
            continue
        if (compressor := order["compressor"]) == LOWRANK:
            compressor = lowrank_for(layout, update, order["held-back"])
        codec.observe(state.model, update)
        exact = fragile_tensors(
            layout, state.model, update, state.backlog, state.estimate, coding.AHEAD
        )
        state.backlog += update
        payload = codec.encode(state.backlog - state.estimate, compressor, exact)
        news = codec.decode(payload, compressor)
        state.backlog -= (sent := state.estimate + news)
        state.estimate += coding.BETA * news
        scale = min(1.0, length / (_norm(sent) or 1))
        content[key] = returned.rest
        outline = {} if returned.outline == state.outline else {"outline": returned.outline}
        return {"key": key, "update": payload, "scale": scale, "compressor": compressor, **outline}
    return {}


def _norm(vector: Vector) -> float:
    return float(np.sqrt(np.einsum("i,i", vector, vector, dtype=np.float64)))
