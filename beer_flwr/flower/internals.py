"""All that we use of Flower beyond its public API. If a release moves any of it, this says so."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import flwr
from flwr.app import DEFAULT_TTL, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp

from beer_flwr.errors import ConfigError

NEWEST_TESTED = "1.42"


def _moved(error: Exception) -> ConfigError:
    return ConfigError(
        f"this release of beer-flwr does not work with flwr {flwr.__version__}: {error}. "
        f"Upgrade beer-flwr, or run `pip install 'flwr=={NEWEST_TESTED}.*'`."
    )


try:
    from flwr.common.config import flatten_dict
    from flwr.common.constant import SUPERLINK_NODE_ID
    from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
    from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
    from flwr.server.workflow import DefaultWorkflow
    from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
    from flwr.serverapp import server_app
    from flwr.serverapp.strategy import strategy_utils
    from flwr.supercore.object_ref import load_app
    from flwr.supercore.run import Run
    from flwr.supercore.task_identity import TaskIdentity

    for _owner, _names in (
        (ClientApp(), ("_call", "_registered_funcs", "_mods")),
        (DefaultWorkflow(), ("fit_workflow", "evaluate_workflow")),
        (server_app, ("start_grid",)),
        (strategy_utils, ("sleep",)),
        (Run, ("create_empty",)),
    ):
        for _name in _names:
            getattr(_owner, _name)
except (ImportError, AttributeError) as _error:
    raise _moved(_error) from _error

__all__ = ["MAIN_PARAMS_RECORD", "SUPERLINK_NODE_ID", "Run", "flatten_dict", "load_app"]


def encode_records(records: RecordDict) -> bytes:
    return recorddict_to_proto(records).SerializeToString()


def decode_records(data: bytes) -> RecordDict:
    return recorddict_from_proto(RecordDictProto.FromString(data))


def encoded_size(records: RecordDict) -> int:
    return recorddict_to_proto(records).ByteSize()


def message_to(node: int, run: int, kind: str, content: RecordDict, group: str = "") -> Message:
    """By the one constructor that works outside Flower's runtimes."""
    metadata = Metadata(
        run_id=run,
        message_id="",
        src_node_id=SUPERLINK_NODE_ID,
        dst_node_id=node,
        reply_to_message_id="",
        group_id=group,
        created_at=time.time(),
        ttl=DEFAULT_TTL,
        message_type=kind,
    )
    message: Message = Message(content=content, metadata=metadata)  # type: ignore[call-overload]
    return message


def name_message(message: Message, identifier: str) -> None:
    vars(message.metadata)["_message_id"] = identifier


def act_as_server(run: int) -> None:
    """Without it, a strategy cannot make a Message."""
    TaskIdentity.run_id = TaskIdentity.task_id = run
    TaskIdentity.node_id = SUPERLINK_NODE_ID


def has_client_fn(app: ClientApp) -> bool:
    return app._call is not None


def has_handler(app: ClientApp, message_type: str) -> bool:
    name = message_type if "." in message_type else f"{message_type}.default"
    return name in app._registered_funcs


def share_handlers(wrapper: ClientApp, inner: ClientApp) -> None:
    """Whatever is registered on the wrapper then belongs to the inner app."""
    wrapper._registered_funcs, wrapper._mods = inner._registered_funcs, inner._mods
    vars(wrapper)["lifespan"] = inner.lifespan


def custom_workflow(workflow: DefaultWorkflow) -> object | None:
    """The first of its parts that is not Flower's default."""
    usual = vars(DefaultWorkflow())
    return next((part for key, part in vars(workflow).items() if part != usual.get(key)), None)


@contextmanager
def without_a_runtime(
    server_fn: Callable[..., Any], workflow: Callable[..., None], wait: Callable[[float], None]
) -> Iterator[None]:
    """These stand in for the server of a `server_fn`, DefaultWorkflow, and waiting for nodes."""
    with (
        patch.object(server_app, "start_grid", server_fn),
        patch.object(DefaultWorkflow, "__call__", workflow),
        patch.object(strategy_utils, "sleep", wait),
    ):
        yield
