"""A fleet made for one case: its authority, its addresses, its plans and the subject's bundle."""

import random
import secrets
import shutil
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

from beer_flwr.errors import ConfigError
from beer_flwr.fleet import bundle as files
from beer_flwr.fleet.bundle import Bundle, Manifest, RelayAddress
from beer_flwr.fleet.certificates import KeyPair, identify, issue, new_authority, public_key
from beer_flwr.fleet.plan_files import signed_json
from beer_flwr.fleet.storage import checked_json
from beer_flwr.protocol.charter import sign_plan
from beer_flwr.protocol.identity import Role, dns_name, server_names
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.signatures import encode_key

Signing = Literal["right", "foreign", "altered"]

_KEYLESS = "c"  # a plan has only the fingerprint of this node, as of one from release 0.1.0

# Below the ports of outgoing connections, one of which might take a port before the subject does.
_PORTS = range(20_000, 32_000)
_ports: Iterator[int] = cycle(random.SystemRandom().sample(_PORTS, len(_PORTS)))

# An authority's log keys take longer to derive than most cases take to play. They are cached, so
# a case that has ended leaves its fleet's id and authority to a later one.
_spare_authorities: list[tuple[str, KeyPair]] = []


def _free_address() -> str:
    for _ in _PORTS:
        port = next(_ports)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise ConfigError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free on 127.0.0.1.")


def _take_authority() -> tuple[str, KeyPair]:
    if _spare_authorities:
        return _spare_authorities.pop()
    fleet_id = secrets.token_hex(6)
    return fleet_id, new_authority(fleet_id)


class CaseFleet:
    """A case's admin, which issues keys and signs plans, wrongly if the case asks for that."""

    def __init__(self, folder: Path, relays: int) -> None:
        self.bundle = folder / "bundle"
        self.id, self.authority = _take_authority()
        self.relays = [
            RelayAddress(name=f"relay-{i}", address=_free_address()) for i in range(relays)
        ]
        self._keys: dict[tuple[str, Role], KeyPair] = {}
        self._written: dict[str, bytes] = {}
        self._default_state: Path | None = None

    def keys(self, name: str, role: Role) -> KeyPair:
        """The key and certificate that the roster has for this name."""
        if (name, role) not in self._keys:
            self._keys[name, role] = issue(self.authority, name, role)
        return self._keys[name, role]

    def foreign_keys(self, name: str, role: Role) -> KeyPair:
        """Keys from an authority that has the name of this fleet's, but not its key."""
        return issue(new_authority(self.id), name, role)

    def enrol(
        self, plan: pb.Plan, names: list[str], edges: Iterable[tuple[str, str, float]]
    ) -> None:
        """Gives the plan these nodes and their edges, this fleet's relays, and all their keys."""
        plan.nodes[:] = names
        plan.keys[:] = [b"" if n == _KEYLESS else self.point(self.keys(n, "node")) for n in names]
        plan.admin_key = self.point(self.keys("admin", "admin"))
        del plan.edges[:], plan.relays[:]
        for a, b, weight in edges:
            if a in names and b in names:
                plan.edges.add(a=names.index(a), b=names.index(b), weight=weight)
        plan.relays.extend(pb.RelayAddress(**relay.model_dump()) for relay in self.relays)
        roles: dict[Role, list[str]] = {
            "admin": ["admin"],
            "relay": [relay.name for relay in self.relays],
            "node": names,
        }
        plan.roster.clear()
        plan.roster.update(
            {
                dns_name(name, role): identify(self.keys(name, role).certificate).fingerprint or ""
                for role, holders in roles.items()
                for name in holders
            }
        )

    def signed(self, plan: pb.Plan, how: Signing = "right") -> pb.SignedPlan:
        """Signs a plan. An `altered` one has another plan under a rightly signed charter."""
        authority = new_authority(self.id) if how == "foreign" else self.authority
        signed = sign_plan(plan, authority.signer)
        if how == "altered":
            signed.plan += pb.Plan(min_nodes=1).SerializeToString()
        return signed

    def point(self, keys: KeyPair) -> bytes:
        """The public key as it travels."""
        return encode_key(public_key(keys.certificate))

    def move_relay(self) -> None:
        """Gives the first relay a new address."""
        relay = self.relays[0]
        relay.address, relay.earlier_addresses = _free_address(), [relay.address]

    def renew_relay(self, revision: int) -> None:
        """Gives the first relay a new key, and revokes its old one from this revision on."""
        relay = self.relays[0]
        relay.renewals.append(revision)
        names = server_names(pb.RelayAddress(**relay.model_dump()))
        self._keys[relay.name, "relay"] = issue(self.authority, relay.name, "relay", names=names)

    def write_bundle(
        self, name: str, role: Role, keys: Mapping[str, Any], plan: pb.Plan | None = None
    ) -> None:
        """Writes the subject's bundle. `keys` are added to its manifest, or replace those there."""
        manifest = Manifest(fleet=self.id, role=role, name=name, relays=self.relays)
        own = self.keys(name, role)
        document = manifest.model_dump(exclude_none=True) | dict(keys)
        self._written = {
            files.MANIFEST_FILE: checked_json(document),
            files.AUTHORITY_FILE: self.authority.certificate,
            files.CERTIFICATE_FILE: own.certificate,
            files.KEY_FILE: own.key,
        } | ({files.SIGNED_PLAN_FILE: signed_json(self.signed(plan))} if plan else {})
        self.bundle.mkdir()
        for file, content in self._written.items():
            (self.bundle / file).write_bytes(content)
        self._default_state = Bundle(self.bundle, manifest, b"", own).default_state()

    def changed_files(self) -> list[str]:
        """The files of the bundle that are not as they were written."""
        now = {path.name: path.is_file() and path.read_bytes() for path in self.bundle.glob("*")}
        return sorted(
            name for name in now | self._written if now.get(name) != self._written.get(name)
        )

    def clear(self) -> None:
        """Ends the fleet. Where `beer` ignores XDG_STATE_HOME, that removes its state."""
        if self._default_state and self._default_state.parent.name == self.id:
            shutil.rmtree(self._default_state.parent, ignore_errors=True)
        _spare_authorities.append((self.id, self.authority))
