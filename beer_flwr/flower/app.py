"""Calling an unedited ClientApp of either API. Its own mods and lifespan run as they always do."""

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

from beer_flwr.core.layout import Array
from beer_flwr.errors import TaskError
from beer_flwr.flower import internals
from beer_flwr.flower.arrays import Arrays, by_position, by_shape, from_record, to_record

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


@dataclass(frozen=True)
class Trained:
    """A train reply: the whole model, the other records, and the number of examples.

    `withheld` names the arrays that the app has left out of its reply, as it does with a local
    head. In `arrays` those are unchanged.
    """

    arrays: Arrays
    records: RecordDict
    examples: float
    withheld: list[str]


def without(content: RecordDict, *keys: str) -> RecordDict:
    return RecordDict({key: record for key, record in content.items() if key not in keys})


def model_in(message: Message) -> ArrayRecord:
    return next(iter(message.content.array_records.values()), ArrayRecord())


def metrics_of(records: RecordDict, *left_out: str) -> dict[str, Any]:
    """The entries of all MetricRecords, less those that are named."""
    return {
        k: v for r in records.metric_records.values() for k, v in r.items() if k not in left_out
    }


class App:
    """A node's ClientApp. Its replies have the form of the Message API, whichever API it uses."""

    def __init__(self, client_app: ClientApp, context: Context) -> None:
        self._client_app, self.context = client_app, context
        self.is_legacy = internals.has_client_fn(client_app)

    def __call__(self, message: Message) -> Message:
        """Passes a strategy's message on, translated if the app is a NumPyClient."""
        key = next(iter(message.content.array_records), "")
        if not (self.is_legacy and key) or key.endswith("ins.parameters"):
            return self._handle(message)
        content = self._ask(Request.of(message), from_record(model_in(message)))
        return Message(content or Error(0, "it has no evaluate()"), reply_to=message)

    def train(self, request: Request, model: Arrays, withheld: Collection[str] = ()) -> Trained:
        """Has the app train. As under FedAvg, it is not given the arrays that it has withheld."""
        reply = self._ask(request, {n: array for n, array in model.items() if n not in withheld})
        if len(reply.array_records) != 1:
            raise TaskError("the app's reply must have exactly one ArrayRecord, as for FedAvg.")
        records = without(reply, *reply.array_records)
        examples = metrics_of(records).get(request.weighted_by)
        if not isinstance(examples, int | float) or not 0 <= examples < math.inf:
            raise TaskError(
                f"the app's reply must have a count under {request.weighted_by!r} in its "
                "MetricRecord, as for FedAvg."
            )
        if not examples:
            return Trained(model, records, 0, [*withheld])  # whatever it returned has no weight
        if not (returned := from_record(*reply.array_records.values())):
            raise TaskError("the app's reply has no arrays.")
        return Trained(model | returned, records, examples, [n for n in model if n not in returned])

    def evaluate(self, request: Request, arrays: Arrays) -> RecordDict:
        """The content of the app's reply, which is empty if it does not evaluate."""
        can = self.is_legacy or internals.has_handler(self._client_app, request.message_type)
        return self._ask(request, arrays) if can else RecordDict()

    def own_arrays(self) -> Arrays:
        """What a NumPyClient's `get_parameters` returns, if it has one."""
        content = {"getparametersins.config": ConfigRecord()}
        return by_position(_arrays(self._call("get_parameters", content))) if self.is_legacy else {}

    def _ask(self, request: Request, arrays: Arrays) -> RecordDict:
        """Sends the request and the arrays in the app's own API, and returns its reply."""
        config = next(iter(request.records.config_records.values()), ConfigRecord())
        kind, round_ = request.message_type, config.get("server-round", "")
        if not self.is_legacy:
            return self._call(
                kind, {request.arrays_key: to_record(arrays), **request.records}, round_
            )
        method = "evaluate" if kind == MessageType.EVALUATE else "fit"
        content = {f"{method}ins.parameters": to_record(arrays), f"{method}ins.config": config}
        return _translated(self._call(kind, content, round_), method, request, arrays)

    def _call(self, kind: str, content: dict[str, Any], group: object = "") -> RecordDict:
        ends = internals.SUPERLINK_NODE_ID, self.context.node_id
        # This is the one constructor that works outside a ServerApp.
        metadata = Metadata(
            self.context.run_id, "", *ends, "", str(group), time.time(), DEFAULT_TTL, kind
        )
        message = Message(content=RecordDict(content), metadata=metadata)  # type: ignore[call-overload]
        reply = self._handle(message)
        if reply.has_error():
            raise RuntimeError(f"the app replied with an error: {reply.error.reason}")
        return reply.content

    def _handle(self, message: Message) -> Message:
        reply = self._client_app(message, self.context)
        if not isinstance(reply, Message):
            kind = message.metadata.message_type
            raise TaskError(f"the app's {kind} handler must return a Message.")
        return reply


def _arrays(reply: RecordDict) -> list[Array]:
    """The list of arrays that a NumPyClient has returned."""
    return [a.numpy() for record in reply.array_records.values() for a in record.values() if a.data]


def _translated(reply: RecordDict, method: str, request: Request, given: Arrays) -> RecordDict:
    """A NumPyClient's reply in the form of the Message API. Empty if it has no `evaluate`."""
    status, own = (reply.config_records[f"{method}res.{key}"] for key in ("status", "metrics"))
    if status["message"] == "Client does not implement `fit`":
        raise TaskError("the app's client has no fit() method.")
    if status["message"] == "Client does not implement `evaluate`":
        return RecordDict()
    if status["code"] != Code.OK.value:
        raise RuntimeError(f"the app replied with an error: {status['message']!s}")
    metrics = {key: v for key, v in own.items() if type(v) in (int, float)} | metrics_of(reply)
    metrics[request.weighted_by] = metrics.pop("num_examples")
    content = RecordDict({"metrics": MetricRecord(cast(Any, metrics))})
    if others := {key: value for key, value in own.items() if type(value) not in (int, float)}:
        content["others"] = ConfigRecord(others)
    if method == "fit":  # FedAvg wants every array even from a client without examples
        arrays = by_shape(_arrays(reply), given) if metrics[request.weighted_by] else given
        content[request.arrays_key] = to_record(arrays)
    return content
