"""A fleet made for one case: its authority, its addresses and the subject's bundle."""

import json
import random
import secrets
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from beer_flwr.errors import ConfigError
from beer_flwr.fleet import bundle as files
from beer_flwr.fleet.bundle import Bundle, Manifest, RelayAddress
from beer_flwr.fleet.certificates import KeyPair, issue, new_authority
from beer_flwr.protocol.identity import Role

# Below the ports of outgoing connections, one of which might take a port before the subject does.
_PORTS = range(20_000, 32_000)
_ports: Iterator[int] = cycle(random.SystemRandom().sample(_PORTS, len(_PORTS)))


def _free_address() -> str:
    for _ in _PORTS:
        port = next(_ports)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise ConfigError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free on 127.0.0.1.")


class Stage:
    def __init__(self, folder: Path, relays: int) -> None:
        self.folder = folder
        self.bundle = folder / "bundle"
        self.fleet = secrets.token_hex(6)
        self.authority = new_authority(self.fleet)
        self.relays = [
            RelayAddress(name=f"relay-{i}", address=_free_address()) for i in range(relays)
        ]
        self._keys: dict[tuple[str, Role], KeyPair] = {}
        self._written: dict[str, bytes] = {}
        self._default_state: Path | None = None

    def keys(self, name: str, role: Role) -> KeyPair:
        if (name, role) not in self._keys:
            self._keys[name, role] = issue(self.authority, name, role)
        return self._keys[name, role]

    def foreign_keys(self, name: str, role: Role) -> KeyPair:
        """From an authority that has the name of this fleet's, but not its key."""
        return issue(new_authority(self.fleet), name, role)

    def write_bundle(
        self, name: str, role: Role, keys: Mapping[str, Any], plan: str | None = None
    ) -> None:
        """`keys` are added to the manifest, or replace its own."""
        manifest = Manifest(fleet=self.fleet, role=role, name=name, relays=self.relays)
        own = self.keys(name, role)
        document = manifest.model_dump(exclude_none=True) | dict(keys)
        self._written = {
            files.MANIFEST_FILE: json.dumps(document, indent=2).encode(),
            files.AUTHORITY_FILE: self.authority.certificate,
            files.CERTIFICATE_FILE: own.certificate,
            files.KEY_FILE: own.key,
        } | ({files.PLAN_FILE: plan.encode()} if plan else {})
        self.bundle.mkdir()
        for file, content in self._written.items():
            (self.bundle / file).write_bytes(content)
        self._default_state = Bundle(self.bundle, manifest, b"", own).default_state()

    def changed_files(self) -> list[str]:
        now = {path.name: path.is_file() and path.read_bytes() for path in self.bundle.glob("*")}
        return sorted(
            name for name in now | self._written if now.get(name) != self._written.get(name)
        )

    def clear(self) -> None:
        """Where `beer` ignores XDG_STATE_HOME, it has kept state under this case's own fleet id."""
        if self._default_state and self._default_state.parent.name == self.fleet:
            shutil.rmtree(self._default_state.parent, ignore_errors=True)
