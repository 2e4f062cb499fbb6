"""A relay's state on disk: the newest plan, and the membership that the coordinator announced."""

import json
from pathlib import Path

from google.protobuf import json_format

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.storage import read_versioned, write_atomically
from beer_flwr.wire import beer_pb2 as pb

FORMAT = 1


class RelayStore:
    def __init__(self, folder: Path, bundle: Bundle) -> None:
        self._path = folder / "relay.json"
        self._bundle = bundle
        self._owner = f"{bundle.name} of fleet {bundle.manifest.fleet}"

    def load(self) -> pb.RelayState:
        """The stored state, with the bundle's plan if that is newer than the stored one."""
        state = pb.RelayState()
        if self._path.exists():
            document = read_versioned(self._path, FORMAT)
            if document.get("owner") != self._owner:
                raise ConfigError(
                    f"{self._path} is the state of {document.get('owner')}, "
                    f"not of {self._owner}. Use another --state."
                )
            try:
                json_format.ParseDict(document["state"], state)
            except (json_format.ParseError, KeyError):
                raise ConfigError(f"{self._path} is damaged. Restore it from a copy.") from None
        plan = self._bundle.plan()
        if plan.revision > state.plan.revision:
            state.plan.CopyFrom(plan)
        if state.membership.run != state.plan.run:
            state.ClearField("membership")
        return state

    def save(self, state: pb.RelayState) -> None:
        content = json_format.MessageToDict(state, preserving_proto_field_name=True)
        document = {"format": FORMAT, "owner": self._owner, "state": content}
        write_atomically(self._path, json.dumps(document).encode())
