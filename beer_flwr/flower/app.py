"""Calling an unedited ClientApp of either API. Its own mods and lifespan run as they always do."""

import copy
import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, cast

from flwr.app import (
    DEFAULT_TTL,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MessageType,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.common import Code

from beer_flwr.errors import TaskError
from beer_flwr.flower import internals
from beer_flwr.flower.arrays import Arrays, by_shape, from_record, to_record

NUM_EXAMPLES = "num-examples"


@dataclass(frozen=True)
class Request:
    """What a strategy asks of a node, apart from the model, which goes under `arrays_key`."""

    message_type: str
    records: RecordDict
    arrays_key: str = "arrays"
    weighted_by: str = NUM_EXAMPLES

    @classmethod
    def of(cls, message: Message, weighted_by: str = NUM_EXAMPLES) -> "Request":
        key = next(iter(message.content.array_records), "arrays")
        return cls(message.metadata.message_type, without(message.content, key), key, weighted_by)

    @property
    def keys(self) -> tuple[str, str]:
        return self.arrays_key, self.weighted_by

    @property
    def config(self) -> ConfigRecord:
        return next(iter(self.records.config_records.values()), ConfigRecord())


@dataclass(frozen=True)
class Trained:
    """`arrays` has all of the model. Those that the app `kept` to itself are as they were."""

    arrays: Arrays
    records: RecordDict
    examples: float
    kept: list[str]


def without(content: RecordDict, *keys: str) -> RecordDict:
    return RecordDict({key: record for key, record in content.items() if key not in keys})


def model_in(message: Message) -> ArrayRecord:
    return next(iter(message.content.array_records.values()), ArrayRecord())


def metrics_of(records: RecordDict, *left_out: str) -> dict[str, Any]:
    merged = {k: v for record in records.metric_records.values() for k, v in record.items()}
    return {key: value for key, value in merged.items() if key not in left_out}


def examples_of(records: RecordDict, key: str) -> float:
    examples = metrics_of(records).get(key)
    if not isinstance(examples, int | float) or not 0 <= examples < math.inf:
        raise TaskError(
            f"the app's reply must have a count under {key!r} in its MetricRecord, as for FedAvg."
        )
    return examples


class App:
    """Replies come back in the form of the Message API, whichever API the app is written in."""

    def __init__(self, app: ClientApp, context: Context) -> None:
        self.context = context
        self._client_app = app
        self.is_legacy = internals.has_client_fn(app)

    def train(self, request: Request, model: Arrays, kept: Collection[str] = ()) -> Trained:
        """As under FedAvg, the app is not given the arrays that it has `kept` out of a reply."""
        given = {name: array for name, array in model.items() if name not in kept}
        reply = self._ask(request, given, "fit")
        if self.is_legacy:
            records = _modern_metrics(reply, "fitres", request.weighted_by)
            if records is None:
                raise TaskError("the app's client has no fit() method.")
            values = reply.array_records["fitres.parameters"].values()
            returned = by_shape([array.numpy() for array in values if array.data], given)
        elif len(reply.array_records) == 1:
            ((key, record),) = reply.array_records.items()
            returned, records = from_record(record), without(reply, key)
        else:
            raise TaskError("the app's reply must have exactly one ArrayRecord, as for FedAvg.")
        if not (examples := examples_of(records, request.weighted_by)):
            return Trained(model, records, 0, [*kept])  # whatever it returned counts for nothing
        if not returned:
            raise TaskError("the app's reply has no arrays.")
        return Trained(model | returned, records, examples, [n for n in model if n not in returned])

    def evaluate(self, request: Request, arrays: Arrays) -> RecordDict | None:
        """None if the app does not evaluate."""
        if not (self.is_legacy or internals.has_handler(self._client_app, request.message_type)):
            return None
        reply = self._ask(request, arrays, "evaluate")
        if self.is_legacy:
            return _modern_metrics(reply, "evaluateres", request.weighted_by)
        return reply

    def answer(self, message: Message) -> Message:
        """A NumPyClient's reply to a train or evaluate message of the Message API."""
        request, arrays = Request.of(message), from_record(model_in(message))
        if request.message_type == MessageType.EVALUATE:
            records = self.evaluate(request, arrays)
            return Message(records or Error(0, "it has no evaluate()"), reply_to=message)
        trained = self.train(request, arrays)
        model = to_record({n: a for n, a in trained.arrays.items() if n not in trained.kept})
        return Message(RecordDict({request.arrays_key: model, **trained.records}), reply_to=message)

    def own_arrays(self) -> Arrays:
        """What a NumPyClient's `get_parameters` returns, if it has one."""
        if not self.is_legacy:
            return {}
        reply = self._call(
            "get_parameters", RecordDict({"getparametersins.config": ConfigRecord()})
        )
        record = reply.array_records["getparametersres.parameters"]
        return {name: array.numpy() for name, array in record.items() if array.data}

    def _ask(self, request: Request, arrays: Arrays, legacy_name: str) -> RecordDict:
        if self.is_legacy:
            content = RecordDict({f"{legacy_name}ins.parameters": to_record(arrays)})
            content[f"{legacy_name}ins.config"] = copy.deepcopy(request.config)
        else:
            content = RecordDict({request.arrays_key: to_record(arrays)})
            content.update(copy.deepcopy(request.records))  # the app may change what it is given
        return self._call(request.message_type, content, request.config.get("server-round", ""))

    def _call(self, message_type: str, content: RecordDict, group: object = "") -> RecordDict:
        message = _message_to(self.context, message_type, content, str(group))
        reply = self._client_app(message, self.context)
        if not isinstance(reply, Message):
            raise TaskError(f"the app's {message_type} handler must return a Message.")
        if reply.has_error():
            raise RuntimeError(f"the app replied with an error: {reply.error.reason}")
        return reply.content


def _message_to(node: Context, kind: str, content: RecordDict, group: str) -> Message:
    """By the one constructor that works outside a ServerApp."""
    server, now = internals.SUPERLINK_NODE_ID, time.time()
    metadata = Metadata(node.run_id, "", server, node.node_id, "", group, now, DEFAULT_TTL, kind)
    message: Message = Message(content=content, metadata=metadata)  # type: ignore[call-overload]
    return message


def _modern_metrics(reply: RecordDict, prefix: str, weighted_by: str) -> RecordDict | None:
    """None if the client lacks the method."""
    status = reply.config_records[f"{prefix}.status"]
    if status["code"] != Code.OK.value:
        if status["message"] == f"Client does not implement `{prefix.removesuffix('res')}`":
            return None
        raise RuntimeError(f"the app replied with an error: {status['message']!s}")
    own = reply.config_records[f"{prefix}.metrics"]
    metrics = {key: value for key, value in own.items() if type(value) in (int, float)}
    others = {key: value for key, value in own.items() if key not in metrics}
    metrics |= metrics_of(reply)
    metrics[weighted_by] = metrics.pop("num_examples")
    records = RecordDict({"metrics": MetricRecord(cast(Any, metrics))})
    if others:
        records["others"] = ConfigRecord(others)
    return records
