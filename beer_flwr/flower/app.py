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

from beer_flwr.core.layout import Array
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
    """A train reply. `arrays` is the whole model, in which the `withheld` ones are unchanged.

    An app withholds an array by leaving it out of its reply, as it does with a local head.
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
        keys = [*message.content.array_records]
        if not (self.is_legacy and keys) or keys[0].endswith("ins.parameters"):
            return self._client_app(message, self.context)
        request, arrays = Request.of(message), from_record(model_in(message))
        if request.message_type == MessageType.EVALUATE:
            records = self.evaluate(request, arrays)
            return Message(records or Error(0, "it has no evaluate()"), reply_to=message)
        trained = self.train(request, arrays)
        model = to_record({n: a for n, a in trained.arrays.items() if n not in trained.withheld})
        return Message(RecordDict({request.arrays_key: model, **trained.records}), reply_to=message)

    def train(self, request: Request, model: Arrays, withheld: Collection[str] = ()) -> Trained:
        """As under FedAvg, the app is not given the arrays that it has `withheld` from a reply."""
        reply = self._ask(request, {n: array for n, array in model.items() if n not in withheld})
        if reply is None:
            raise TaskError("the app's client has no fit() method.")
        if len(reply.array_records) != 1:
            raise TaskError("the app's reply must have exactly one ArrayRecord, as for FedAvg.")
        ((key, record),) = reply.array_records.items()
        returned, records = from_record(record), without(reply, key)
        examples = metrics_of(records).get(request.weighted_by)
        if not isinstance(examples, int | float) or not 0 <= examples < math.inf:
            raise TaskError(
                f"the app's reply must have a count under {request.weighted_by!r} in its "
                "MetricRecord, as for FedAvg."
            )
        if not examples:
            return Trained(model, records, 0, [*withheld])  # whatever it returned has no weight
        if not returned:
            raise TaskError("the app's reply has no arrays.")
        return Trained(model | returned, records, examples, [n for n in model if n not in returned])

    def evaluate(self, request: Request, arrays: Arrays) -> RecordDict | None:
        """The content of the app's reply, or None if it does not evaluate."""
        can = self.is_legacy or internals.has_handler(self._client_app, request.message_type)
        return self._ask(request, arrays) if can else None

    def own_arrays(self) -> Arrays:
        """What a NumPyClient's `get_parameters` returns, if it has one."""
        content = RecordDict({"getparametersins.config": ConfigRecord()})
        reply = self._call("get_parameters", content) if self.is_legacy else RecordDict()
        return {str(i): array for i, array in enumerate(_parameters(reply))}

    def _ask(self, request: Request, arrays: Arrays) -> RecordDict | None:
        """The content of the app's reply, or None if a NumPyClient lacks the method."""
        request = copy.deepcopy(request)  # the app may change what it is given
        kind, round_ = request.message_type, request.config.get("server-round", "")
        if not self.is_legacy:
            content = RecordDict({request.arrays_key: to_record(arrays), **request.records})
            return self._call(kind, content, round_)
        method = "evaluate" if kind == MessageType.EVALUATE else "fit"
        content = RecordDict(
            {f"{method}ins.parameters": to_record(arrays), f"{method}ins.config": request.config}
        )
        return _translated(self._call(kind, content, round_), method, request, arrays)

    def _call(self, kind: str, content: RecordDict, group: object = "") -> RecordDict:
        ends = internals.SUPERLINK_NODE_ID, self.context.node_id
        # This is the one constructor that works outside a ServerApp.
        metadata = Metadata(
            self.context.run_id, "", *ends, "", str(group), time.time(), DEFAULT_TTL, kind
        )
        message = Message(content=content, metadata=metadata)  # type: ignore[call-overload]
        reply = self._client_app(message, self.context)
        if not isinstance(reply, Message):
            raise TaskError(f"the app's {kind} handler must return a Message.")
        if reply.has_error():
            raise RuntimeError(f"the app replied with an error: {reply.error.reason}")
        return reply.content


def _parameters(reply: RecordDict) -> list[Array]:
    """The list of arrays that a NumPyClient has returned."""
    return [a.numpy() for record in reply.array_records.values() for a in record.values() if a.data]


def _translated(
    reply: RecordDict, method: str, request: Request, given: Arrays
) -> RecordDict | None:
    """A NumPyClient's reply in the form of the Message API. None if it lacks the method."""
    status, own = (reply.config_records[f"{method}res.{key}"] for key in ("status", "metrics"))
    if status["message"] == f"Client does not implement `{method}`":
        return None
    if status["code"] != Code.OK.value:
        raise RuntimeError(f"the app replied with an error: {status['message']!s}")
    metrics = {key: v for key, v in own.items() if type(v) in (int, float)} | metrics_of(reply)
    metrics[request.weighted_by] = metrics.pop("num_examples")
    content = RecordDict({"metrics": MetricRecord(cast(Any, metrics))})
    if others := {key: value for key, value in own.items() if type(value) not in (int, float)}:
        content["others"] = ConfigRecord(others)
    if method == "fit":
        content[request.arrays_key] = to_record(by_shape(_parameters(reply), given))
    return content
