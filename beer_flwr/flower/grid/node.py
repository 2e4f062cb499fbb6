"""A node's end of a BeerGrid: it rebuilds the model for the app, and compresses the app's reply."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict

from beer_flwr.core.compressors import LOWRANK
from beer_flwr.core.layout import Vector
from beer_flwr.core.step.statistics import fragile_tensors
from beer_flwr.flower.arrays import from_record
from beer_flwr.flower.grid import coding
from beer_flwr.flower.grid.coding import ANSWER, ORDER, Coder, Floats, Outline
from beer_flwr.flower.grid.shares import lowrank_for
from beer_flwr.flower.node_state import NodeState


@dataclass
class Memory:
    """A node's state after the order numbered `serial`. The letters are those of coding.py."""

    coder: Coder
    outline: Outline  # of the last model that came whole
    model: Vector  # h
    backlog: Vector  # e
    estimate: Vector  # g
    serial: int = 0


def answer(
    app: Callable[[Message, Context], Message], message: Message, context: Context, state: NodeState
) -> Message:
    """The state changes only if the app succeeds, since only then does the server's copy."""
    message, content = copy.copy(message), RecordDict(dict(message.content))
    order = coding.head_of(content, ORDER)
    head, rest = coding.make_head(serial=order["serial"]), content.array_records[order["key"]]
    if "after" in order:
        memory = state.load(Memory)
        if not memory or memory.serial != order["after"]:
            head["lost"] = True
            return Message(RecordDict({ANSWER: head}), reply_to=message)
        if "step" in order:
            memory.model -= memory.coder.decode(order["step"], order["step-compressor"])
        # Training from where the backlog will take the model keeps it from being learned twice.
        given = memory.model - coding.AHEAD * ("compressor" in order) * memory.backlog
        outline, arrays = order.get("outline", memory.outline), memory.coder.layout.views(given)
        content[order["key"]] = coding.joined(outline, arrays, rest)
        given = memory.coder.layout.flatten(
            from_record(content.array_records[order["key"]], strict=False)
        )
    else:
        whole = Floats.of(rest, lambda name, _: name not in order.get("integers", ()))
        given = whole.vector
        memory = Memory(Coder(whole.layout), whole.outline, given, 0 * given, 0 * given)

    message.content = content
    reply = app(message, context)
    if not isinstance(reply, Message) or reply.has_error():
        return reply
    reply.content = RecordDict(dict(reply.content))  # the app may keep the one that it returned
    if "compressor" in order:
        head.update(_compress(reply.content, given, memory, order))
    reply.content[ANSWER], memory.serial = head, order["serial"]
    state.save(memory)
    return reply


def _compress(content: RecordDict, given: Vector, memory: Memory, order: Any) -> Any:
    """Takes the trained model out of a reply, and returns the fields that stand for it."""
    coder, layout, before = memory.coder, memory.coder.layout, memory.coder.layout.views(given)
    for key, record in content.array_records.items():
        returned = Floats.of(
            record, lambda name, a: name in before and before[name].shape == a.shape
        )
        update = given - layout.flatten(before | returned.arrays)
        length = _norm(update)
        # Arrays that are nearer to zero than to the model are something else, such as a gradient.
        # An app that is sent steps has answered with updates, so there it takes more to tell.
        if not returned.arrays or not length <= (2 if "after" in order else 1.001) * _norm(
            returned.vector
        ):
            continue
        if (compressor := order["compressor"]) == LOWRANK:
            compressor = lowrank_for(layout, update, order["held-back"])
        coder.observe(memory.model, update)
        state = memory.backlog, memory.estimate, coding.AHEAD
        exact = fragile_tensors(layout, memory.model, update, *state)
        memory.backlog += update
        payload = coder.encode(memory.backlog - memory.estimate, compressor, exact)
        news = coder.decode(payload, compressor)
        memory.backlog -= (sent := memory.estimate + news)
        memory.estimate += coding.BETA * news
        scale = min(1.0, length / (_norm(sent) or 1))
        content[key] = returned.rest
        outline = {} if returned.outline == memory.outline else {"outline": returned.outline}
        return {"key": key, "update": payload, "scale": scale, "compressor": compressor, **outline}
    return {}


def _norm(vector: Vector) -> float:
    return float(np.sqrt(np.einsum("i,i", vector, vector, dtype=np.float64)))
