"""All that we use of Flower beyond its public API. If a release moves any of it, this says so."""

import flwr
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from beer_flwr.errors import ConfigError

NEWEST_TESTED = "1.42"

try:
    from flwr.common.config import flatten_dict
    from flwr.common.constant import SUPERLINK_NODE_ID
    from flwr.common.serde import message_to_proto, recorddict_from_proto, recorddict_to_proto
    from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
    from flwr.server.compat.app_utils import start_update_client_manager_thread as connect_clients
    from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
    from flwr.supercore.object_ref import load_app
    from flwr.supercore.run import Run
    from flwr.supercore.task_identity import TaskIdentity
except ImportError as _error:
    raise ConfigError(
        f"this release of beer-flwr does not work with flwr {flwr.__version__}: {_error}. "
        f"Upgrade beer-flwr, or run `pip install 'flwr=={NEWEST_TESTED}.*'`."
    ) from _error

__all__ = [
    "MAIN_PARAMS_RECORD",
    "SUPERLINK_NODE_ID",
    "Run",
    "connect_clients",
    "flatten_dict",
    "load_app",
]

RUN_ID = 1  # outside Flower's runtimes
_PROTOBUF_LIMIT = 2**30


def encode_records(records: RecordDict) -> bytes:
    return recorddict_to_proto(records).SerializeToString()


def decode_records(data: bytes) -> RecordDict:
    return recorddict_from_proto(RecordDictProto.FromString(data))


def encoded_size(message: Message) -> int:
    """The bytes of a message as protobuf, or of its arrays if it is too large for that."""
    records = message.content.array_records.values() if message.has_content() else ()
    arrays = sum(record.count_bytes() for record in records)
    return arrays if arrays > _PROTOBUF_LIMIT else message_to_proto(message).ByteSize()


def name_message(message: Message, identifier: str) -> None:
    vars(message.metadata)["_message_id"] = identifier


def act_as_server() -> None:
    """Lets this process make a Message outside Flower's runtimes."""
    TaskIdentity.run_id = TaskIdentity.task_id = RUN_ID
    TaskIdentity.node_id = SUPERLINK_NODE_ID


def has_client_fn(app: ClientApp) -> bool:
    return getattr(app, "_call", None) is not None


def has_handler(app: ClientApp, message_type: str) -> bool:
    name = message_type if "." in message_type else f"{message_type}.default"
    return name in app._registered_funcs
