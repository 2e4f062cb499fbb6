"""Calling an unedited ClientApp of either API. Its own mods and lifespan run as they always do."""

import copy
import math
import time
from dataclasses import dataclass

from flwr.app import (
    DEFAULT_TTL,
    ConfigRecord,
    Context,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.common import Code
from flwr.common.constant import SUPERLINK_NODE_ID

from beer_flwr.errors import TaskError
from beer_flwr.flower.arrays import Arrays, from_record, to_record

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
    def config(self) -> ConfigRecord:
        return next(iter(self.records.config_records.values()), ConfigRecord())


def without(content: RecordDict, *keys: str) -> RecordDict:
    return RecordDict({key: record for key, record in content.items() if key not in keys})


def metrics_of(records: RecordDict) -> dict[str, float]:
    return {
        key: value
        for record in records.metric_records.values()
        for key, value in record.items()
        if not isinstance(value, list)
    }


def examples_of(records: RecordDict, key: str) -> float:
    examples = metrics_of(records).get(key)
    if examples is None or not 0 <= examples < math.inf:
        raise TaskError(
            f"the app's reply must have a count under {key!r} in its MetricRecord, as for FedAvg."
        )
    return examples


class App:
    """Replies come back in the form of the Message API, whichever API the app is written in."""

    def __init__(self, app: ClientApp, context: Context) -> None:
        self.context = context
        self.client_app = app
        self.is_legacy = app._call is not None  # made from a `client_fn`

    def handles(self, message_type: str) -> bool:
        name = message_type if "." in message_type else f"{message_type}.default"
        return self.is_legacy or name in self.client_app._registered_funcs

    def train(self, request: Request, arrays: Arrays) -> tuple[Arrays, RecordDict]:
        """The arrays that the app returns, and the rest of its reply."""
        reply = self._ask(request, arrays, "fit")
        if self.is_legacy:
            records = _modern_metrics(reply, "fitres", request.weighted_by)
            if records is None:
                raise TaskError("the app's client has no fit() method.")
            # These arrays come by position, whatever their names were.
            values = reply.array_records["fitres.parameters"].values()
            returned = [array.numpy() for array in values if array.data]
            if len(returned) != len(arrays):
                raise TaskError(
                    f"fit() was given {len(arrays)} arrays but returned {len(returned)}."
                )
            return dict(zip(arrays, returned, strict=True)), records
        if len(reply.array_records) != 1:
            raise TaskError("the app's reply must have exactly one ArrayRecord, as for FedAvg.")
        ((key, record),) = reply.array_records.items()
        return from_record(record), without(reply, key)

    def evaluate(self, request: Request, arrays: Arrays) -> RecordDict | None:
        """None if the app does not evaluate."""
        if not self.handles(request.message_type):
            return None
        reply = self._ask(request, arrays, "evaluate")
        if self.is_legacy:
            return _modern_metrics(reply, "evaluateres", request.weighted_by)
        return reply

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
        # The one constructor of Message that works outside Flower's runtimes.
        metadata = Metadata(
            run_id=self.context.run_id,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=self.context.node_id,
            reply_to_message_id="",
            group_id=str(group),
            created_at=time.time(),
            ttl=DEFAULT_TTL,
            message_type=message_type,
        )
        reply = self.client_app(Message(content=content, metadata=metadata), self.context)  # type: ignore[call-overload]
        if not isinstance(reply, Message):
            raise TaskError(f"the app's {message_type} handler must return a Message.")
        if reply.has_error():
            raise RuntimeError(f"the app replied with an error: {reply.error.reason}")
        return reply.content


def _modern_metrics(reply: RecordDict, prefix: str, weighted_by: str) -> RecordDict | None:
    """None if the client lacks the method."""
    status = reply.config_records[f"{prefix}.status"]
    if status["code"] != Code.OK.value:
        if status["message"] == f"Client does not implement `{prefix.removesuffix('res')}`":
            return None
        raise RuntimeError(f"the app replied with an error: {status['message']!s}")
    own = reply.config_records[f"{prefix}.metrics"]
    metrics = {key: float(value) for key, value in own.items() if isinstance(value, int | float)}
    metrics |= metrics_of(reply)
    metrics[weighted_by] = metrics.pop("num_examples")
    return RecordDict({"metrics": MetricRecord({**metrics})})
