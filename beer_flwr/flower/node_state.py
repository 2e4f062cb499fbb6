"""What a wrapped app remembers between messages. Flower may start a new process for each."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import ConfigRecord, Context

KEY = "beer.memory"


class NodeState:
    """One object in Flower's `Context.state`, which never leaves the node.

    So it can be a pickle: nothing but this class writes what it loads.
    """

    def __init__(self, record: ConfigRecord) -> None:
        self._record: Any = record

    def load(self, kind: type) -> Any:
        """A copy of the object, or None unless it is of that kind."""
        memory = pickle.loads(self._record["pickle"]) if self._record else None
        return memory if isinstance(memory, kind) else None

    def save(self, memory: object) -> None:
        self._record["pickle"] = pickle.dumps(memory)


@contextmanager
def taken_from(context: Context) -> Iterator[NodeState]:
    """In this block the app sees only its own state, and may do with it as it likes."""
    record = context.state.config_records.pop(KEY, ConfigRecord())
    try:
        yield NodeState(record)
    finally:
        context.state[KEY] = record
